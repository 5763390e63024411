"""The back ends under test, and the comparison of one with the reference.

A back end is a function from the KV cache's type, or None, to its `Ops`.
"""

import platform

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.reference.ops import ReferenceOps

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2, torch.int16: 5e-4}
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MULTIPROCESSORS = {80: 108, 90: 132}  # of an A100 and an H100; they decide how work is split


def reference(kv_dtype):
    return ReferenceOps("cpu", torch.float16, kv_dtype, block_size=16)


def cpu(kv_dtype):
    from tgi_py.kernels.cpu.ops import CpuOps

    return CpuOps(kv_dtype or torch.int16, threads=2)


def neon(kv_dtype):
    """The CPU's kernels compiled for ARM, and emulated."""
    from tests.support.neon import neon

    return neon(kv_dtype)


def avx512(kv_dtype):
    """The CPU's kernels with AVX-512's tiles and VNNI, for a host that lacks them."""
    from tests.support.avx512 import avx512

    return avx512(kv_dtype)


def triton(dtype, device):
    """On a GPU, or on the CPU under Triton's interpreter."""

    def make(kv_dtype):
        pytest.importorskip("triton")
        from tgi_py.kernels.triton.ops import TritonOps
        from tgi_py.kernels.triton.runtime import open_runtime

        return TritonOps(open_runtime(torch.device(device)), dtype, kv_dtype or dtype)

    return make


class Compiled:
    """Triton's kernels with one GPU's tiles, compiled for it and executed on the CPU."""

    def __init__(self, capability, dtype, assemble=False):
        self.capability = capability
        self.dtype = dtype
        self.assemble = assemble
        self.device = None

    def __call__(self, kv_dtype):
        pytest.importorskip("triton")
        from tests.support.ptx import install
        from tgi_py.kernels.triton.ops import TritonOps
        from tgi_py.kernels.triton.runtime import TritonRuntime
        from tgi_py.kernels.triton.tiles import architecture

        self.device = install(self.capability, self.assemble)
        tiles = architecture(divmod(self.capability, 10))
        runtime = TritonRuntime(torch.device("cpu"), tiles, MULTIPROCESSORS[self.capability])
        return TritonOps(runtime, self.dtype, kv_dtype or self.dtype)

    def check_machine_code(self):
        """Looks in the kernels that the last `Ops` launched for what PTX does not show."""
        from tests.support.ptx.sass import hazards_of

        for kernel in set(self.device.launched) if self.assemble else ():
            hazards = hazards_of(kernel)
            assert not hazards, f"{kernel.name}: {hazards[0]}"


def back_ends(config, interpreted=True):
    """The parameters of `make_ops` in this run of pytest."""
    if config.option.compiled:
        for capability in MULTIPROCESSORS:
            for name, dtype in HALF_TYPES.items():
                back_end = Compiled(capability, dtype, assemble=capability == 90)  # for its wgmmas
                yield pytest.param(back_end, id=f"sm_{capability}-{name}", marks=pytest.mark.slow)
        return
    yield pytest.param(reference, id="reference")
    yield pytest.param(cpu, id="cpu")
    if platform.machine() == "x86_64":
        yield pytest.param(neon, id="neon", marks=pytest.mark.slow)
        yield pytest.param(avx512, id="avx512", marks=pytest.mark.slow)
    if torch.cuda.is_available():
        for name, dtype in HALF_TYPES.items():
            yield pytest.param(triton(dtype, "cuda:0"), id=f"triton-{name}", marks=pytest.mark.gpu)
    elif interpreted:
        # The interpreter has no bf16 arithmetic.
        yield pytest.param(triton(torch.float16, "cpu"), id="triton-fp16")
        yield pytest.param(triton(torch.float32, "cpu"), id="triton-fp32", marks=pytest.mark.slow)


def compare(
    make_ops, case, kv_dtype=None, tolerance=0.0, exact=False, cpu_tolerance=0.0, aligned=True
):
    """Runs `case(ops, rig) -> tensors` on the back end and on the fp32 reference, and compares.

    With `exact`, the activations' type adds nothing to the tolerance.
    """
    ops = make_ops(kv_dtype)
    unrounded = ops.kv_dtype == torch.int16  # which the reference lacks
    oracle = ReferenceOps("cpu", torch.float32, None if unrounded else ops.kv_dtype, 8)
    rig = Rig(ops, ops.dtype, aligned)
    results, expected = case(ops, rig), case(oracle, Rig(oracle, ops.dtype))
    tolerance = tolerance if exact else max(tolerance, TOLERANCE[ops.dtype])
    if make_ops in (cpu, neon, avx512):
        tolerance = max(tolerance, cpu_tolerance)
    if unrounded and rig.caches:
        tolerance = max(tolerance, TOLERANCE[torch.int16])
    for result, reference in zip(results, expected, strict=True):
        result = result.to("cpu", reference.dtype)
        limit = tolerance if reference.is_floating_point() else 0
        torch.testing.assert_close(result, reference, rtol=limit, atol=limit, equal_nan=True)
    assert rig.frames_intact(), "an op wrote outside its buffer"
    if isinstance(make_ops, Compiled):
        make_ops.check_machine_code()
