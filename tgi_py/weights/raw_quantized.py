"""Slices, fuses and dequantises quantised matrices on their way from a checkpoint to a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from tgi_py.kernels.blocks import dequantize_blocks
from tgi_py.kernels.operands import Blocks, Code, Quantized, Weight

FOUR_BIT_CODES = (Code.INT4, Code.TABLE4)
SMALLEST_GROUP = 16  # the smallest group size that the kernels take
_INT4_ZERO_POINT = 8  # where a weight stores none


def pack_nibbles(values: Tensor) -> Tensor:
    """uint8 [rows, width] to [rows, width / 2], the low nibble first."""
    pairs = values.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def unpack_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `pack_nibbles`."""
    wide = codes.to(torch.int16, memory_format=torch.contiguous_format)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def take_rows(tensor: Tensor, rows: Sequence[range]) -> Tensor:
    """These ranges of rows, concatenated. A single range gives a view, not a copy."""
    runs = [tensor[run.start : run.stop : run.step] for run in rows]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


@dataclass(frozen=True, slots=True)
class RawQuantized:
    """A quantised matrix as it was read or rounded, before it is sliced for a shard.

    Its fields are those of `Quantized`, but a group may have any size, and its columns need not be
    adjacent.
    """

    code: Code
    codes: Tensor
    scales: Tensor  # [outputs, groups]
    group: int  # the group size; the last group may be shorter
    zeros: Tensor | None = None
    table: Tensor | None = None
    index: Tensor | None = None  # each column's group (GPTQ's g_idx), if not column // group

    def rows(self, rows: Sequence[range]) -> "RawQuantized":
        return replace(
            self,
            codes=take_rows(self.codes, rows),
            scales=take_rows(self.scales, rows),
            zeros=None if self.zeros is None else take_rows(self.zeros, rows),
        )

    def cut(self, columns: range, *, uniform: bool = False) -> Quantized:
        """The given input columns, in the kernels' layout. No weight changes its value.

        With `uniform`, the result's shape does not depend on `index`, so experts with different
        act-orders can be stacked.
        """
        start, stop = columns.start, columns.stop
        per_byte = 2 if self.code in FOUR_BIT_CODES else 1
        one_group = start // self.group == (stop - 1) // self.group
        size = len(columns) if one_group else gcd(self.group, start, stop)
        aligned = gcd(start, stop) % per_byte == 0 if one_group else size % SMALLEST_GROUP == 0
        if self.index is not None or not aligned:
            return self._regroup(columns, uniform)
        codes = self.codes[:, start // per_byte : stop // per_byte]
        return self._with_groups(codes, torch.arange(start, stop, size) // self.group, size)

    def _with_groups(self, codes: Tensor, groups: Tensor, size: int) -> Quantized:
        """`codes` in groups of `size`, whose scales are those of the original `groups`."""
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Quantized(self.code, codes, self.scales[:, groups], size, zeros, self.table)

    def _regroup(self, columns: range, uniform: bool) -> Quantized:
        """The slow path of `cut`, for act-order and for slices not aligned to groups.

        It sorts the columns by group, and pads each group with zero weights to whole chunks of one
        size. Each chunk is a group of the result.
        """
        inputs = torch.arange(columns.start, columns.stop)
        index = inputs // self.group if self.index is None else self.index[inputs].long()
        groups, counts = index.unique(return_counts=True)
        size = SMALLEST_GROUP if uniform else self._best_group_size(counts)
        chunks = -(-counts // size)
        if uniform:  # pad to a number of chunks that no `index` can exceed
            chunks[-1] += len(columns) // size + self.scales.shape[1] - chunks.sum()
        padding = chunks * size - counts
        order = index.argsort(stable=True)
        destinations = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(
            counts
        )
        sources = torch.zeros(int(chunks.sum()) * size, dtype=torch.long)
        sources[destinations] = order

        groups = groups.repeat_interleave(chunks)
        codes = unpack_nibbles(self.codes) if self.code in FOUR_BIT_CODES else self.codes
        codes = codes.gather(1, (sources + columns.start).expand(len(codes), -1))
        is_padding = torch.ones(len(sources), dtype=torch.bool).index_fill(0, destinations, False)
        codes[:, is_padding] = self._zero_codes()[:, groups.repeat_interleave(size)[is_padding]]
        codes = pack_nibbles(codes) if self.code in FOUR_BIT_CODES else codes
        return replace(self._with_groups(codes, groups, size), columns=sources.int())

    def _best_group_size(self, counts: Tensor) -> int:
        """The chunk size that takes the least memory, for groups of `counts` columns."""
        code_bits = 4 if self.code in FOUR_BIT_CODES else 8
        scale_bits = 8 * (self.scales.itemsize + (self.zeros is not None))

        def bits(size: int) -> int:
            return int((-(-counts // size)).sum()) * (size * code_bits + scale_bits)

        return min((SMALLEST_GROUP << shift for shift in range(4)), key=bits)

    def _zero_codes(self) -> Tensor:
        """The code that means 0, for each row and group."""
        if self.zeros is not None:
            return self.zeros
        code = _INT4_ZERO_POINT if self.code is Code.INT4 else 0
        if self.table is not None:
            code = int(self.table.abs().argmin())
        return torch.full(self.scales.shape, code, dtype=torch.uint8)


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _on_one_table(parts: Sequence[Quantized]) -> Sequence[Quantized]:
    """Gives the largest table to parts whose tables differ only by a factor, as NVFP4's may.

    The factor moves into a part's scales, which rounds them.
    """
    tables = [part.table for part in parts if part.table is not None]
    if len(tables) < len(parts):
        return parts
    table = max(tables, key=lambda each: float(each.max()))
    factors = [each.max() / table.max() for each in tables]
    if not all(torch.allclose(f * table, t, atol=0) for f, t in zip(factors, tables, strict=True)):
        return parts
    return [
        replace(part, table=table, scales=(part.scales.float() * factor).to(part.scales.dtype))
        for part, factor in zip(parts, factors, strict=True)
    ]


def explicit_zeros(weight: Quantized) -> Tensor:
    """The weight's zero points, also if it leaves them at their default."""
    if weight.zeros is not None:
        return weight.zeros
    default = _INT4_ZERO_POINT if weight.code is Code.INT4 else 0
    return torch.full(weight.scales.shape, default, dtype=torch.uint8)


def stack(parts: Sequence[Quantized]) -> Quantized | None:
    """Concatenates the parts' rows. None if they differ in code, group, act-order or table."""
    if len(parts) == 1:
        return parts[0]
    parts = _on_one_table(parts)
    first = parts[0]
    if not all(
        (part.code, part.group) == (first.code, first.group)
        and _equal(part.columns, first.columns)
        and _equal(part.table, first.table)
        for part in parts
    ):
        return None
    zeros = None
    if any(part.zeros is not None for part in parts):
        zeros = torch.cat([explicit_zeros(part) for part in parts])
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
    return replace(first, codes=codes, scales=scales, zeros=zeros)


def dequantize(weight: Weight, inputs: int) -> Tensor:
    """The weight as fp32 [outputs, inputs].

    The reference kernels have their own dequantisation, so that each can be tested by the other.
    """
    if isinstance(weight, Tensor):
        return weight.float()
    if isinstance(weight, Blocks):
        return dequantize_blocks(weight)
    codes = unpack_nibbles(weight.codes) if weight.code in FOUR_BIT_CODES else weight.codes
    values = _code_values(weight).to(codes.device)[codes.int()]  # [outputs, stored width]
    groups = values.view(len(values), -1, weight.group)
    if weight.zeros is not None:
        groups -= weight.zeros[:, :, None]
    elif weight.code is Code.INT4:
        groups -= _INT4_ZERO_POINT
    groups *= weight.scales.float()[:, :, None]
    if weight.columns is None:
        return values
    # Padding repeats an input with a weight of zero, so the columns are added, not assigned.
    return values.new_zeros(len(values), inputs).index_add_(1, weight.columns, values)


def _code_values(weight: Quantized) -> Tensor:
    """The fp32 value of every possible code, before the zero point and the scale."""
    if weight.code is Code.TABLE4:
        assert weight.table is not None
        return weight.table
    dtype = {Code.INT4: torch.uint8, Code.INT8: torch.int8, Code.FP8: torch.float8_e4m3fn}
    return torch.arange(256, dtype=torch.uint8).view(dtype[weight.code]).float()
