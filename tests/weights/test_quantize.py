"""`--quantize` on dense checkpoints."""

import pytest
import torch
from safetensors.torch import load_file

from tests.weights.reading import projection, reader_of
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.kernels.reference.storage import dequantize as reference_dequantize
from tgi_py.specs.projection import Role
from tgi_py.specs.quantization import AT_LOAD
from tgi_py.weights import linear
from tgi_py.weights.quantize import quantize
from tgi_py.weights.raw_quantized import dequantize

DOWN, SHAPE = "model.layers.0.mlp.down_proj", (64, 128)
# Relative error on normally distributed weights.
ERRORS = {
    "int8": 0.006,
    "int4": 0.088,
    "eetq": 0.008,
    "bitsandbytes": 0.008,
    "bitsandbytes-nf4": 0.095,
    "bitsandbytes-fp4": 0.13,
    "fp8": 0.028,
}


def rounded(dense, name):
    raw = quantize([dense], dense.shape, AT_LOAD[name], torch.device("cpu"))
    return dequantize(raw.cut(range(dense.shape[1])), dense.shape[1])


@pytest.mark.parametrize("name", AT_LOAD)
@pytest.mark.parametrize("inputs", [256, 80, 37])
def test_the_error_is_what_the_bits_allow(name, inputs):
    dense = torch.randn(600, inputs, generator=torch.Generator().manual_seed(0))
    dense[0] = 0
    before, after = dense.clone(), rounded(dense, name)
    assert torch.equal(dense, before) and not after[0].any()
    assert ERRORS[name] / 2 < (after - dense).norm() / dense.norm() < ERRORS[name]


@pytest.mark.parametrize("name", AT_LOAD)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_cpu_kernel_gives_the_values_that_torch_does(name, dtype):
    dense = torch.randn(70, 384, generator=torch.Generator().manual_seed(0))
    dense *= torch.logspace(-6, 2, 70)[:, None]
    dense[0], dense[1, :64], dense[2, 5], dense[3, :2] = 0, 0, 1000, torch.tensor([1.0, -1.0])
    # int4's least-squares sum is exact, in any order, only for weights of 16 bits.
    dense = dense.bfloat16().to(dtype)
    chunks, ops = [dense[:33], dense[33:].T.contiguous().T], CpuOps(torch.int16, 2)
    assert ops.quantizer.takes(384, AT_LOAD[name].group or 384)
    native, plain = (
        quantize(chunks, dense.shape, AT_LOAD[name], ops.device, quantizer)
        for quantizer in (ops.quantizer, None)
    )
    assert torch.equal(native.scales, plain.scales)
    assert torch.equal(*(dequantize(raw.cut(range(384)), 384) for raw in (native, plain)))


@pytest.mark.parametrize("name", AT_LOAD)
def test_the_cpu_kernel_does_not_hide_a_nan(name):
    dense, ops = torch.ones(2, 64), CpuOps(torch.int16, 1)
    dense[1, 3] = torch.nan
    raw = quantize([dense], dense.shape, AT_LOAD[name], ops.device, ops.quantizer)
    assert raw.scales.isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("name", AT_LOAD)
def test_dequantize_agrees_with_the_reference_kernels(name):
    dense = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    weight = quantize([dense], dense.shape, AT_LOAD[name], torch.device("cpu")).cut(range(128))
    assert torch.equal(dequantize(weight, 128), reference_dequantize(weight))


@pytest.mark.parametrize("name", AT_LOAD)
def test_a_weight_is_the_same_on_any_shard_and_in_any_chunk(tiny_llama, name, monkeypatch):
    reader = reader_of(tiny_llama, quantize=name)
    whole = dequantize(reader.read(projection([DOWN], SHAPE))[0], 128)
    monkeypatch.setattr(linear, "_CHUNK_VALUES", 5 * 128)
    for columns in (range(64), range(48, 128), range(21, 85)):
        part, _ = reader.read(projection([DOWN], SHAPE, (range(9, 60),), columns))
        assert torch.equal(dequantize(part, len(columns)), whole[9:60, columns])


@pytest.mark.parametrize("name", AT_LOAD)
@pytest.mark.parametrize("role", Role)
def test_the_estimated_bits_are_those_stored(tiny_llama, name, role):
    weight, _ = reader_of(tiny_llama, quantize=name).read(projection([DOWN], SHAPE, role=role))
    bits = 8 * ReferenceOps().pack(weight).nbytes / (64 * 128)
    assert bits == pytest.approx(AT_LOAD[name].bits(role) or 32, abs=0.26)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_dense_weights_are_sliced_transposed_and_fused(tiny_llama, dtype):
    stored = load_file(tiny_llama / "model.safetensors")[f"{DOWN}.weight"]
    stored = stored.half() if dtype else stored
    reader, rows = reader_of(tiny_llama, dtype=dtype), (range(40, 50), range(2, 5))
    weight, bias = reader.read(projection([DOWN, DOWN], SHAPE, rows, range(16, 48)))
    assert bias is None
    assert torch.equal(weight, torch.cat([stored[run, 16:48] for run in rows * 2]))
    flipped = projection([DOWN], (128, 64), rows[:1], range(8, 24), transposed=True)
    assert torch.equal(reader.read(flipped)[0], stored.T[40:50, 8:24])
