"""Other processors than this one: all are compiled for, and those that can run here are run."""

import pytest
import torch

from tests.kernels.conformance import test_latent as latent
from tests.kernels.conformance.rig import Rig
from tests.kernels.conformance.test_matrices import ROUNDED_INPUTS
from tests.support.avx512 import avx512
from tgi_py.errors import Fault
from tgi_py.kernels.cpu import storage
from tgi_py.kernels.cpu.library import CompilationUnit, object_code
from tgi_py.kernels.cpu.native import linear
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.pool import BASE_UNIT
from tgi_py.kernels.cpu.target import CpuTarget, host
from tgi_py.kernels.latent import LatentParams
from tgi_py.kernels.operands import AttentionParams, Code, LoraPart, NormParams, Quantized
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.specs.activation import Activation

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = CpuTarget(X86, "haswell", ("+avx2", "+fma", "+f16c"))
AVX512_FEATURES = ("+avx512f", "+avx512bw", "+avx512dq", "+avx512vl", "+avx512vnni")
AVX512 = CpuTarget(X86, "cascadelake", AVX2.features + AVX512_FEATURES)
SKYLAKE = CpuTarget(X86, "skylake-avx512", AVX2.features + AVX512_FEATURES[:-1])
ALDER_LAKE = CpuTarget(X86, "alderlake", (*AVX2.features, "+avxvnni"))
NEON = CpuTarget(ARM, "neoverse-n1", ("+neon", "+dotprod"))
ELF_MACHINES = {X86: 62, ARM: 183}

UNITS = [
    BASE_UNIT,
    storage.attention_unit(torch.int16),
    storage.dense_unit(torch.bfloat16),
    CompilationUnit("linear", (linear,), "i8", "integer"),
    CompilationUnit("linear", (linear,), "e4m3", "dequantizing"),
]
WEIGHTS = {
    "bf16": lambda rig: rig.host(150, 96, scale=0.1).bfloat16(),
    "int8": lambda rig: rig.quantized(Code.INT8, 150, 96, 32, integer_math=True),
    "int4": lambda rig: rig.quantized(Code.INT4, 150, 96, 32, integer_math=True),
    "table": lambda rig: rig.quantized(Code.TABLE4, 150, 96, 48),
}


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.tiling.isa)
@pytest.mark.parametrize(
    "unit",
    [pytest.param(u, marks=() if u.method == "integer" else pytest.mark.slow) for u in UNITS],
    ids=lambda unit: unit.label,
)
def test_compiles(unit, target):
    if target.tiling.isa == host().tiling.isa:
        target = host()  # which the other tests have compiled already
    assert object_code(unit, target)[18] == ELF_MACHINES[target.triple]


@pytest.mark.slow
@pytest.mark.parametrize("target", [SKYLAKE, ALDER_LAKE], ids=lambda target: target.cpu)
@pytest.mark.parametrize("unit", [UNITS[1], UNITS[3]], ids=lambda unit: unit.label)
def test_the_other_integer_instructions_compile(unit, target):
    assert object_code(unit, target)[18] == ELF_MACHINES[X86]


@pytest.mark.slow
@pytest.mark.parametrize("target", [AVX2, NEON], ids=lambda target: target.tiling.isa)
def test_latent_attention_compiles(target):
    assert object_code(storage.latent_unit(torch.int16), target)[18] == ELF_MACHINES[target.triple]


