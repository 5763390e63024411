"""Every test here runs on each back end: Triton on a GPU if there is one, else interpreted."""

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.reference.ops import ReferenceOps

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2, torch.int16: 5e-4}


def reference(kv_dtype):
    return ReferenceOps("cpu", torch.float16, kv_dtype, block_size=16)


def cpu(kv_dtype):
    from tgi_py.kernels.cpu.ops import CpuOps

    return CpuOps(kv_dtype or torch.int16, threads=2)


def triton(dtype, device):
    def make(kv_dtype):
        pytest.importorskip("triton")
        from tgi_py.kernels.triton.ops import TritonOps
        from tgi_py.kernels.triton.runtime import open_runtime

        return TritonOps(open_runtime(torch.device(device)), dtype, kv_dtype or dtype)

    return make


def back_ends():
    yield pytest.param(reference, id="reference")
    yield pytest.param(cpu, id="cpu")
    if torch.cuda.is_available():
        yield pytest.param(triton(torch.float16, "cuda:0"), id="triton-fp16", marks=pytest.mark.gpu)
        yield pytest.param(
            triton(torch.bfloat16, "cuda:0"), id="triton-bf16", marks=pytest.mark.gpu
        )
    else:
        # The interpreter has no bf16 arithmetic.
        yield pytest.param(triton(torch.float16, "cpu"), id="triton-fp16")
        yield pytest.param(triton(torch.float32, "cpu"), id="triton-fp32", marks=pytest.mark.slow)


@pytest.fixture(params=back_ends())
def make_ops(request):
    return request.param


@pytest.fixture
def conforms(make_ops):
    """Runs `case(ops, rig) -> tensors` on the back end and on the fp32 reference, and compares."""

    def check(case, kv_dtype=None, tolerance=0.0, exact=False):
        ops = make_ops(kv_dtype)
        unrounded = ops.kv_dtype == torch.int16  # which the reference lacks
        oracle = ReferenceOps("cpu", torch.float32, None if unrounded else ops.kv_dtype, 8)
        rig = Rig(ops, ops.dtype)
        results, expected = case(ops, rig), case(oracle, Rig(oracle, ops.dtype))
        tolerance = tolerance if exact else max(tolerance, TOLERANCE[ops.dtype])
        if unrounded and rig.caches:
            tolerance = max(tolerance, TOLERANCE[torch.int16])
        for result, wanted in zip(results, expected, strict=True):
            result = result.to("cpu", wanted.dtype)
            limit = tolerance if wanted.is_floating_point() else 0
            torch.testing.assert_close(result, wanted, rtol=limit, atol=limit, equal_nan=True)
        assert rig.frames_intact(), "an op wrote outside its buffer"

    return check
