"""Each family's pixels and token ids against those of transformers' PIL processor."""

import ast
import io
import json
import math
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.front.media.prompts import (
    array_of,
    encode_chat,
    encode_plain,
    encoder_of,
    fallback_encoder,
)
from tests.support.images import data_url, file_of, picture
from tests.support.tiny_vision import IMAGE_TOKEN_ID, PATCH, TINY, make_tiny_vision, oracle_inputs
from tests.support.vision_tokenizer import image_marker, write_vision_tokenizer
from tgi_py.front.chat.conversation import ChatMessage
from tgi_py.front.media.source import ImageSource

# Squares, exact multiples, their neighbours, the tiny and the thin.
SIZES = [(16, 16), (32, 32), (64, 48), (33, 97), (150, 17), (1, 1), (3, 130), (400, 3), (91, 60)]
RANDOM_SIZES = np.random.default_rng(0).integers(2, 200, (20, 2)).tolist()
TEXTS = ["Look:\n", "", "and this ", "\nWhy?"]
RAW = {"do_rescale": False, "do_normalize": False}
CLIP = {"patch_size": PATCH, "vision_feature_select_strategy": "default"}
CLIP["num_additional_image_tokens"] = 1
# The processor's class, and the arguments that its own config would give it.
ORACLES = {
    "idefics3": ("Idefics3", {"image_seq_len": 4}),
    "qwen2_vl": ("Qwen2VL", {}),
    "qwen2_5_vl": ("Qwen2_5_VL", {}),
    "qwen3_vl": ("Qwen3VL", {}),
    "gemma3": ("Gemma3", {"image_seq_length": 4}),
    "gemma4": ("Gemma4", {"feature_extractor": None, "video_processor": None}),
    "llava": ("Llava", CLIP),
    "llava_siglip": ("Llava", {"patch_size": PATCH, "vision_feature_select_strategy": "full"}),
    "llava_next": ("LlavaNext", CLIP),
    "paligemma": ("PaliGemma", {}),
    "mistral3": ("Pixtral", {"patch_size": PATCH, "spatial_merge_size": 2}),
    "pixtral": ("Pixtral", {"patch_size": PATCH}),
}
# Their classes say that they need torchvision, for the videos or the resizing that go unused here.
_MODULES = {"Pixtral": "pixtral/processing_pixtral.py"}


def source_of(path, *names):
    """Definitions from a module of transformers that cannot be imported without torchvision."""
    tree = ast.parse((Path(transformers.__file__).parent / "models" / path).read_text())
    kept = [node for node in tree.body if getattr(node, "name", "") in names]
    for node in (each for top in kept for each in ast.walk(top) if hasattr(each, "decorator_list")):
        node.decorator_list = [d for d in node.decorator_list if ast.unparse(d) == "property"]
    future = ast.parse("from __future__ import annotations").body
    scope = {"torch": torch, "math": math, "defaultdict": defaultdict}
    scope["ProcessorMixin"] = transformers.ProcessorMixin
    exec(compile(ast.Module(future + kept, []), path, "exec"), scope)
    return SimpleNamespace(**scope)


def oracle_of(folder, kind, options, **arguments):
    module = source_of(_MODULES[kind], f"{kind}Processor") if kind in _MODULES else transformers

    class Oracle(getattr(module, f"{kind}Processor")):
        def check_argument_for_proper_class(self, *_):
            """It would insist on a video processor."""

    options = dict(options)
    pixels = getattr(transformers, options.pop("image_processor_type") + "Pil")(**options)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return Oracle(image_processor=pixels, tokenizer=tokenizer, **arguments)


def inline(images, texts=TEXTS):
    return (
        "".join(f"{text}![]({data_url(image)})" for text, image in zip(texts, images, strict=False))
        + texts[len(images)]
    )


def ids_of(output):
    return np.asarray(output["input_ids"]).ravel().tolist()


