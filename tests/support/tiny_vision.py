"""Tiny random vision-language checkpoints, written by transformers, with a processor's config.

folder, oracle = make_tiny_vision(tmp_path, "qwen2_5_vl")
pixels = random_pixels("qwen2_5_vl")  # an `ImagePixels`, as the front would make it
inputs = oracle_inputs("qwen2_5_vl", [pixels])  # keywords for `oracle(input_ids, **inputs)`
rows = oracle_features(oracle, "qwen2_5_vl", pixels)  # what our tower should give

A patch is `PATCH` pixels a side, and the image token is `IMAGE_TOKEN_ID`, the vocabulary's last.
"""

import copy
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tests.support.tiny import CONFIGS, VOCAB_SIZE, WINDOW, randomize, write_tokenizer
from tgi_py.protocol.media import ImagePixels

PATCH, TILE = 4, 16
IMAGE_TOKEN_ID = VOCAB_SIZE - 1
MEAN, STD = [0.48, 0.45, 0.41], [0.27, 0.26, 0.31]


@dataclass(frozen=True)
class Tiny:
    """One kind of tiny model."""

    model_type: str
    text: dict
    tower: dict
    processor: dict  # preprocessor_config.json, less the statistics
    wrapper: dict = field(default_factory=dict)
    shape: tuple = (1, TILE, TILE)  # of `random_pixels`
    layout: tuple = ()


_LLAMA = CONFIGS["llama"] | {"model_type": "llama"}
_VIT = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "patch_size": PATCH,
    "image_size": TILE,
}
_SIGLIP = _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}
_CLIP = _VIT | {"model_type": "clip_vision_model"}
_PIXTRAL = _VIT | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"}
_SQUARE = {"size": {"height": TILE, "width": TILE}}
_CROP = {"size": {"shortest_edge": TILE}, "crop_size": {"height": TILE, "width": TILE}}
_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [32, 48]]}
_TILES = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
_PIXTRAL_PROCESSOR = {
    "image_processor_type": "PixtralImageProcessor",
    "size": {"longest_edge": 64},
    "patch_size": PATCH,
}

_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
_QWEN_TEXT = CONFIGS["llama"] | {"rope_parameters": _MROPE}
_QWEN = {"depth": 3, "num_heads": 2, "patch_size": PATCH}
_QWEN25 = _QWEN | {"hidden_size": 48, "intermediate_size": 76, "out_hidden_size": 64}
_QWEN3 = _QWEN25 | {"num_position_embeddings": 25}
_QWEN3_MOE = CONFIGS["qwen3_moe"] | {"rope_parameters": _MROPE, "head_dim": 16}
_QWEN35_TEXT = CONFIGS["llama"] | {
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN35_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}

_GEMMA4_TEXT = CONFIGS["llama"] | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_SEES_AHEAD = {"use_bidirectional_attention": "vision"}
_GEMMA4 = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": PATCH,
    "position_embedding_size": 256,
}
_GEMMA4_PROCESSOR = {"patch_size": PATCH, "max_soft_tokens": 70, "do_normalize": False}


def _qwen(model_type, text, tower):
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": PATCH,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64},
    }
    return Tiny(model_type, text, tower, processor, shape=(1, 24, 40))


def _gemma4(model_type, text, tower):
    processor = _GEMMA4_PROCESSOR | {"image_processor_type": "Gemma4ImageProcessor"}
    return Tiny(model_type, _GEMMA4_TEXT | text, tower, processor, shape=(1, 24, 36))


def _tiled(model_type, processor):
    processor = _TILES | {"image_processor_type": processor}
    return Tiny(model_type, _LLAMA, _VIT, processor, {"scale_factor": 2}, (3, TILE, TILE))


