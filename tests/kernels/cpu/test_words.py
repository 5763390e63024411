"""Matmuls in 16-bit integers: dense matrices from `pack_encoder`, and quantised weights."""

import pytest
import torch

from tests.kernels.cpu.test_targets import ALDER_LAKE, AVX2, AVX512, SKYLAKE, runnable
from tgi_py.kernels.cpu.library import object_code
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.word_storage import WORDS_UNIT
from tgi_py.kernels.operands import Code, Quantized
from tgi_py.kernels.select import choose_ops
from tgi_py.settings import Settings
from tgi_py.weights.quantize import FP4


def multiply(x, weight, bias=None, ops=None):
    ops, out = ops or CpuOps(torch.int16, 2), torch.empty(len(x), len(weight))
    ops.linear(x, ops.pack_encoder(weight, bias), out)
    return out


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


@pytest.mark.parametrize("target", [None, pytest.param(AVX2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("inputs", [1, 31, 77, 768, 4304])
def test_the_error_is_about_that_of_fp16(inputs, target):
    x = randn(13, inputs) * torch.logspace(-4, 4, 13)[:, None]
    weight, bias = randn(75, inputs).bfloat16(), randn(75) * 1e-4
    expected = x @ weight.float().T + bias
    error = multiply(x, weight, bias, target and runnable(target)) - expected
    # Each operand is rounded to steps of its norm / 46,000, or of its largest value / 32,767.
    assert (error.norm(dim=1) / expected.norm(dim=1)).max() < 3e-5 + 1.5e-5 * inputs**0.5


@pytest.mark.parametrize("inputs", [2, 64, 12288])
def test_the_largest_possible_sums_do_not_overflow(inputs):
    x = torch.stack(
        [torch.ones(inputs), -torch.ones(inputs), randn(inputs), torch.eye(1, inputs)[0]]
    )
    error = multiply(x, x) - x @ x.T
    assert (error.abs() / torch.outer(x.norm(dim=1), x.norm(dim=1))).max() < 5e-3


def test_a_row_does_not_depend_on_its_batch():
    x, weight = randn(28, 100), randn(150, 100)
    parts = [multiply(rows, weight) for rows in x.split([*range(1, 8)])]
    assert torch.equal(torch.cat(parts), multiply(x, weight, ops=CpuOps(torch.int16, 1)))


def test_zeros_stay_zeros_and_a_nan_is_not_lost():
    x, weight = randn(4, 40), randn(3, 40)
    x[0], x[1, 7], x[2, 9], weight[2] = 0, torch.nan, torch.inf, 0
    out = multiply(x, weight)
    assert not out[0].any() and out[3, 2] == 0 and not out[1:3].isfinite().any()


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_float32_rounds_nothing(kv_cache_dtype):
    threads = torch.get_num_threads()  # which `choose_ops` sets
    settings = Settings(
        device="cpu", dtype="float32", kv_cache_dtype=kv_cache_dtype, threads=threads
    )
    ops, _ = choose_ops(settings, "bfloat16", 0, 1)
    x, weight = randn(5, 300), randn(9, 300)
    out = multiply(x, weight, ops=ops)
    torch.testing.assert_close(out, x @ weight.T, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("code", "byte", "zero", "group", "value", "method"),
    [
        (Code.INT8, 0x80, None, 128_000, -128, "words"),
        (Code.INT8, 0x80, None, 132_000, -128, "dequantizing"),
        (Code.INT8, 0x80, 255, 14_336, -383, "words"),
        (Code.INT8, 0x80, 255, 16_384, -383, "dequantizing"),
        (Code.TABLE4, 0x00, None, 64, -1, "words"),
        (Code.TABLE4, 0x00, None, 80, -1, "dequantizing"),
    ],
)
def test_a_group_whose_sum_could_overflow_is_multiplied_in_fp32(
    code, byte, zero, group, value, method
):
    codes = torch.full((1, group // (1 + (code is Code.TABLE4))), byte, dtype=torch.uint8)
    zeros = zero and torch.full((1, 1), zero, dtype=torch.uint8)
    table = torch.linspace(-1, 1, 16) if code is Code.TABLE4 else None
    ops, out = CpuOps(torch.int16, 1), torch.empty(1, 1)
    matrix = ops.pack(Quantized(code, codes, torch.ones(1, 1), group, zeros, table))
    ops.linear(torch.ones(1, group), matrix, out)
    assert matrix.unit.method == (method if ops.target.tiling.isa != "neon" else "dequantizing")
    assert out.item() == pytest.approx(value * group, rel=5e-3)


def test_the_values_of_fp4_stay_exact():
    ops, out = CpuOps(torch.int16, 1), torch.empty(16, 1)
    codes = (torch.arange(0, 16, 2) * 17 + 16).to(torch.uint8)[None]  # 0 to 15
    weight = Quantized(Code.TABLE4, codes, torch.ones(1, 1), 16, table=torch.tensor(FP4))
    ops.linear(torch.eye(16), ops.pack(weight), out)
    torch.testing.assert_close(out.flatten(), weight.table, rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("target", [SKYLAKE, AVX512, ALDER_LAKE], ids=lambda target: target.cpu)
@pytest.mark.parametrize("kind", ["i16", "i8", "nibble", "table"])
def test_it_compiles_for_other_processors(target, kind):
    assert object_code(WORDS_UNIT._replace(kind=kind), target).startswith(b"\x7fELF")
