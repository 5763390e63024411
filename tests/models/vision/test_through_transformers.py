"""Idefics 1 and 2, Mllama and Llama 4: from a prompt's text to the logits, in the fallback."""

import asyncio
import json
import math
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.idefics import processing_idefics
from transformers.models.idefics2.image_processing_pil_idefics2 import Idefics2ImageProcessorPil
from transformers.models.mllama import processing_mllama
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

from tests.front.media.prompts import array_of, encode_plain, encoder_of
from tests.models.compare import MOVED, TOLERANCE, start
from tests.models.vision.prompts import ImagePrompt
from tests.support.images import data_url, picture
from tests.support.runner import SchedulerLoop
from tests.support.tiny import CONFIGS, randomize
from tests.support.tiny_vision import IMAGE_TOKEN_ID, MEAN, STD
from tests.support.vision_tokenizer import write_vision_tokenizer
from tgi_py.errors import InvalidRequest
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.request import LogprobOptions, SamplingParams

TEXT = CONFIGS["llama"]
TOWER = {"intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4, "image_size": 16}
RESAMPLER = {"resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2}
RESAMPLER["resampler_head_dim"] = 16
SQUARE = {"size": {"height": 16, "width": 16}}
# By name: the config, and the image processor's.
MODELS = {
    "idefics": (
        {key: value for key, value in TEXT.items() if key != "num_key_value_heads"}
        | {"vocab_size": 318, "additional_vocab_size": 2, "use_resampler": True}
        | {"vision_config": TOWER | {"embed_dim": 32, "num_attention_heads": 2}}
        | {"perceiver_config": RESAMPLER, "alpha_type": "vector"},
        {"image_size": 16},
    ),
    "idefics2": (
        {"text_config": TEXT | {"model_type": "mistral"}, "image_token_id": IMAGE_TOKEN_ID}
        | {"vision_config": TOWER | {"hidden_size": 32, "num_attention_heads": 2}}
        | {"perceiver_config": RESAMPLER | {"num_key_value_heads": 2, "hidden_size": 64}},
        {"size": {"shortest_edge": 8, "longest_edge": 16}, "do_image_splitting": True}
        | {"image_seq_len": 3},
    ),
    "mllama": (
        {  # as in the real model, the image token is just past the logits
            "text_config": TEXT
            | {"vocab_size": IMAGE_TOKEN_ID, "num_hidden_layers": 3, "cross_attention_layers": [1]},
            "image_token_index": IMAGE_TOKEN_ID,
            "vision_config": TOWER
            | {"hidden_size": 32, "attention_heads": 2, "num_global_layers": 1}
            | {"intermediate_layers_indices": [0], "vision_output_dim": 64},
        },
        SQUARE | {"max_image_tiles": 4},
    ),
    "llama4": (
        {
            "text_config": TEXT
            | {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 64}
            | {"attention_chunk_size": 16, "no_rope_layers": [1, 0]},  # one layer sees everything
            "image_token_index": IMAGE_TOKEN_ID,
            "vision_config": TOWER
            | {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 128}
            | {"vision_output_dim": 40, "projector_input_dim": 40, "projector_output_dim": 40},
        },
        SQUARE | {"max_patches": 4, "patch_size": 4},
    ),
}
PICTURES = [picture(30, 14, 0), picture(20, 28, 1), picture(12, 12, 2)]


def normalized_tiles(prompt):
    tiles = [torch.tensor(array_of(image.pixels)) / 255 for image in prompt.images]
    tiles = torch.cat(tiles) if tiles else torch.zeros(1, 16, 16, 3)
    return ((tiles - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


class Served:
    """A tiny model in a worker, with the front's prompt encoder and the model that wrote it."""

    def __init__(self, folder, name):
        config, processor = json.loads(json.dumps(MODELS[name]))
        self.name, self.folder = name, folder
        self.options = processor | {"image_mean": MEAN, "image_std": STD}
        config = transformers.AutoConfig.for_model(name, **config)
        auto = transformers.AutoModelForImageTextToText
        self.oracle = randomize(auto.from_config(config, attn_implementation="eager"))
        self.oracle.save_pretrained(folder)
        write_vision_tokenizer(folder, name)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.options))
        flags = {"model_impl": "transformers"} if name == "llama4" else {}
        self.encoder = asyncio.run(encoder_of(folder, **flags))
        self.driver = start(folder, **flags)

    def prompt(self, *parts):
        text = "".join(
            part if isinstance(part, str) else f"![]({data_url(part)})" for part in parts
        )
        if "![]" not in text:
            return ImagePrompt(self.driver.tokenizer.encode(text), ())
        return ImagePrompt(*asyncio.run(encode_plain(self.encoder, text)))

    def distance(self, prompt, pictures, out):
        assert out.error is None
        ids = torch.tensor([prompt.ids + out.tokens[:-1]])
        with torch.no_grad():
            logits = self.oracle(ids, use_cache=False, **self._inputs(ids, prompt, pictures)).logits
        expected = logits[0, len(prompt.ids) - 1 :].log_softmax(-1)
        pairs = zip(expected, out.top, strict=True)
        return max(abs(row[token] - logprob) for row, top in pairs for token, logprob in top)

    def _inputs(self, ids, prompt, pictures):
        """By transformers' own processors, where they need no torchvision."""
        if self.name == "idefics":
            tiles = normalized_tiles(prompt)
            tokenizer = SimpleNamespace(
                convert_tokens_to_ids=lambda _: IMAGE_TOKEN_ID, eos_token_id=2
            )
            last, _ = processing_idefics.image_attention_mask_for_packed_input_ids_pt(
                ids[:, : len(prompt.ids)], tokenizer
            )
            last = last[:, torch.arange(ids.shape[1]).clamp(max=len(prompt.ids) - 1)]
            mask = processing_idefics.incremental_to_binary_attention_mask(last, "pt", len(tiles))
            return {"pixel_values": tiles[None], "image_attention_mask": mask}
        if not pictures or self.name == "llama4":
            return {"pixel_values": normalized_tiles(prompt)} if pictures else {}
        kind = Idefics2ImageProcessorPil if self.name == "idefics2" else MllamaImageProcessorPil
        processor = kind(**{k: v for k, v in self.options.items() if k != "image_seq_len"})
        if self.name == "idefics2":  # the padding to its largest tile must not matter
            return dict(processor([pictures], return_tensors="pt"))
        inputs = dict(processor([pictures], return_tensors="pt"))
        ranges = processing_mllama.get_cross_attention_token_mask(ids[0].tolist(), IMAGE_TOKEN_ID)
        mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense(
            [ranges], inputs.pop("num_tiles"), 4, ids.shape[1]
        )
        return inputs | {"cross_attention_mask": torch.tensor(mask)}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return Served(tmp_path_factory.mktemp(request.param), request.param)


def test_in_chunks_beside_text_and_through_a_restart(model):
    first, second, third = PICTURES
    cases = [("Hi",), ("See ", first, second, " and</s> then ", third, "?"), (second, "What?")]
    loop, prompts = (
        SchedulerLoop(model.driver, max_step_tokens=7),
        [model.prompt(*c) for c in cases],
    )
    sampling = SamplingParams(logit_bias=((IMAGE_TOKEN_ID, -100.0),), repetition_penalty=1.1)
    outs = [loop.add(prompt.request(new_tokens=6, sampling=sampling)) for prompt in prompts]
    while len(outs[1].tokens) < 3:
        loop.step()
    loop.crash()
    loop.finish()
    for case, prompt, out in zip(cases, prompts, outs, strict=True):
        pictures = [part for part in case if not isinstance(part, str)]
        assert model.distance(prompt, pictures, out) < TOLERANCE
    other = picture(*second.size, 9)
    assert model.distance(model.prompt(other, "What?"), [other], outs[2]) > MOVED


def test_a_prompt_with_an_image_can_be_scored(model):
    prompt, loop = model.prompt("a", PICTURES[2], "b"), SchedulerLoop(model.driver)
    out = loop.add(prompt.request(logprob_options=LogprobOptions(prompt_logprobs=True)))
    loop.finish()
    assert len(out.prompt_logprobs) == len(prompt.ids) - 1
    assert not any(map(math.isnan, out.prompt_logprobs))


def test_an_abandoned_encoding_leaves_no_thread_and_a_wrong_count_is_refused(model):
    [image], threads = model.prompt(PICTURES[0]).images, threading.active_count()
    slices = model.driver.worker.encode_image(EncodeImage(image.pixels, 1000))
    for _ in range(5):
        next(slices)
    assert threading.active_count() == threads + 1
    slices.close()
    assert threading.active_count() == threads
    with pytest.raises(InvalidRequest, match="1000 tokens in the prompt"):
        list(model.driver.worker.encode_image(EncodeImage(image.pixels, 1000)))