@pytest.mark.slow
def test_latent_attention_on_avx2_is_the_references():
    case = latent.attend([(1, 300, 1), (0, 20, 40)], LatentParams(5, 72, 8, 0.1))
    actual, expected = (case(o, Rig(o, torch.float16)) for o in (runnable(AVX2), ReferenceOps()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def test_an_old_processor_is_refused_with_a_remedy():
    with pytest.raises(Fault, match="--kernels reference"):
        CpuOps(torch.float16, 1, CpuTarget(X86, "nehalem", ("+sse4.2", "-avx2")))


def runnable(target, exactly=False):
    if not exactly and (target.tiling.isa, target.dot) == (host().tiling.isa, host().dot):
        target = host()  # which the other tests have compiled already
    if host().triple != X86 or not set(target.features) <= set(host().features):
        pytest.skip("this processor cannot run that code")
    return CpuOps(torch.int16, 2, target)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_avx2_multiplies_exactly_as_the_host_does(weights):
    def project(ops):
        rig = Rig(ops, torch.float32)
        matrix, x = ops.pack(WEIGHTS[weights](rig), rig.host(150)), rig.random(28, 96)
        out = rig.empty(28, 150)
        for rows, to in zip(x.split([*range(1, 8)]), out.split([*range(1, 8)]), strict=True):
            ops.linear(rows, matrix, to)
        return out

    # Without VNNI, int8's inputs are rounded a little more coarsely.
    tolerance = ROUNDED_INPUTS if weights == "int8" and host().dot != AVX2.dot else 0
    on_avx2, on_host = project(runnable(AVX2)), project(CpuOps(torch.float16, 2))
    torch.testing.assert_close(on_avx2, on_host, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("code", [Code.INT8, Code.INT4])
def test_vnni_tiles_multiply_as_the_reference_does_in_any_batch(code):
    """From 32 rows on, `int4` is unpacked a chunk at a time. These inputs make three chunks."""

    def project(ops, sizes):
        rig = Rig(ops, torch.float32)
        matrix = ops.pack(rig.quantized(code, 150, 480, 32, integer_math=True), rig.host(150))
        x, out = rig.random(131, 480), rig.empty(131, 150)
        for rows, to in zip(x.split(sizes), out.split(sizes), strict=True):
            ops.linear(rows, matrix, to)
        return out

    together = project(avx512(None), [131])
    assert torch.equal(together, project(avx512(None), [*range(1, 8), 31, 32, 40]))
    expected = project(ReferenceOps(), [131])
    assert (together - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("target", [None, pytest.param(AVX2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [1, 2, 256])
def test_every_fp8_code_is_read_exactly(target, rows):
    """AMD's AVX2 processors read them as subnormal fp32s, and the others as fp16s."""
    ops = runnable(target, exactly=True) if target else CpuOps(torch.int16, 2)
    finite = torch.tensor(
        [code for code in range(256) if code & 127 != 127] + [0, 0], dtype=torch.uint8
    )
    codes = torch.stack([finite.roll(shift) for shift in range(5)])
    scales = torch.tensor([[1e-9], [3e-4], [1.0], [7.0], [200.0]])
    matrix, out = ops.pack(Quantized(Code.FP8, codes, scales, 256)), torch.empty(256, 5)
    for x, to in zip(torch.eye(256).split(rows), out.split(rows), strict=True):
        ops.linear(x, matrix, to)
    assert torch.equal(out.T, codes.view(torch.float8_e4m3fn).float() * scales)


@pytest.mark.parametrize("code", [127, -128])
def test_the_largest_products_of_bytes_do_not_saturate(code):
    ops, halves = runnable(AVX2), torch.arange(255)[:, None] / 2
    x = torch.cat([halves, 127 - halves], 1).repeat(1, 16)  # pairs that both round up, among them
    x = torch.cat([x, -x, x * torch.tensor([1, -1]).repeat(16), torch.ones(1, 32)])
    codes, out = torch.full((1, 32), code).to(torch.int8).view(torch.uint8), torch.empty(len(x), 1)
    weight = Quantized(Code.INT8, codes, torch.ones(1, 1).half(), 32, integer_math=True)
    ops.linear(x, ops.pack(weight), out)
    step = torch.maximum(x.abs().amax(1), x[:, :2].sum(1).abs()) / 127
    expected = (x * (1 / step)[:, None]).round().sum(1) * step * code
    torch.testing.assert_close(out.flatten(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "target", [AVX2, pytest.param(SKYLAKE, marks=pytest.mark.slow)], ids=lambda target: target.cpu
)
def test_a_layer_runs_as_the_reference_does(target):
    def layer(ops):
        rig, attention = Rig(ops, torch.float16), AttentionParams(5, 1, 40, 0.2)
        table = rig.block_table(2, 300)
        batch = rig.batch([(1, 0, 1), (0, 0, 300)], table, adapters=[0, -1], padding=0)
        cache, bank = rig.cache(table, 1, 40), ops.new_lora_bank(1, 200, 200, 8)
        bank.put(0, [LoraPart(3, rig.host(5, 200, scale=0.1), rig.host(70, 5))])
        qkv, x, y = rig.random(301, 280), rig.empty(301, 200), rig.empty(301, 200)
        ops.rope_store(qkv, attention, None, cache, batch)
        ops.attend(qkv[:, :200], attention, cache, batch, x)
        attended = x.clone()
        ops.norm(x, NormParams(rig.host(200), rig.host(200), 1e-5, centered=True), y)
        ops.lora(x, bank, batch, y)
        ops.activate(y, Activation.GELU, x)
        sampling_batch = rig.sampling_batch(
            [{}, {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "draw": 0.7}]
        )
        tokens, logprobs = rig.ints([0, 0]), torch.zeros(2)
        ops.sample(x[-2:].clone(), sampling_batch, tokens, logprobs)
        return attended, x, tokens, logprobs

    actual, expected = layer(runnable(target)), layer(ReferenceOps())
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=5e-4)
    # The reference's cache is not rounded, and the norm magnifies that difference.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=5e-3)
