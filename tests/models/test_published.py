"""Whole checkpoints in the forms that their makers publish, against the same weights unquantised.

test_stored_experts has the layouts of experts alone, and tests/weights the formats themselves.
"""

import re

import pytest
import torch
import transformers

from tests.models.compare import TOLERANCE, error_of, resaved
from tests.models.rows.table import ROWS
from tests.models.test_shards import split  # noqa: F401 (a fixture)
from tests.models.test_stored_experts import (
    E4M3,
    FP8_BLOCKS,
    INT4,
    NVFP4,
    assert_loads_whole_and_on_shards,
    int4,
    mxfp4,
    nvfp4,
)
from tests.support.tiny import CONFIGS, load_oracle, randomize, write_tokenizer

# Each format takes [outputs, inputs]. It gives tensors by suffix, and the weight that they mean.


def fp8_blocks(weight):
    """The last block of rows may be partial, as in DeepSeek's `kv_a_proj_with_mqa`."""
    outputs, inputs = weight.shape
    scales = (1 + torch.rand(-(-outputs // 32), -(-inputs // 32))) / 300
    expanded = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:outputs, :inputs]
    codes = (weight / expanded).to(E4M3)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * expanded


def fp8(scale_name, input_scale_name=None, by_row=False):
    def make(weight):
        scale = (1 + torch.rand((len(weight), 1) if by_row else ())) / 300
        codes = (weight / scale).to(E4M3)
        calibrated = {input_scale_name: torch.tensor(0.1)} if input_scale_name else {}
        return {"weight": codes, scale_name: scale} | calibrated, codes.float() * scale

    return make


def modelopt_nvfp4(weight):
    stored, values = nvfp4(weight[None])
    values[0, len(weight) // 2 :] *= (
        stored["_weight_scale_2"][0, 0] / stored["_weight_scale_2"][0, 1]
    )
    stored = {
        "weight": stored[""][0],
        "weight_scale": stored["_weight_scale"][0],
        "weight_scale_2": stored["_weight_scale_2"][0, 0],
        "input_scale": torch.tensor(0.1),
    }
    return stored, values[0]


def packed_int4(weight):
    stored, values = int4(weight[None])
    stored = {suffix[1:]: stack[0] for suffix, stack in stored.items()}
    return stored | {"weight_shape": torch.tensor(weight.shape)}, values[0]


modelopt_fp8 = fp8("weight_scale", "input_scale")


def quantised(tensors, formats):
    """The stored tensors and the dense ones. `formats` has a format for each pattern of modules."""
    stored, dense = dict(tensors), dict(tensors)
    torch.manual_seed(0)
    for pattern, make in formats.items():
        names = [name for name in tensors if re.search(rf"({pattern})\.weight$", name)]
        assert names, pattern
        for name in names:
            parts, dense[name] = make(stored.pop(name))
            stored |= {name.removesuffix("weight") + key: t.clone() for key, t in parts.items()}
    return stored, dense


def experts_apart(tensors, transposed=False):
    """Stacks become a module for each expert, as quantisers leave them."""
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        block, _, projection = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for index, weight in enumerate(tensors.pop(name)):
            chunks = (weight.T if transposed else weight).chunk(len(parts))
            for part, chunk in zip(parts, chunks, strict=True):
                tensors[f"{block}.{index}.{part}.weight"] = chunk.contiguous().clone()
    return tensors


def experts_stacked(tensors, transposed=False):
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        block = name.removesuffix(".0.down_proj.weight")
        count = sum(key.startswith(block + ".") for key in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        for key, stack in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
            tensors[f"{block}.{key}"] = (stack.mT if transposed else stack).contiguous()
    return tensors


def nested(tensors):
    """Qwen3.5's and Gemma 4's wrapper."""
    return {re.sub(r"^model\.", "model.language_model.", name): t for name, t in tensors.items()}


def outside(tensors):
    """Kimi K2.5's, Llama 4's and Mistral 3's wrapper."""
    return {f"language_model.{name}": t for name, t in tensors.items()}


MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
}
BY_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 8, "strategy": "channel"}}},
}
EXPERT = r"experts\.\d+\.\w+"