async def check_family(folder, name, sizes):
    options = json.loads((folder / "preprocessor_config.json").read_text())
    if name == "gemma4":
        options |= {"image_mean": None, "image_std": None}
    kind, arguments = ORACLES[name]
    oracle = oracle_of(folder, kind, options, **arguments)
    encoder = await encoder_of(folder, inline_images=True)
    for start in range(0, len(sizes), 3):
        images = [picture(*size, seed=start) for size in sizes[start : start + 3]]
        if kind == "Pixtral":  # transformers fails where an edge shrinks to nothing
            images = [image for image in images if max(image.size) < 64 * min(image.size)]
        texts = TEXTS[: len(images) + 1]
        ids, placed = await encode_plain(encoder, inline(images, texts))
        expected = oracle(
            images=[images], text=[image_marker(name).join(texts)], return_tensors="pt"
        )
        assert ids == ids_of(expected)
        for image, ours in zip(images, placed, strict=True):
            alone = oracle(images=[[image]], text=[image_marker(name)], return_tensors="pt")
            span, token = ids[ours.span.start : ours.span.end], IMAGE_TOKEN_ID
            assert span[0] == span[-1] == token
            assert span.count(token) == ids_of(alone).count(token)
            for key, value in oracle_inputs(name, [ours.pixels]).items():
                theirs = alone[key][:, : value.shape[1]] if name == "gemma4" else alone[key]
                torch.testing.assert_close(value, theirs.view(value.shape), rtol=0, atol=1e-5)
            if "image_grid_thw" in alone:
                assert list(ours.span.grid) == (alone["image_grid_thw"][0, 1:] // 2).tolist()


def tiny_folder(folder, name, **options):
    make_tiny_vision(folder, name)
    write_vision_tokenizer(folder, name)
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    return folder


@pytest.mark.parametrize("name", ORACLES)
async def test_native_families(tmp_path, name):
    await check_family(tiny_folder(tmp_path, name), name, SIZES + RANDOM_SIZES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "resample": 2}),
        ("idefics3", {"size": {"longest_edge": 13}}),
        ("qwen2_vl", {"min_pixels": 1000, "max_pixels": 2000}),
        ("llava", {"image_processor_type": "LlavaImageProcessor", "do_pad": True}),
        ("llava", {"size": 13, "crop_size": 16}),
    ],
    ids=str,
)
async def test_the_config_drives_the_processor(tmp_path, name, options):
    await check_family(tiny_folder(tmp_path, name, **options), name, SIZES)


@pytest.mark.parametrize("name", sorted(TINY.keys() - ORACLES.keys()))
async def test_the_other_forms_of_a_family_have_its_processor(tmp_path, name):
    encoder = await encoder_of(tiny_folder(tmp_path, name))
    ids, (image,) = await encode_plain(encoder, inline([picture(50, 30)]))
    _, height, width = image.pixels.shape
    side = PATCH * (3 if name.startswith("gemma4") else 2)
    assert ids.count(IMAGE_TOKEN_ID) == image.pixels.shape[0] * height * width // side**2 > 0


