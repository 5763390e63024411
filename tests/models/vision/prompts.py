"""Prompts with images for the tiny models, and transformers' logprobs for them."""

import inspect
import random
from dataclasses import dataclass

import torch

from tests.support.tiny import VOCAB_SIZE
from tests.support.tiny_vision import IMAGE_TOKEN_ID, oracle_inputs
from tgi_py.protocol.media import ImagePixels, ImageSpan, PromptImage
from tgi_py.protocol.request import LogprobOptions, Request

_SEPARATOR = 7
_WITH_SEPARATORS = ("idefics3", "pixtral", "mistral3")
_STAND_IN = 3  # what transformers is shown for an image token that is only text


@dataclass
class ImagePrompt:
    ids: list
    images: tuple

    def request(self, new_tokens=4, **fields):
        fields.setdefault("logprob_options", LogprobOptions(top_n=5, raw_logprobs=True))
        return Request(prompt=self.ids, images=self.images, max_new_tokens=new_tokens, **fields)


def text(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(8, VOCAB_SIZE - 1), k=length)


def image_prompt(vision, *parts):
    """Each part is token ids, or `ImagePixels`. Some families have a separator inside an image."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, ImagePixels):
            run = [IMAGE_TOKEN_ID] * vision.num_rows(part.shape, part.layout)
            if vision.family in _WITH_SEPARATORS:
                run.insert(4, _SEPARATOR)
            start, grid = len(ids), vision.grid(part.shape)
            span = ImageSpan(digest=part.digest, start=start, end=start + len(run), grid=grid)
            images.append(PromptImage(span, part))
            part = run
        ids += part
    return ImagePrompt(ids, tuple(images))


def oracle_logprobs(oracle, name, prompt, generated):
    """[tokens, vocabulary], from one pass over the prompt and the answer, with no cache."""
    ids = torch.tensor([prompt.ids + generated])
    is_image = torch.zeros_like(ids, dtype=torch.bool)
    for image in prompt.images:
        is_image[0, image.span.start : image.span.end] = True
    is_typed = (ids == IMAGE_TOKEN_ID) & ~is_image
    is_image &= ids == IMAGE_TOKEN_ID

    inputs = {}
    if prompt.images:
        inputs = oracle_inputs(name, [image.pixels for image in prompt.images])
        types = is_image.long()
        if name == "paligemma":  # 0 marks the prefix
            types = (torch.arange(ids.shape[1]) >= len(prompt.ids)).long()[None]
        arguments = inspect.signature(oracle.forward).parameters
        inputs |= {
            key: types for key in ("token_type_ids", "mm_token_type_ids") if key in arguments
        }
        if name == "gemma4_unified":
            # Its `forward` lets an image see itself in every layer. Its `generate`, like ours and
            # like the other Gemma 4 models, does so only in sliding-window layers.
            embeddings, positions = torch.zeros(*ids.shape, 1), torch.arange(ids.shape[1])[None]
            inputs["attention_mask"] = oracle.create_masks_for_generate(
                oracle.config, embeddings, None, None, positions, types
            )

    def restore_typed(module, arguments):
        if arguments[0].shape == ids.shape:
            return torch.where(is_typed, IMAGE_TOKEN_ID, arguments[0])

    tables = [m for m in oracle.modules() if getattr(m, "num_embeddings", 0) == VOCAB_SIZE]
    hooks = [table.register_forward_pre_hook(restore_typed) for table in tables]
    if hasattr(oracle.model, "rope_deltas"):
        oracle.model.rope_deltas = None  # Qwen keeps them from its last call
    try:
        with torch.no_grad():
            logits = oracle(torch.where(is_typed, _STAND_IN, ids), use_cache=False, **inputs).logits
    finally:
        for hook in hooks:
            hook.remove()
    return logits[0].float().log_softmax(-1)


def distance(oracle, name, prompt, out):
    """The worst error among the new tokens, their alternatives, and any scored prompt tokens."""
    assert out.error is None and out.tokens
    expected = oracle_logprobs(oracle, name, prompt, out.tokens).tolist()
    first = len(prompt.ids) - len(out.prompt_logprobs)
    tokens = (prompt.ids + out.tokens)[first:]
    chosen, tops = out.prompt_logprobs + out.logprobs, out.prompt_top + out.top
    errors = [
        abs(row[token] - value)
        for row, *own, top in zip(expected[first - 1 : -1], tokens, chosen, tops, strict=True)
        for token, value in [own, *top]
    ]
    assert all(error >= 0 for error in errors), "a logprob is NaN"
    return max(errors)
