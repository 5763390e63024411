"""Families that transformers lacks, each against a relative that it has.

The relative's tensors get the upload's names, and hooks add what the upload's code does beyond it.
"""

import copy
import re

import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tests.models.checked import Checked
from tests.models.compare import MOVED, TOLERANCE, error_of, resaved
from tests.models.test_shards import split  # noqa: F401 (a fixture)
from tests.support.tiny import VOCAB_SIZE
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.specs.families import own_code

MULTI_HEAD = {"num_key_value_heads": 4}
NEWER_KEYS = ("rope_parameters", "layer_types", "num_key_value_heads", "head_dim")


def fuse_qkv(tensors, fused):
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        tensors[name.replace("q_proj", fused)] = torch.cat(parts)
    return tensors


def baichuan(tiny, folder, monkeypatch, version=1, alibi=False):
    source, oracle = tiny("llama", **MULTI_HEAD)
    oracle = copy.deepcopy(oracle)
    if version == 2:
        monkeypatch.setattr(own_code, "_BAICHUAN_2_VOCABULARY", VOCAB_SIZE - 2)  # tokens added
        oracle.lm_head.weight.data = torch.nn.functional.normalize(oracle.lm_head.weight.data)

    def with_alibi(module, arguments, keywords):
        cos, sin = keywords["position_embeddings"]
        bias = build_alibi_tensor(torch.ones(1, cos.shape[1]), 4, torch.float32)
        keywords["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
        keywords["attention_mask"] = keywords["attention_mask"] + bias[None]
        return arguments, keywords

    if alibi:
        monkeypatch.setattr(own_code, "_BAICHUAN_13B_HIDDEN", 64)
        for layer in oracle.model.layers:
            layer.self_attn.register_forward_pre_hook(with_alibi, with_kwargs=True)
    config, drop = (
        {"model_type": "baichuan", "model_max_length": 512},
        (*NEWER_KEYS, "max_position_embeddings"),
    )
    return resaved(source, folder, config, drop, lambda old: fuse_qkv(old, "W_pack")), oracle


def qwen(tiny, folder, monkeypatch):
    source, oracle = tiny("qwen2", **MULTI_HEAD, use_sliding_window=False)
    names = {
        "model.layers": "transformer.h",
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "self_attn": "attn",
        "o_proj": "c_proj",
        "down_proj": "c_proj",
        "gate_proj": "w2",
        "up_proj": "w1",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
    }

    def rename(tensors):
        fused = fuse_qkv(tensors, "c_attn").items()
        return {re.sub("|".join(names), lambda m: names[m[0]], name): t for name, t in fused}

    config = {"model_type": "qwen", "intermediate_size": 256, "seq_length": 128}
    return resaved(source, folder, config, NEWER_KEYS, rename), oracle


def solar(tiny, folder, monkeypatch):
    source, oracle = tiny("llama", num_hidden_layers=6)
    oracle, saved = copy.deepcopy(oracle), {}
    config = {"bskcn_1": [1, 3], "bskcn_2": [2], "bskcn_3": [2, 4], "bskcn_4": [4, 5]}

    def before(index, x):
        for slot in (1, 2):
            if index in config[f"bskcn_{slot}"]:
                saved[slot] = x
        for slot in (1, 2):
            if index in config[f"bskcn_{slot + 2}"]:
                x = 0.7 * saved[slot] + 0.3 * x
        return x

    for index, layer in enumerate(oracle.model.layers):
        layer.register_forward_pre_hook(lambda _, arguments, i=index: before(i, *arguments))
    return resaved(source, folder, config | {"model_type": "solar", "bskcn_tv": [0.9, 0.7]}), oracle


def santacoder(tiny, folder, monkeypatch):
    source, oracle = tiny("gpt_bigcode")

    def as_conv1d(tensors):
        for name in [name for name in tensors if "c_attn" in name]:
            q, kv = tensors.pop(name).split([64, 32])
            tensors |= {name.replace("c_attn", "q_attn"): q, name.replace("c_attn", "kv_attn"): kv}
        return {n: (t.t() if ".h." in n else t).contiguous().clone() for n, t in tensors.items()}

    config = {"model_type": "gpt2", "attention_head_type": "multiquery"}
    return resaved(source, folder, config, ["multi_query"], as_conv1d), oracle


UPLOADS = {
    "baichuan-7b": baichuan,
    "baichuan2-13b": lambda *arguments: baichuan(*arguments, version=2, alibi=True),
    "qwen": qwen,
    "solar": solar,
    "santacoder": santacoder,
}


@pytest.mark.parametrize("name", UPLOADS)
def test_whole_and_on_shards(tiny, split, tmp_path, monkeypatch, caplog, name):  # noqa: F811
    folder, oracle = UPLOADS[name](tiny, tmp_path, monkeypatch)
    assert error_of(folder, oracle, kernels="auto") < TOLERANCE
    split(3)
    assert error_of(folder, oracle, (15,), 2) < TOLERANCE
    assert "no use for" not in caplog.text  # no tensor was taken for a stray


@pytest.mark.slow
@pytest.mark.parametrize("name", UPLOADS)
def test_on_triton_and_under_the_self_check(tiny, tmp_path, monkeypatch, name):
    pytest.importorskip("triton")
    folder, oracle = UPLOADS[name](tiny, tmp_path, monkeypatch)
    assert error_of(folder, oracle, (9,), 1, kernels="triton") < TOLERANCE
    assert Checked(folder, ReferenceOps("cpu", torch.bfloat16), lora=False).run() < 0.5


@pytest.mark.parametrize("size", ["_BAICHUAN_2_VOCABULARY", "_BAICHUAN_13B_HIDDEN"])
def test_the_comparison_fails_without_each_of_baichuans_traits(tiny, tmp_path, monkeypatch, size):
    folder, oracle = UPLOADS["baichuan2-13b"](tiny, tmp_path, monkeypatch)
    monkeypatch.setattr(own_code, size, 999)
    assert error_of(folder, oracle, (12,), 1) > MOVED


@pytest.mark.parametrize("key", ["bskcn_3", "bskcn_4"])
def test_the_comparison_fails_without_each_of_solars_skips(tiny, tmp_path, monkeypatch, key):
    folder, oracle = solar(tiny, tmp_path / "whole", monkeypatch)
    assert error_of(resaved(folder, tmp_path / "less", {key: []}), oracle, (12,), 1) > MOVED
