"""Whole models in the types that the `gguf` package cannot write, whose blocks are random."""

from itertools import cycle

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.models.compare import TOLERANCE, error_of, start
from tests.models.test_shards import split  # noqa: F401
from tests.support.blocks import random_blocks
from tests.support.gguf_files import convert, save_distinct, with_values_of, write
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.specs.block_formats import BLOCK_FORMATS


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants need rows of 256. The head is tied, as it is in most small models."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    return folder, save_distinct(folder, "llama", tie_word_embeddings=True, **sizes)


def write_random(folder, path, type_of):
    metadata, tensors = convert(folder, "llama")
    generator = torch.Generator().manual_seed(0)
    for name, values in tensors.items():
        if values.ndim == 2:
            blocks = random_blocks(type_of(name), *values.shape, generator)
            tensors[name] = blocks.data.numpy(), Type[blocks.format.name]
    return write(path, metadata, tensors)


def test_every_type_in_one_file(wide, split, tmp_path):  # noqa: F811
    (folder, model), types = wide, cycle(BLOCK_FORMATS)
    metadata, tensors = convert(folder, "llama")
    assert sum(values.ndim == 2 for values in tensors.values()) >= len(BLOCK_FORMATS)
    file = write_random(folder, tmp_path / "mixed.gguf", lambda _: next(types))
    oracle = with_values_of(model, write(tmp_path / "F32.gguf", metadata, tensors), file)
    assert error_of(file, oracle, (15,), 2) < TOLERANCE
    split(2)  # each shard has half of a block of inputs
    assert error_of(file, oracle, (15,), 2) < TOLERANCE


@pytest.mark.parametrize(
    ("most", "finer"),
    [("Q4_K", "Q6_K"), ("Q8_0", "Q8_0"), pytest.param("Q5_K", "Q6_K", marks=pytest.mark.slow)],
    ids=["Q4_K_M", "Q8_0", "Q5_K_M"],
)
def test_the_cpu_multiplies_integers_in_about_the_files_memory(
    wide, tmp_path, monkeypatch, most, finer
):
    def type_of(name):
        """As llama-quantize mixes them, even within the fused Q, K and V."""
        return finer if name.startswith(("token_embd", "blk.1.attn_v", "blk.1.ffn_down")) else most

    def linear(ops, x, matrix, out):
        units.add(matrix.unit)
        multiply(ops, x, matrix, out)

    file = write_random(wide[0], tmp_path / "a.gguf", type_of)
    units, multiply = set(), CpuOps.linear
    monkeypatch.setattr(CpuOps, "linear", linear)
    driver = start(file, kernels="auto", device="cpu", dtype=None)
    (out,) = driver.generate([[5, 6, 7]], 2)
    assert len(out.tokens) == 2
    assert {unit.kind for unit in units} == {most, finer}
    assert all(unit.rounds_inputs for unit in units)
    assert driver.model.weight_bytes <= 1.15 * file.stat().st_size
