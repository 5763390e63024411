"""Matrices, caches and adapters, in the layouts that the kernels read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.cpu.library import CompilationUnit, Library, load
from tgi_py.kernels.cpu.memory import Arena, lazy_zeros
from tgi_py.kernels.cpu.native import attention, latent, linear, lora, partials, rope, tiles
from tgi_py.kernels.cpu.native.cache import MAX_NORM
from tgi_py.kernels.cpu.native.constants import (
    BLOCK,
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    LINE_WORDS,
    RANK_TILE,
    STRIP,
)
from tgi_py.kernels.cpu.native.words import PADDED_TO
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.operands import Code, LoraPart, Quantized

_KINDS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}
CODE_KINDS = {Code.INT8: "i8", Code.FP8: "e4m3", Code.INT4: "nibble", Code.TABLE4: "table"}
_SCALE_KINDS = {
    torch.float16: tiles.FP16_SCALES,
    torch.bfloat16: tiles.BF16_SCALES,
    torch.float32: tiles.FP32_SCALES,
}
# A table's largest entry, as a 16-bit integer. A multiple of 192 keeps the entries of every FP4
# format exact; NF4's move by up to 1e-4 of the largest.
_TABLE_STEPS = 5568


def dense_unit(dtype: torch.dtype) -> CompilationUnit:
    return CompilationUnit("linear", (linear,), _KINDS[dtype], "dense")


def attention_unit(dtype: torch.dtype) -> CompilationUnit:
    return CompilationUnit("attention", (attention, partials, rope), _KINDS[dtype])


def latent_unit(dtype: torch.dtype) -> CompilationUnit:
    return CompilationUnit("latent", (latent, partials), _KINDS[dtype])


def lora_unit(dtype: torch.dtype) -> CompilationUnit:
    return CompilationUnit("lora", (lora,), _KINDS[dtype])


def _fits_words(weight: Quantized) -> bool:
    """Whether `words.widening_tile` can multiply it, with no sum overflowing."""
    if weight.code is Code.FP8 or weight.group % 16:
        return False
    largest: float = _TABLE_STEPS if weight.code is Code.TABLE4 else 128
    if weight.zeros is not None:
        largest = math.inf if weight.code is Code.TABLE4 else largest + 255
    return largest * math.sqrt(weight.group) <= MAX_NORM


def _matrix_unit(weight: Tensor | Quantized, target: CpuTarget, words: bool) -> CompilationUnit:
    if isinstance(weight, Tensor):
        return dense_unit(weight.dtype)
    integer = (
        weight.integer_math
        and target.dot is not None
        and not (weight.is_sensitive and target.dot == "pairs")  # see `integer.quantize_group`
        and weight.code in (Code.INT8, Code.INT4)
        and (weight.group, weight.scales.dtype, weight.zeros) == (INPUT_GROUP, torch.float16, None)
    )
    method = "integer" if integer else "words" if words and _fits_words(weight) else "dequantizing"
    return CompilationUnit("linear", (linear,), CODE_KINDS[weight.code], method)


def _table_row(table: Tensor) -> Tensor:
    """The table in fp32, and then as `native.words` reads it."""
    step = table.float().abs().amax(0, keepdim=True).clamp(min=1e-30) / _TABLE_STEPS
    planes = (table / step).round().to(torch.int16).view(torch.uint8).view(16, 2).T.flatten()
    return torch.cat([table.float(), planes.view(torch.float32), step])


def _padded(x: Tensor, *multiples: int) -> Tensor:
    """`x` with zeros appended along each dimension, up to a multiple of that dimension's."""
    extra = [-size % multiple for size, multiple in zip(x.shape, multiples, strict=True)]
    return F.pad(x, [n for after in reversed(extra) for n in (0, after)]) if any(extra) else x


def _planes(weight: Tensor | Quantized, target: CpuTarget) -> list[Tensor | None]:
    """The weights, scales and zeros, each with a row for each output."""
    if isinstance(weight, Tensor):
        return [weight, None, None]
    if weight.code is Code.FP8 and not target.tiling.fast_subnormals:
        return [weight.codes, weight.scales, weight.zeros]
    words = _padded(weight.codes, 1, 4).flatten()
    words = words.clone() if words.storage_offset() % 4 else words
    return [words.view(torch.int32).view(len(weight.codes), -1), weight.scales, weight.zeros]


