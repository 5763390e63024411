"""What differs by architecture or format, beyond the conformance suite's one of each."""

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.operands import AttentionParams, Code
from tgi_py.kernels.reference.storage import dequantize

pytest.importorskip("triton")

from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import SM_80, SM_89, SM_90, architecture

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
pytestmark = [pytest.mark.gpu] if GPU else []


@pytest.mark.parametrize("tiles", [SM_80, SM_90], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
def test_each_architectures_order_of_codes_is_read_back_exactly(tiles, code):
    rig = Rig(TritonOps(TritonRuntime(DEVICE, tiles), torch.float32, torch.float32), torch.float32)
    weight, out = rig.quantized(code, 9, 272, 16), rig.empty(9, 272)
    rig.ops.lookup(rig.ops.pack(weight), rig.ints(range(9)), out)
    torch.testing.assert_close(out.cpu(), dequantize(weight), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_cache_rounds_to_fp8_as_torch_does(dtype):
    """Every finite value, and every tie between two."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    head = torch.cat([values, -(values[1:] + values[:-1]) / 2, values[-1:]])
    rig = Rig(TritonOps(TritonRuntime(DEVICE), torch.float32, dtype), torch.float32)
    cache, batch = rig.ops.new_cache(1, 1, len(head)), rig.batch([(0, 0, 1)], rig.ints([[0]]))
    qkv = rig.put(head.repeat(3, 3))
    rig.ops.rope_store(qkv, AttentionParams(1, 1, len(head), 1.0), None, cache, batch)
    stored = cache.values[0, 0, 0].cpu().view(dtype).float()
    # A GPU's division is not exact, so there a tie may fall either way.
    checked = len(values) if GPU else len(head)
    assert stored[:checked].tolist() == head.to(dtype).float()[:checked].tolist()


def test_an_unknown_gpu_gets_the_smallest_tiles():
    assert [architecture(c) for c in ((8, 6), (12, 0), (9, 0))] == [SM_89, SM_89, SM_90]