@pytest.mark.parametrize(
    "size", [(640, 480), (300, 1111), pytest.param((4032, 3024), marks=pytest.mark.slow)]
)
async def test_smolvlm_as_published(smolvlm, size):
    files = [file_of(picture(*size), "JPEG"), file_of(picture(90, 20).convert("LA"))]
    first, second = (ImageSource(data, "image") for data in files)
    ids, placed = await encode_chat(
        await encoder_of(smolvlm),
        ChatMessage("user", (first, "What is this?")),
        ChatMessage("assistant", "A blur."),
        ChatMessage("user", ("And", second, "this?")),
    )
    oracle = transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil")
    image, text = {"type": "image"}, lambda words: {"type": "text", "text": words}
    messages = [
        {"role": "user", "content": [image, text("What is this?")]},
        {"role": "assistant", "content": [text("A blur.")]},
        {"role": "user", "content": [text("And"), image, text("this?")]},
    ]
    expected = oracle(
        images=[[Image.open(io.BytesIO(data)) for data in files]],
        text=oracle.apply_chat_template(messages, add_generation_prompt=True),
        **RAW,
    )
    assert ids == ids_of(expected)
    tiles = np.concatenate([array_of(each.pixels) for each in placed])
    assert np.array_equal(tiles, np.asarray(expected["pixel_values"][0]).transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("idefics2", "Idefics2", {"size": {"shortest_edge": 14, "longest_edge": 56}}),
        (
            "idefics2",
            "Idefics2",
            {"size": {"shortest_edge": 14, "longest_edge": 56}, "do_image_splitting": True},
        ),
        ("mllama", "Mllama", {"size": {"height": 16, "width": 16}}),
        ("idefics", "Idefics", {"image_size": 16}),
    ],
    ids=str,
)
async def test_families_that_transformers_runs(tmp_path, name, kind, options):
    write_vision_tokenizer(tmp_path, name)
    options = options | RAW | {"image_processor_type": f"{kind}ImageProcessor"}
    encoder, oracle = fallback_encoder(tmp_path, name, options), oracle_of(tmp_path, kind, options)
    images = [picture(*size) for size in SIZES + RANDOM_SIZES if min(size) > 1]
    for texts in (TEXTS, ["", "", "Why?"]):
        some = images[: len(texts) - 1]
        ids, _ = await encode_plain(encoder, inline(some, texts))
        if name == "idefics":
            parts = [part for pair in zip(texts, [*some, ""], strict=True) for part in pair if part]
            expected = oracle(text=[parts])
        else:
            text = image_marker(name).join(texts)
            expected = oracle(images=[some], text=text, add_special_tokens=name != "mllama")
        assert ids == ids_of(expected)
    for image in images:
        ours = encoder.images.processor.process(image).pixels
        expected = oracle.image_processor([image] if name == "idefics" else [[image]])
        values = np.asarray(expected if name == "idefics" else expected["pixel_values"])
        tiles = values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)
        assert np.array_equal(array_of(ours), tiles[: ours.shape[0]])
        assert not tiles[ours.shape[0] :].any()
        if name == "mllama":
            grids = [(r, c) for r in range(1, 5) for c in range(1, 5) if r * c <= 4]
            assert ours.layout == grids[np.asarray(expected["aspect_ratio_ids"]).item() - 1]
        elif ours.layout:
            masks = np.asarray(expected["pixel_attention_mask"])[0]
            assert ours.layout == tuple(n for m in masks for n in (m[:, 0].sum(), m[0].sum()))


@pytest.mark.parametrize("fills", [False, True])
def test_llama_4_has_transformers_geometry_and_tokens(tmp_path, fills):
    """It has no PIL processor, so its own functions give the sizes, and Pillow resizes."""
    write_vision_tokenizer(tmp_path, "llama4")
    options = {"size": {"height": 16, "width": 16}, "patch_size": 4, "resize_to_max_canvas": fills}
    processor = fallback_encoder(tmp_path, "llama4", options).images.processor
    names = "get_factors find_supported_resolutions get_best_fit get_max_res_without_distortion"
    oracle = source_of("llama4/image_processing_llama4.py", *names.split())
    canvases = torch.tensor(
        oracle.find_supported_resolutions(16, SimpleNamespace(height=16, width=16))
    )
    for width, height in SIZES + RANDOM_SIZES:
        image = picture(width, height)
        ours = processor.process(image)
        canvas = oracle.get_best_fit((height, width), canvases, fills).tolist()
        room = canvas if fills else np.clip([height, width], 16, canvas).tolist()
        fitted = [max(n, 1) for n in oracle.get_max_res_without_distortion((height, width), room)]
        expected = np.zeros((*canvas, 3), np.uint8)
        expected[: fitted[0], : fitted[1]] = image.resize(fitted[::-1], Image.Resampling.BILINEAR)
        grid = (canvas[0] // 16, canvas[1] // 16)
        tiles = expected.reshape(grid[0], 16, grid[1], 16, 3).swapaxes(1, 2).reshape(-1, 16, 16, 3)
        thumbnail = [image.resize((16, 16), Image.Resampling.BILINEAR)] * (len(tiles) > 1)
        assert np.array_equal(array_of(ours.pixels), np.array([*tiles, *thumbnail]))
        assert ours.text == transformers.Llama4Processor._prompt_split_image(None, grid, 4)