def _transpose(rows: Tensor, panels: Tensor) -> None:
    """Copies a row for each output into panels: [panels, columns, outputs in a panel]."""
    whole, rest = divmod(len(rows), width := panels.shape[2])
    panels[:whole] = rows[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = rows[-rest:].T


def _copy(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else x.to(dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class CpuMatrix:
    """One matrix, or a stack of experts laid end to end, with the kernels that read it."""

    unit: CompilationUnit
    library: Library
    panels: tiles.MatrixArgs
    columns: Tensor | None  # [experts, depth]
    experts: int

    @property
    def outputs(self) -> int:
        return self.panels.outputs

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.panels, self.columns) if isinstance(x, Tensor))

    @property
    def rounded_input_words(self) -> int:
        """The length of a row that `linear.quantize_inputs` writes."""
        if self.unit.method == "words":
            return LINE_WORDS + (self.panels.depth + -self.panels.depth % PADDED_TO) // 2
        return self.panels.depth // INPUT_GROUP * INPUT_GROUP_WORDS


def count_panels(outputs: int, target: CpuTarget) -> int:
    """The panels of one matrix, which is padded to whole strips."""
    return -(-outputs // STRIP) * STRIP // target.tiling.panel


def pack_bias(bias: Tensor | None, count: int) -> Tensor | None:
    """The biases of `count` matrices, each padded to whole strips."""
    return None if bias is None else _copy(_padded(bias.view(count, -1), 1, STRIP), torch.float32)


def pack(
    weights: Iterable[Tensor | Quantized],
    count: int,
    bias: Tensor | None,
    target: CpuTarget,
    arena: Arena,
    unit: CompilationUnit | None = None,
    words: bool = False,
) -> CpuMatrix:
    """Copies `count` weights of one shape and format into panels, one weight at a time.

    With `words`, the inputs of quantised weights may be rounded to 16-bit integers.
    """
    width = target.tiling.panel
    stacks: list[Tensor | None] = []
    orders: list[Tensor | None] = []
    tables: list[Tensor] = []
    for index, weight in enumerate(weights):
        planes = _planes(weight, target)
        outputs = len(weight if isinstance(weight, Tensor) else weight.codes)
        num_panels = count_panels(outputs, target)
        stacks = stacks or [
            None if x is None else arena.zeros((count * num_panels, x.shape[1], width), x.dtype)
            for x in planes
        ]
        for plane, stack in zip(planes, stacks, strict=True):
            if plane is not None and stack is not None:
                _transpose(plane, stack[index * num_panels :])
        if isinstance(weight, Quantized) and weight.table is not None:
            tables.append(_table_row(weight.table).expand(num_panels, -1))
        orders.append(weight.columns if isinstance(weight, Quantized) else None)

    if isinstance(weight, Tensor):
        depth, group, scale_kind = weight.shape[1], 0, 0
    else:
        depth, group = weight.scales.shape[1] * weight.group, weight.group
        scale_kind = _SCALE_KINDS[weight.scales.dtype]
    columns = None
    if any(order is not None for order in orders):
        columns = torch.stack([torch.arange(depth) if o is None else o for o in orders]).int()
    codes, scales, zeros = stacks
    assert codes is not None
    tensors = codes, scales, zeros, torch.cat(tables) if tables else None, pack_bias(bias, count)
    sizes = outputs, depth, group, scale_kind, width * codes.itemsize, codes[0].nbytes
    panels = tiles.MatrixArgs(*tensors, *sizes)
    unit = unit or _matrix_unit(weight, target, words)
    if (unit.method, unit.kind) == ("integer", "i8") and target.dot != "sdot":
        codes.view(torch.uint8).bitwise_xor_(128)  # x86 multiplies unsigned codes
    return CpuMatrix(unit, load(unit, target), panels, columns, count)


def is_scaled(dtype: torch.dtype) -> bool:
    """Whether a cache of this type keeps scales beside its values."""
    return dtype.itemsize == 1 or not dtype.is_floating_point


def max_value(dtype: torch.dtype) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


class CpuKvCache:
    """One layer's KV cache, in the layout that `native.cache` describes."""

    def __init__(
        self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype, target: CpuTarget
    ) -> None:
        if dtype == torch.int16 and head_size % 2:  # its keys are stored in pairs
            dtype = torch.float16
        self.library = load(attention_unit(dtype), target)
        self.blocks = lazy_zeros((blocks, kv_heads, 2, BLOCK * head_size), dtype)
        self.scales = torch.empty(blocks, kv_heads, 2, BLOCK) if is_scaled(dtype) else None
        self.max_value = max_value(dtype)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.blocks] if self.scales is None else [self.blocks, self.scales]


def _row_scales(x: Tensor) -> Tensor:
    """For each row, the power of two that divides it to just under 1, so that fp16 holds it."""
    return torch.exp2(torch.frexp(x.abs().amax(1, keepdim=True)).exponent.float())


class CpuLoraBank:
    """One linear layer's resident adapters, and a table of their addresses.

    Captured steps point only at the table, so adapters can come and go. See `native.lora`.
    """

    def __init__(
        self, adapter_slots: int, outputs: int, max_rank: int, dtype: torch.dtype, target: CpuTarget
    ) -> None:
        self.library = load(lora_unit(dtype), target)
        self.table = torch.zeros(adapter_slots, lora.PARTS, lora.FIELDS, dtype=torch.int64)
        self.scratch = max_rank + RANK_TILE + outputs + STRIP
        self._dtype, self._lanes = dtype, target.tiling.lanes
        self._tensors: dict[int, list[Tensor]] = {}

    def put(self, adapter_slot: int, parts: Sequence[LoraPart]) -> int:
        self.clear(adapter_slot)
        stored = self._tensors[adapter_slot] = []
        for index, part in enumerate(parts):
            a = _padded(part.a.float(), RANK_TILE, self._lanes)
            # Contiguous, because the passes below run along its rows.
            b = _padded(part.b.float().T, RANK_TILE, STRIP).contiguous()
            a_scales, b_scales = _row_scales(a), _row_scales(b)
            a_tiles = (
                (a / a_scales).view(len(a) // RANK_TILE, RANK_TILE, -1, self._lanes).transpose(1, 2)
            )
            b_tiles = (b / b_scales).unflatten(1, (-1, STRIP)).transpose(0, 1)
            weights = torch.cat([a_tiles.flatten(), b_tiles.flatten()]).to(self._dtype)
            extras = (_copy(x, torch.float32) for x in (part.gain, part.shift))
            tensors = [weights, a_scales * b_scales, *extras]
            addresses = [0 if x is None else x.data_ptr() for x in tensors]
            self.table[adapter_slot, index] = torch.tensor(
                [len(a), part.start, len(part.b), *addresses]
            )
            stored += [x for x in tensors if x is not None]
        return sum(x.nbytes for x in stored)

    def clear(self, adapter_slot: int) -> None:
        self.table[adapter_slot] = 0
        self._tensors.pop(adapter_slot, None)
