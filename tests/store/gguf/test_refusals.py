"""What cannot be served is refused by name, and no metadata can raise anything but a `Fault`."""

import asyncio
import random
from contextlib import suppress

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.store.starting import refusal, settings_for, start, warnings
from tests.support.gguf_files import write
from tests.support.server import Command
from tgi_py.errors import Fault
from tgi_py.front.startup.gguf import read_gguf_model
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.store.gguf.architectures import ARCHITECTURES
from tgi_py.store.location import LocalFolder
from tgi_py.store.open_repo import open_repo

VECTOR = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "code", "words"),
    [
        ({"general.architecture": "rwkv7"}, {}, "gguf-unsupported", "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, {}, "gguf-unsupported", "PEFT"),
        ({"llama.pooling_type": 3}, {}, "gguf-unsupported", "embedding"),
        ({"prism.hadamard.version": 1}, {}, "gguf-unsupported", "Hadamard"),
        ({"llama.rope.scaling.type": "new"}, {}, "gguf-unsupported", "'new'"),
        ({"llama.feed_forward_length": [128, 64]}, {}, "gguf-unsupported", "different values"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "gguf-unsupported", "'rwkv'"),
        ({"tokenizer.ggml.pre": "chameleon"}, {}, "gguf-unsupported", "'chameleon'"),
        ({"tokenizer.ggml.pre": None}, {}, "bad-gguf", "pre-tokenizer"),
        ({"llama.context_length": None}, {}, "bad-gguf", "no `llama.context_length`"),
        ({"llama.block_count": 3}, {}, "bad-gguf", "lacks tensors"),
        ({"llama.block_count": 1}, {}, "gguf-unsupported", "no use for: model.layers.1."),
        ({"llama.attention.head_count_kv": 4}, {}, "bad-gguf", "do not fit"),
        ({}, {"blk.0.attn_q.scale": VECTOR}, "gguf-unsupported", "blk.0.attn_q.scale"),
        ({}, {"blk.0.attn_q_norm.weight": VECTOR}, "gguf-unsupported", "no use for"),
    ],
)
def test_it_is_refused_by_name(llama, tmp_path, metadata, tensors, code, words):
    file = write(tmp_path / "a.gguf", llama.metadata | metadata, llama.tensors | tensors)
    message = refusal(file, code)
    assert words in message and str(file) in message and "config.json" not in message


def test_a_file_that_is_cut_short(llama, tmp_path):
    (tmp_path / "a.gguf").write_bytes(llama.file.read_bytes()[:-100])
    assert "cut short" in refusal(tmp_path / "a.gguf", "wrong-size")


def test_only_a_file_of_floats_can_be_quantised_at_load(llama, tmp_path):
    assert start(llama.file, quantize="int8").tensors
    file = write(tmp_path / "a.gguf", llama.metadata, llama.tensors, lambda _: Type.Q8_0)
    assert "already gguf" in refusal(file, "quantization-mismatch", quantize="int4")


def test_neither_transformers_nor_convert_takes_one(llama, tmp_path):
    assert "--model-impl" in refusal(llama.file, "gguf-unsupported", model_impl="transformers")
    with Command("convert", llama.file, tmp_path / "out") as command:
        assert command.wait() == 1 and "is not converted" in command.log


def test_a_setting_that_is_not_used_gets_a_warning(llama, tmp_path, caplog):
    start(write(tmp_path / "a.gguf", llama.metadata | {"llama.num_loops": 2}, llama.tensors))
    (warning,) = warnings(caplog)
    assert "not used: num_loops" in warning


OTHER_KEYS = {
    "expert_count": 2, "expert_used_count": 1, "nextn_predict_layers": 0, "ssm.inner_size": 64,
    "ssm.state_size": 8, "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.conv_kernel": 4,
    "attention.sliding_window": 4, "attention.sliding_window_pattern": 2, "shortconv.l_cache": 3,
    "attention.key_length_swa": 16, "attention.kv_lora_rank": 8, "attention.value_length": 16,
    "rope.dimension_count": 8, "rope.scaling.type": "yarn", "rope.scaling.factor": 2.0,
}  # fmt: skip
OTHER_TENSORS = (
    "ffn_gate_inp.weight", "ffn_down_exps.weight", "ffn_gate_up_exps.weight", "attn_qkv.weight",
    "attn_qkv_gate.weight", "ssm_out.weight", "ssm_ba.weight", "ssm_a", "ssm_conv1d.weight",
    "ssm_beta_alpha.weight", "attn_k_b.weight", "attn_q.weight", "attn_output.weight",
)  # fmt: skip
ODD_VALUES = None, 0, 1, 3, -1, 2**31 - 1, 1e-30, float("nan"), "x", True, [0, 7], [True], ["a b"]


@pytest.mark.parametrize("seed", range(3))
def test_random_metadata_and_shapes_give_a_model_or_a_fault(llama, tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "a.gguf"

    async def read():
        async with await open_repo(LocalFolder(path), settings_for(path)) as repo:
            Tokenizer((await read_gguf_model(repo, None)).files).encode("Hello there")

    num_served = 0
    for name in [*ARCHITECTURES, *["llama"] * 30]:
        others = {} if name == "llama" else {f"{name}.{k}": v for k, v in OTHER_KEYS.items()}
        metadata = {k.replace("llama.", f"{name}."): v for k, v in llama.metadata.items()} | others
        metadata |= {rng.choice(list(metadata)): rng.choice(ODD_VALUES)}
        tensors = dict(llama.tensors)
        for tensor in rng.sample(OTHER_TENSORS, 0 if name == "llama" else 2):
            shape = rng.choices([1, 2, 8, 33], k=rng.randint(1, 3))
            tensors[f"blk.0.{tensor}"] = np.ones(shape, np.float32)
        write(path, metadata | {"general.architecture": name}, tensors)
        with suppress(Fault):
            asyncio.run(read())
            num_served += 1
    assert num_served
