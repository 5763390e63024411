"""Matrices in GGUF's block formats."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tests.support.blocks import gguf_values, random_blocks
from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.weights.blocks import cut_columns

# The CPU compiles kernels for each format, which takes seconds: `make test` has a Q4_K_M file's.
FORMATS = [
    pytest.param(name, marks=() if name in ("Q4_K", "Q6_K", "Q8_0") else pytest.mark.slow)
    for name in BLOCK_FORMATS
]


def width_of(name):
    """Of two blocks; or of small ones, which end within a step of the GPU's kernel."""
    return 512 if BLOCK_FORMATS[name].size == 256 else 160


def unrounded(rig, rows, width):
    """Inputs that keep their values when each 32 are rounded to bytes, so tolerances are tight."""
    codes = (rig.integers(255, rows, width + -width % 32) - 127).view(rows, -1, 32)
    codes[..., 7::8] = 127
    values = codes * 2.0 ** -(6 + rig.integers(3, *codes.shape[:2], 1))
    return rig.empty(rows, width).copy_(values.flatten(1)[:, :width])


def check_linear(conforms, name, tokens, width=None, outputs=75):
    width = width or width_of(name)

    def case(ops, rig):
        weight = random_blocks(name, outputs, width, rig.generator)
        out = rig.empty(tokens, outputs)
        ops.linear(unrounded(rig, tokens, width), ops.pack(weight, rig.host(outputs)), out)
        return [out]

    conforms(case)


@pytest.mark.parametrize("name", FORMATS)
def test_linear(conforms, name):
    check_linear(conforms, name, 7)


@pytest.mark.parametrize("tokens", [1, 70, pytest.param(300, marks=pytest.mark.slow)])
def test_linear_at_each_size_of_step(conforms, tokens):
    check_linear(conforms, "Q4_K", tokens)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lookup_gives_the_values_that_gguf_does(make_ops, name):
    ops = make_ops(None)
    rig, width, ids = Rig(ops, ops.dtype), width_of(name), [74, 0, 9, 9, 63, 64]
    weight, out = random_blocks(name, 75, width, rig.generator), rig.empty(6, width)
    ops.lookup(ops.pack(weight), rig.ints(ids), out)
    # A GPU scales Q4_0 in the activations' type, which rounds the scale first if that is bf16.
    rtol = 2**-7 if (name, ops.dtype) == ("Q4_0", torch.bfloat16) else 0
    expected = gguf_values(weight)[ids].to(ops.dtype)
    torch.testing.assert_close(out.cpu(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_it_takes_the_memory_that_is_estimated(make_ops, name):
    ops, weight = make_ops(None), random_blocks(name, 128, 1024)
    size = ops.pack(weight).nbytes
    assert size <= (1.2 if name == "Q2_K" else 1.07) * weight.data.nbytes
    if ops.name != "reference":
        assert size == pytest.approx(128 * 1024 * weight.format.memory_bits / 8, abs=64)


def shard_of(rig, outputs):
    """Columns in another order, of which a shard has some: both blocks are partly unused."""
    order = torch.arange(512).view(2, 4, 64).transpose(0, 1).flatten().int()
    weight = replace(random_blocks("Q6_K", outputs, 512, rig.generator), columns=order)
    return cut_columns(weight, range(64, 360))


def test_a_shards_slice_of_reordered_columns(conforms):
    def case(ops, rig):
        out = rig.empty(3, 75)
        ops.linear(unrounded(rig, 3, 296), ops.pack(shard_of(rig, 75)), out)
        return [out]

    conforms(case)


def check_experts(conforms, make, inputs):
    def case(ops, rig):
        stack = ops.pack_experts((make(rig, 40) for _ in range(5)), 5, rig.host(5, 40))
        experts = rig.ints(torch.rand(9, 5, generator=rig.generator).argsort()[:, :2].contiguous())
        experts = ops.group_by_expert(experts, 5)
        up, down = rig.empty(18, 40), rig.empty(18, 40)
        ops.expert_linear(unrounded(rig, 9, inputs), stack, experts, up)
        ops.expert_linear(unrounded(rig, 18, inputs), stack, experts, down)
        return [up, down]

    conforms(case)


@pytest.mark.parametrize(
    "name",
    ["Q4_K", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Q5_1", "IQ4_XS", "MXFP4"))],
)
def test_expert_linear(conforms, name):
    width = width_of(name)
    check_experts(
        conforms, lambda rig, rows: random_blocks(name, rows, width, rig.generator), width
    )


def test_a_shards_slice_of_experts(conforms):
    check_experts(conforms, shard_of, 296)