# name: (row, its wrapper's type and prefix, quantization_config, formats, tensors to skip)
UPLOADS = {
    "DeepSeek-V3": (
        "deepseek_v3",
        None,
        FP8_BLOCKS,
        {r"_proj|_proj_with_mqa": fp8_blocks},
        [f"model.layers.2.{name}.weight" for name in ("enorm", "eh_proj", "self_attn.o_proj")],
    ),
    "Kimi-K2.5": (
        "deepseek_v3",
        ("kimi_k25", outside),
        INT4,
        {EXPERT: packed_int4},
        ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"],
    ),
    "MiniMax-M2": ("minimax_m2", None, FP8_BLOCKS, {rf"_proj|{EXPERT}": fp8_blocks}, []),
    "Qwen3-Next-FP8": (
        "qwen3_next",
        None,
        FP8_BLOCKS,
        {"_proj|qkvz": fp8_blocks},
        ["mtp.fc.weight"],
    ),
    "Qwen3.6-NVFP4": (
        "qwen3_5_moe",
        ("qwen3_5_moe", nested),
        MIXED,
        {
            r"attn\.(\w_proj|out_proj|in_proj_qkv|in_proj_z)": modelopt_fp8,
            rf"{EXPERT}|shared_expert\.\w+|lm_head": modelopt_nvfp4,
        },
        ["model.visual.blocks.0.attn.proj.weight", "mtp.layers.0.self_attn.o_proj.weight"],
    ),
    "Nemotron-3-NVFP4": (
        "nemotron_h",
        None,
        MIXED,
        {r"in_proj|out_proj|latent_proj": modelopt_fp8, EXPERT: modelopt_nvfp4},
        ["backbone.layers.2.mixer.k_proj.k_scale", "mtp.layers.0.mixer.o_proj.weight"],
    ),
    "Gemma-4-NVFP4": (
        "gemma4-moe",
        ("gemma4", nested),
        NVFP4,
        {EXPERT: modelopt_nvfp4},
        ["model.vision_tower.encoder.layers.0.self_attn.o_proj.linear.weight"],
    ),
    "Gemma-4-E2B": (
        "gemma4",
        ("gemma4", nested),
        None,
        {},
        [
            "model.audio_tower.layers.0.norm_out.weight",
            "model.language_model.layers.3.self_attn.k_proj.weight",
            "model.language_model.layers.4.self_attn.k_norm.weight",
        ],
    ),
    "Llama-4-FP8": (
        "llama4",
        ("llama4", outside),
        BY_CHANNEL,
        {EXPERT: fp8("weight_scale", by_row=True)},
        ["vision_model.model.layers.0.self_attn.o_proj.weight"],
    ),
    "Ministral-3": (
        "ministral3",
        ("mistral3", outside),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        {"_proj": fp8("weight_scale_inv", "activation_scale")},
        ["vision_tower.transformer.layers.0.attention.o_proj.weight"],
    ),
}
QUICK = {"DeepSeek-V3", "Qwen3.6-NVFP4", "Gemma-4-E2B"}


def upload(tiny, folder, name):
    """The checkpoint, and transformers' model of the same weights."""
    row, wrapper, quantization, formats, skipped = UPLOADS[name]
    (family, changes, _), (wrapper_type, prefixed) = ROWS[row], wrapper or (None, dict)
    (source, model), dense = tiny(family, **changes), {}
    is_stacked, transposed = family in ("gemma4_text", "llama4_text"), family == "llama4_text"

    def publish(tensors):
        stored, values = quantised(experts_apart(tensors, transposed), formats)
        dense.update(experts_stacked(values, transposed) if is_stacked else values)
        return prefixed(stored) | {key: torch.ones(1) for key in skipped}

    config, drop = {"quantization_config": quantization}, ()
    if wrapper_type:
        drop = text = model.config.to_dict()
        config |= {"model_type": wrapper_type, "text_config": text}
    resaved(source, folder / "upload", config, drop, publish)
    return folder / "upload", load_oracle(
        resaved(source, folder / "dense", tensors=lambda _: dense)
    )


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in UPLOADS]
)
def test_whole_and_on_shards(tiny, split, tmp_path, caplog, name):  # noqa: F811
    folder, oracle = upload(tiny, tmp_path, name)
    assert_loads_whole_and_on_shards(folder, oracle, split, caplog)


def gpt_oss_in_mxfp4(tiny, folder):
    """The checkpoint, and transformers' model of the weights as its own reader unpacks them."""
    family, changes, _ = ROWS["gpt_oss"]
    source, dense = tiny(family, **changes | {"intermediate_size": 96})[0], {}

    def publish(tensors):
        dense.update(tensors)
        torch.manual_seed(0)
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            stored, values = mxfp4(tensors.pop(name).mT)
            tensors |= {name + suffix: t for suffix, t in stored.items()}
            dense[name] = values.mT.contiguous()
        return tensors

    resaved(
        source, folder / "upload", {"quantization_config": {"quant_method": "mxfp4"}}, (), publish
    )
    return folder / "upload", load_oracle(
        resaved(source, folder / "dense", tensors=lambda _: dense)
    )


@pytest.mark.parametrize("kernels", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_gpt_oss_from_mxfp4(tiny, split, tmp_path, kernels):  # noqa: F811
    folder, oracle = gpt_oss_in_mxfp4(tiny, tmp_path)
    assert error_of(folder, oracle, (13,), 2, kernels=kernels) < TOLERANCE
    split(2)
    assert error_of(folder, oracle, (13,), 2) < TOLERANCE


def test_mistral3_as_transformers_saves_it(tmp_path, caplog):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        "mistral3",
        text_config=CONFIGS["mistral"] | {"model_type": "mistral"},
        vision_config=tower | {"num_attention_heads": 2},
    )
    oracle = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert error_of(tmp_path, oracle, (13,), 2) < TOLERANCE
    assert "no use for" not in caplog.text