TINY = {
    "idefics3": _tiled("idefics3", "Idefics3ImageProcessor"),
    "smolvlm": _tiled("smolvlm", "SmolVLMImageProcessor"),
    "qwen2_vl": _qwen("qwen2_vl", _QWEN_TEXT, _QWEN | {"embed_dim": 48, "hidden_size": 64}),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", _QWEN_TEXT, _QWEN25 | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen("qwen3_vl", _QWEN_TEXT | {"head_dim": 16}, _QWEN3 | _DEEPSTACK),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _QWEN3_MOE, _QWEN3 | _DEEPSTACK),
    "qwen3_5": _qwen("qwen3_5", _QWEN35_TEXT, _QWEN3),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _QWEN35_TEXT | _QWEN35_EXPERTS, _QWEN3),
    "gemma3": Tiny(
        "gemma3",
        CONFIGS["gemma3_text"],
        _SIGLIP,
        _SQUARE | {"image_processor_type": "Gemma3ImageProcessor"},
        {"mm_tokens_per_image": 4},
    ),
    # As the 26B and 31B models.
    "gemma4": _gemma4(
        "gemma4", _SEES_AHEAD | {"hidden_size_per_layer_input": 0}, _GEMMA4 | {"standardize": True}
    ),
    # As E2B and E4B.
    "gemma4_clipped": _gemma4(
        "gemma4",
        {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
        _GEMMA4 | {"use_clipped_linears": True},
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        _SEES_AHEAD,
        {"patch_size": PATCH, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
    ),
    "llava": Tiny("llava", _LLAMA, _CLIP, _CROP | {"image_processor_type": "CLIPImageProcessor"}),
    # Features of two layers, from a tower whose tiles are no multiple of its patches.
    "llava_siglip": Tiny(
        "llava",
        CONFIGS["qwen2"] | {"model_type": "qwen2"},
        _SIGLIP | {"image_size": 18},
        {"size": {"height": 18, "width": 18}, "image_processor_type": "SiglipImageProcessor"},
        {"vision_feature_layer": [-1, 1], "vision_feature_select_strategy": "full"},
        (1, 18, 18),
    ),
    "llava_next": Tiny(
        "llava_next",
        CONFIGS["mistral"] | {"model_type": "mistral", "sliding_window": None},
        _CLIP,
        _CROP | _PINPOINTS | {"image_processor_type": "LlavaNextImageProcessor"},
        _PINPOINTS,
        (7, TILE, TILE),
        (2, 3, 40, 100),
    ),
    "paligemma": Tiny(
        "paligemma",
        CONFIGS["gemma"] | {"model_type": "gemma"},
        _SIGLIP,
        _SQUARE | {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 16},
        {"projection_dim": 64, "hidden_size": 64, "vocab_size": VOCAB_SIZE},
    ),
    "pixtral": Tiny(
        "llava",
        CONFIGS["mistral"] | {"model_type": "mistral", "sliding_window": None},
        _PIXTRAL,
        _PIXTRAL_PROCESSOR,
        {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        (1, 12, 20),
    ),
    "mistral3": Tiny(
        "mistral3",
        CONFIGS["mistral"] | {"model_type": "mistral", "sliding_window": None},
        _PIXTRAL,
        _PIXTRAL_PROCESSOR,
        {"tie_word_embeddings": False},
        (1, 24, 40),
    ),
}


def make_tiny_vision(folder, name, dtype=torch.float32, *, text=None, tower=None, **changes):
    """Saves `TINY[name]` in `folder`. Gives that, and the fp32 transformers model that wrote it.

    `text`, `tower` and `changes` go to the text model's, the tower's and the wrapper's config.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    tiny = copy.deepcopy(TINY[name])
    config = transformers.AutoConfig.for_model(
        tiny.model_type,
        text_config=tiny.text | (text or {}),
        vision_config=tiny.tower | (tower or {}),
        **{"image_token_id": IMAGE_TOKEN_ID} | tiny.wrapper | changes,
    )
    auto = transformers.AutoModelForImageTextToText
    model = randomize(auto.from_config(config, attn_implementation="eager"))
    generator = torch.Generator().manual_seed(1)
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.uniform_(1, 2, generator=generator).mul_(-1 if key.endswith("min") else 1)
    copy.deepcopy(model).to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    processor = {"image_mean": MEAN, "image_std": STD} | tiny.processor
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder), model.to(dtype).float() if dtype != torch.float32 else model


def random_pixels(name, seed=0, shape=None, layout=None):
    shape, layout = shape or TINY[name].shape, layout or TINY[name].layout
    data = np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8).tobytes()
    digest = hashlib.sha256(repr((shape, layout)).encode() + data).digest()
    return ImagePixels(digest=digest, data=data, shape=shape, layout=layout)


def oracle_inputs(name, images):
    """What transformers' processor would pass to the model for the images of one prompt."""
    model_type = TINY[name].model_type
    tiles = [torch.tensor(list(each.data)).view(*each.shape, 3) / 255 for each in images]
    if model_type.startswith("gemma4"):
        return _gemma4_inputs(tiles, PATCH * (3 if model_type == "gemma4_unified" else 1))
    tiles = [((x - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2) for x in tiles]
    if model_type.startswith("qwen"):
        return _qwen_inputs(tiles)
    if model_type in ("idefics3", "smolvlm"):
        return {"pixel_values": torch.cat(tiles)[None]}
    if model_type == "llava_next":
        sizes = torch.tensor([each.layout[2:] for each in images])
        return {"pixel_values": torch.cat(tiles), "image_sizes": sizes}
    if name in ("pixtral", "mistral3"):
        sizes = torch.tensor([each.shape[1:] for each in images])
        padded = torch.zeros(len(images), 3, *sizes.amax(0).tolist())
        for canvas, (image,) in zip(padded, tiles, strict=True):
            canvas[:, : image.shape[1], : image.shape[2]] = image
        return {"pixel_values": padded, "image_sizes": sizes}
    return {"pixel_values": torch.cat(tiles)}


def _qwen_inputs(images):
    patches, grids = [], []
    for (image,) in images:
        rows, columns = image.shape[1] // PATCH, image.shape[2] // PATCH
        blocks = image.reshape(3, rows // 2, 2, PATCH, columns // 2, 2, PATCH)
        frames = blocks.permute(1, 4, 2, 5, 0, 3, 6).unsqueeze(5).repeat_interleave(2, dim=5)
        patches.append(frames.reshape(rows * columns, -1))
        grids.append([1, rows, columns])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


def _gemma4_inputs(images, side):
    patches, positions = [], []
    for (image,) in images:
        rows, columns = image.shape[0] // side, image.shape[1] // side
        patches.append(image.view(rows, side, columns, side, 3).transpose(1, 2).flatten(2))
        grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        positions.append(grid.flip(1))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "pixel_values": pad([each.flatten(0, 1) for each in patches], batch_first=True),
        "image_position_ids": pad(positions, batch_first=True, padding_value=-1),
    }


def oracle_features(model, name, pixels):
    """[image tokens, width]: transformers' embeddings for an image, and any deepstack features."""
    with torch.no_grad():
        output = model.model.get_image_features(**oracle_inputs(name, [pixels]))
    deepstack = getattr(output, "deepstack_features", None) or []
    deepstack = [each if torch.is_tensor(each) else torch.cat(each) for each in deepstack]
    return torch.cat([torch.cat(list(output.pooler_output)), *deepstack], dim=1)
