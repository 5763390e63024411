"""Readers for quantised checkpoints: GPTQ, AWQ, compressed-tensors, fp8, FP4 and bitsandbytes.

Each repacks one module as a `RawQuantized`. No weight changes its value.
"""

from dataclasses import dataclass
from math import gcd
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.operands import Code
from tgi_py.specs.projection import Part
from tgi_py.specs.quantization import QuantScheme
from tgi_py.weights.checkpoint import Checkpoint
from tgi_py.weights.raw_quantized import RawQuantized, pack_nibbles, unpack_nibbles

# The nibble that holds each of the eight outputs in a 32-bit word.
_AWQ_NIBBLE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
# The value of each FP4 (e2m1) code, whose top bit is the sign.
_FP4 = tuple(sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_MXFP4_GROUP, _NVFP4_GROUP = 32, 16


@dataclass(frozen=True, slots=True)
class StoredModule:
    """One quantised module of a checkpoint. Its tensors are indexed by suffix, as in "qweight"."""

    checkpoint: Checkpoint
    scheme: QuantScheme
    part: Part
    inputs: int
    transposed: bool = False  # it is an expert in a stack of [experts, inputs, outputs]

    @property
    def outputs(self) -> int:
        return self.part.outputs

    def __contains__(self, suffix: str) -> bool:
        return self._name(suffix) in self.checkpoint

    def __getitem__(self, suffix: str) -> Tensor:
        """The tensor. Of a stack, this expert's entry, unless all experts share one value."""
        name, shape = self._name(suffix), self.checkpoint.shape(self._name(suffix))
        if self.part.expert is None or shape in ((), (1,)):
            return self.checkpoint.read(name)
        index, count = self.part.expert
        self.expect(shape[0] == count, suffix)
        return self.checkpoint.read(name, expert=index)

    def _name(self, suffix: str) -> str:
        return self.part.tensor(suffix, self.checkpoint)

    def dtype(self, suffix: str) -> torch.dtype:
        return self.checkpoint.dtype(self._name(suffix))

    def optional(self, suffix: str) -> Tensor | None:
        return self[suffix] if suffix in self else None  # noqa: SIM401

    def outputs_first(self, suffix: str) -> Tensor:
        """A tensor that is stored in the weight's orientation, with a row for each output."""
        values = self[suffix]
        return values.T.contiguous() if self.transposed and values.ndim == 2 else values

    def expect(self, is_valid: bool, suffix: str) -> None:
        """Raises `Fault`, naming the tensor with this suffix, unless `is_valid`."""
        if not is_valid:
            raise self.misfit(suffix)

    def misfit(self, suffix: str) -> Fault:
        name = self._name(suffix)
        return Fault(
            "quantization-layout",
            f"{name} ({self.checkpoint.dtype(name)}, {list(self.checkpoint.shape(name))}) "
            f"does not fit a {self.scheme.name} matrix of {self.outputs} x {self.inputs}",
            "check that config.json belongs to these weights, or quantise the model again",
        )

    def group_size(self, scales: Tensor, suffix: str) -> int:
        """The group size that scales [outputs, groups] imply."""
        self.expect(scales.ndim == 2 and len(scales) == self.outputs, suffix)
        count, configured = scales.shape[1], self.scheme.group
        if configured and -(-self.inputs // configured) == count:
            return min(configured, self.inputs)
        self.expect(count > 0 and self.inputs % count == 0, suffix)
        return self.inputs // count

    def group_index(self, suffix: str, group: int) -> Tensor | None:
        """Each input's group under act-order. None if the groups are in order."""
        if (index := self.optional(suffix)) is None:
            return None
        in_order = torch.arange(self.inputs) // group
        self.expect(index.shape == in_order.shape, suffix)
        self.expect(bool(index.min() >= 0 and index.max() <= in_order[-1]), suffix)
        return None if torch.equal(index.long(), in_order) else index


def _as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _unpack_fields(words: Tensor, bits: int) -> Tensor:
    """Splits each row of packed words into uint8 values of `bits` bits, from the low bits up."""
    data = _as_bytes(words)
    if bits == 8:
        return data
    if bits == 4:
        return unpack_nibbles(data)
    # Eight fields fill `bits` bytes, even where they cross words.
    runs = (data.unflatten(1, (-1, bits)).int() << torch.arange(bits).int() * 8).sum(-1).int()
    fields = [(runs >> bits * i & (1 << bits) - 1).to(torch.uint8) for i in range(8)]
    return torch.stack(fields, dim=-1).flatten(1)


def _from_unsigned(
    words: Tensor, bits: int, zeros: Tensor, scales: Tensor, group: int, index: Tensor | None
) -> RawQuantized:
    """The matrix (field - zero) * scale, from rows of words that pack unsigned fields."""
    if bits <= 4:
        codes = _as_bytes(words) if bits == 4 else pack_nibbles(_unpack_fields(words, bits))
        explicit_zeros = None if bool((zeros == 8).all()) else zeros
        return RawQuantized(Code.INT4, codes, scales, group, explicit_zeros, index=index)
    codes = _as_bytes(words) ^ 128
    if bool((zeros == 128).all()):
        return RawQuantized(Code.INT8, codes, scales, group, index=index)
    # Signed codes need the zero point minus 128, but zero points are stored unsigned. Where
    # that would be negative, the group's codes, zero point and scale are all mirrored.
    flip = (zeros < 128).to(torch.uint8) * 255
    codes ^= flip[:, torch.arange(codes.shape[1]) // group if index is None else index.long()]
    scales = torch.where(flip.bool(), -scales, scales)
    return RawQuantized(Code.INT8, codes, scales, group, zeros ^ 128 ^ flip, index=index)


def _gptq(module: StoredModule) -> RawQuantized:
    words, scales = module["qweight"].t(), module["scales"].t()
    bits = words.shape[-1] * 32 // module.inputs
    is_valid = bits in (2, 3, 4, 8) and words.shape == (module.outputs, module.inputs * bits / 32)
    module.expect(is_valid and words.dtype == torch.int32, "qweight")
    group = module.group_size(scales, "scales")
    packed_zeros = module["qzeros"]
    module.expect(packed_zeros.shape == (scales.shape[1], module.outputs * bits / 32), "qzeros")
    zeros = (_unpack_fields(packed_zeros, bits).t() + module.scheme.zero_offset) & (1 << bits) - 1
    return _from_unsigned(words, bits, zeros, scales, group, module.group_index("g_idx", group))


def _awq_fields(words: Tensor) -> Tensor:
    """Unpacks AWQ's words [rows, outputs / 8] to uint8 [outputs, rows]."""
    by_word = words.t().contiguous()
    fields = [(by_word >> 4 * nibble).to(torch.uint8) & 15 for nibble in _AWQ_NIBBLE_ORDER]
    return torch.stack(fields, dim=1).flatten(0, 1)


def _awq(module: StoredModule) -> RawQuantized:
    words, zeros, scales = module["qweight"], module["qzeros"], module["scales"].t()
    module.expect(words.shape == (module.inputs, module.outputs / 8), "qweight")
    group = module.group_size(scales, "scales")
    module.expect(zeros.shape == (scales.shape[1], module.outputs / 8), "qzeros")
    return RawQuantized(
        Code.INT4, pack_nibbles(_awq_fields(words)), scales, group, _awq_fields(zeros)
    )


def _compressed_tensors(module: StoredModule) -> RawQuantized:
    """compressed-tensors' packed words. Fields and zero points are offset by half their range."""
    words = module["weight_packed"]
    bits = 4 if words.shape[-1] == -(-module.inputs // 8) else 8
    is_valid = words.shape == (module.outputs, -(-module.inputs * bits // 32))
    module.expect(is_valid and words.dtype == torch.int32, "weight_packed")
    scales = _broadcast_to_rows(module, module["weight_scale"])
    group = module.group_size(scales, "weight_scale")
    zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.uint8)
    if (zero_points := module.optional("weight_zero_point")) is not None:
        if zero_points.dtype == torch.int32:
            zeros = _unpack_fields(zero_points.t(), bits).t()[: module.outputs]
        else:
            zeros = (_broadcast_to_rows(module, zero_points).int() + (1 << bits - 1)).to(
                torch.uint8
            )
        module.expect(zeros.shape == scales.shape, "weight_zero_point")
    return _from_unsigned(
        words, bits, zeros, scales, group, module.group_index("weight_g_idx", group)
    )


def _broadcast_to_rows(module: StoredModule, values: Tensor) -> Tensor:
    """Expands per-tensor, per-row or per-block values to [outputs, groups]."""
    values = values.reshape(-1, values.shape[1] if values.ndim == 2 else 1)
    if len(values) == 1:
        return values.expand(module.outputs, -1)
    if len(values) == -(-module.outputs // module.scheme.row_group):
        return values.repeat_interleave(module.scheme.row_group, dim=0)[: module.outputs]
    return values


def _scaled_bytes(module: StoredModule) -> RawQuantized:
    """fp8 or int8 values with their scales. Despite its name, `weight_scale_inv` multiplies."""
    weight = module.outputs_first("weight")
    module.expect(weight.dtype in (torch.int8, torch.float8_e4m3fn), "weight")
    module.expect(weight.shape == (module.outputs, module.inputs), "weight")
    suffix = "weight_scale" if "weight_scale" in module else "weight_scale_inv"
    scales = module.outputs_first(suffix)
    if module.transposed and module.scheme.row_group == 1 and scales.shape == (1, module.outputs):
        scales = scales.T  # FBGEMM leaves the scales of `down_proj` untransposed
    if scales.dtype == torch.uint8:
        scales = _powers_of_two(scales)
    module.expect(scales.is_floating_point(), suffix)
    scales = _broadcast_to_rows(module, scales.float() if scales.itemsize == 1 else scales)
    group = module.group_size(scales, suffix)
    index = module.group_index("weight_g_idx", group)
    codes = weight.view(torch.uint8)
    if weight.dtype != torch.int8:
        return RawQuantized(Code.FP8, codes, scales, group, index=index)
    if (zero_points := module.optional("weight_zero_point")) is None:
        return RawQuantized(Code.INT8, codes, scales, group, index=index)
    zeros = (_broadcast_to_rows(module, zero_points).int() + 128).to(torch.uint8)
    module.expect(zeros.shape == scales.shape, "weight_zero_point")
    return _from_unsigned(codes ^ 128, 8, zeros, scales, group, index)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """2 ** (byte - 127), the format E8M0, in bf16: it has the same exponent field."""
    return (exponents.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)


def _check_fp4(
    module: StoredModule, codes: Tensor, scales: Tensor, names: tuple[str, str], group: int
) -> None:
    """Checks FP4 codes, two to a byte, and their one-byte scales."""
    is_valid = codes.shape == (module.outputs, module.inputs / 2)
    module.expect(is_valid and codes.dtype == torch.uint8, names[0])
    is_valid = scales.shape == (module.outputs, module.inputs / group)
    module.expect(is_valid and scales.itemsize == 1, names[1])


def _mxfp4(module: StoredModule, names: tuple[str, str]) -> RawQuantized:
    """FP4 codes, with a power of two for each 32. They are never stored transposed."""
    codes, scales = module[names[0]], module[names[1]]
    codes = codes.flatten(1) if codes.ndim == 3 else codes
    _check_fp4(module, codes, scales, names, _MXFP4_GROUP)
    table = torch.tensor(_FP4)
    return RawQuantized(Code.TABLE4, codes, _powers_of_two(scales), _MXFP4_GROUP, table=table)


def _nvfp4(module: StoredModule) -> RawQuantized:
    """FP4 codes, an fp8 scale for each 16, and a global scale, which goes into the table.

    ModelOpt's global scale multiplies, and compressed-tensors' divides.
    """
    is_modelopt = "weight_scale_2" in module
    names = "weight" if is_modelopt else "weight_packed", "weight_scale"
    codes, scales = map(module.outputs_first, names)
    _check_fp4(module, codes, scales, names, _NVFP4_GROUP)
    suffix = "weight_scale_2" if is_modelopt else "weight_global_scale"
    factors = module[suffix].float().flatten() ** (1 if is_modelopt else -1)
    module.expect(len(factors) in (1, 2) and bool(factors.isfinite().all()), suffix)
    # A stack's gate and up may each have a factor. The smaller moves into its rows' scales.
    largest = factors.max().clamp(min=torch.finfo().tiny)
    by_row = (factors / largest).repeat_interleave(module.outputs // len(factors))[:, None]
    scales = (scales.view(torch.float8_e4m3fn).float() * by_row).half()
    table = torch.tensor(_FP4) * largest
    return RawQuantized(Code.TABLE4, codes, scales, _NVFP4_GROUP, table=table)


def _bitsandbytes8(module: StoredModule) -> RawQuantized:
    weight, layout = module["weight"], module.optional("weight_format")
    module.expect(weight.dtype == torch.int8, "weight")
    module.expect(layout is None or not layout.any(), "weight_format")
    scales = module["SCB"].float()[:, None] / 127
    return RawQuantized(Code.INT8, weight.view(torch.uint8), scales, module.inputs)


class _QuantState(msgspec.Struct):
    """bitsandbytes' description of a 4-bit weight, which it stores as a tensor of JSON."""

    shape: tuple[int, int]
    blocksize: Annotated[int, msgspec.Meta(gt=0)]
    nested_blocksize: int = 0
    nested_offset: float = 0.0


def _bitsandbytes4(module: StoredModule) -> RawQuantized:
    suffix = "weight.quant_state.bitsandbytes__nf4"
    suffix = suffix if suffix in module else "weight.quant_state.bitsandbytes__fp4"
    try:
        state = msgspec.json.decode(module[suffix].numpy().tobytes(), type=_QuantState)
    except ValueError:
        raise module.misfit(suffix) from None
    module.expect(state.shape == (module.outputs, module.inputs), suffix)
    count, block = module.outputs * module.inputs, state.blocksize
    data, scales = module["weight"].flatten().view(torch.uint8), module["weight.absmax"]
    module.expect(len(data) * 2 == count and module.inputs % 2 == 0, "weight")
    module.expect(scales.shape == (-(-count // block),), "weight.absmax")
    if "weight.nested_absmax" in module:  # double quantisation: the scales are quantised too
        nested, size = module["weight.nested_absmax"], state.nested_blocksize
        module.expect(size > 0, suffix)
        module.expect(nested.shape == (-(-len(scales) // size),), "weight.nested_absmax")
        nested_scales = nested.repeat_interleave(size)
        scales = module["weight.nested_quant_map"][scales.long()] * nested_scales[: len(scales)]
        scales += state.nested_offset
    # Blocks run on from one row into the next, and the high nibble comes first.
    group = gcd(block, module.inputs)
    scales = scales.repeat_interleave(block // group)[: count // group].view(module.outputs, -1)
    codes = (data << 4 | data >> 4).view(module.outputs, -1)
    return RawQuantized(Code.TABLE4, codes, scales, group, table=module["weight.quant_map"].float())


def read_stored(module: StoredModule) -> RawQuantized:
    """Reads a module in the format that its tensors show, as a checkpoint may mix several."""
    if "qweight" in module:
        return _awq(module) if module.scheme.name == "awq" else _gptq(module)
    if "blocks" in module:
        return _mxfp4(module, ("blocks", "scales"))
    if "weight_scale_2" in module or "weight_global_scale" in module:
        return _nvfp4(module)
    if "weight_packed" in module and module.dtype("weight_packed") == torch.uint8:
        return _mxfp4(module, ("weight_packed", "weight_scale"))
    if "weight_packed" in module:
        return _compressed_tensors(module)
    if "SCB" in module:
        return _bitsandbytes8(module)
    if "weight.absmax" in module:
        return _bitsandbytes4(module)
    return _scaled_bytes(module)
