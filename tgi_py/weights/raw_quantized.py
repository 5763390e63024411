"""Quantised matrices between a checkpoint and a back end: cut for a shard, and fused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from tgi_py.kernels.operands import Code, Quantized, Weight
from tgi_py.kernels.reference.storage import dequantize as reference_dequantize

NIBBLES = (Code.INT4, Code.TABLE4)
SMALLEST_GROUP = 16  # that the kernels take


def pack_nibbles(values: Tensor) -> Tensor:
    """uint8 [rows, width] to [rows, width / 2], the low nibble first."""
    pairs = values.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def unpack_nibbles(codes: Tensor) -> Tensor:
    wide = codes.to(torch.int16, memory_format=torch.contiguous_format)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def take_rows(tensor: Tensor, rows: Sequence[range]) -> Tensor:
    """A single run of rows is a view."""
    runs = [tensor[run.start : run.stop] for run in rows]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


@dataclass(frozen=True, slots=True)
class RawQuantized:
    """As `Quantized`, but a group may have any size and its columns may lie anywhere."""

    code: Code
    codes: Tensor
    scales: Tensor  # [outputs, groups]
    group: int  # the last may be cut short
    zeros: Tensor | None = None
    table: Tensor | None = None
    index: Tensor | None = None  # each column's group, if that is not column // group

    def rows(self, rows: Sequence[range]) -> "RawQuantized":
        return replace(
            self,
            codes=take_rows(self.codes, rows),
            scales=take_rows(self.scales, rows),
            zeros=None if self.zeros is None else take_rows(self.zeros, rows),
        )

    def cut(self, columns: range, *, uniform: bool = False) -> Quantized:
        """These inputs, in the kernels' layout. No weight changes its value.

        With `uniform`, the result's shape does not depend on `index`, as a stack of experts needs.
        """
        start, stop = columns.start, columns.stop
        per_byte = 2 if self.code in NIBBLES else 1
        one_group = start // self.group == (stop - 1) // self.group
        size = len(columns) if one_group else gcd(self.group, start, stop)
        fits = gcd(start, stop) % per_byte == 0 if one_group else size % SMALLEST_GROUP == 0
        if self.index is not None or not fits:
            return self._gather(columns, uniform)
        codes = self.codes[:, start // per_byte : stop // per_byte]
        return self._with(codes, torch.arange(start, stop, size) // self.group, size)

    def _with(self, codes: Tensor, groups: Tensor, size: int) -> Quantized:
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Quantized(self.code, codes, self.scales[:, groups], size, zeros, self.table)

    def _gather(self, columns: range, uniform: bool) -> Quantized:
        """Sorts the columns by group, and pads each group to whole chunks with zero weights."""
        wanted = torch.arange(columns.start, columns.stop)
        index = wanted // self.group if self.index is None else self.index[wanted].long()
        groups, counts = index.unique(return_counts=True)
        size = SMALLEST_GROUP if uniform else self._cheapest_chunk(counts)
        chunks = -(-counts // size)
        if uniform:
            chunks[-1] += len(columns) // size + self.scales.shape[1] - chunks.sum()
        padding = chunks * size - counts
        order = index.argsort(stable=True)
        places = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
        sources = torch.zeros(int(chunks.sum()) * size, dtype=torch.long)
        sources[places] = order

        groups = groups.repeat_interleave(chunks)
        codes = unpack_nibbles(self.codes) if self.code in NIBBLES else self.codes
        codes = codes.gather(1, (sources + columns.start).expand(len(codes), -1))
        idle = torch.ones(len(sources), dtype=torch.bool).index_fill(0, places, False)
        codes[:, idle] = self._zero_codes()[:, groups.repeat_interleave(size)[idle]]
        codes = pack_nibbles(codes) if self.code in NIBBLES else codes
        return replace(self._with(codes, groups, size), columns=sources.int())

    def _cheapest_chunk(self, counts: Tensor) -> int:
        code_bits = 4 if self.code in NIBBLES else 8
        scale_bits = 8 * (self.scales.itemsize + (self.zeros is not None))

        def bits(size: int) -> int:
            return int((-(-counts // size)).sum()) * (size * code_bits + scale_bits)

        return min((SMALLEST_GROUP << shift for shift in range(4)), key=bits)

    def _zero_codes(self) -> Tensor:
        """The code that means 0, for each row and group."""
        if self.zeros is not None:
            return self.zeros
        code = 8 if self.code is Code.INT4 else 0
        if self.table is not None:
            code = int(self.table.abs().argmin())
        return torch.full(self.scales.shape, code, dtype=torch.uint8)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def stack(parts: Sequence[Quantized]) -> Quantized | None:
    """The parts' rows end to end, or None if they are not of one kind."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not all(
        (part.code, part.group) == (first.code, first.group)
        and _same(part.columns, first.columns)
        and _same(part.table, first.table)
        for part in parts
    ):
        return None
    zeros = None
    if any(part.zeros is not None for part in parts):
        implied = 8 if first.code is Code.INT4 else 0
        full = torch.full((), implied, dtype=torch.uint8)
        zeros = torch.cat([full.expand_as(p.scales) if p.zeros is None else p.zeros for p in parts])
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
    return replace(first, codes=codes, scales=scales, zeros=zeros)


def dequantize(weight: Weight, inputs: int) -> Tensor:
    """The weight as fp32 [outputs, inputs]."""
    if isinstance(weight, Tensor):
        return weight.float()
    values = reference_dequantize(weight)
    if weight.columns is None:
        return values
    return values.new_zeros(len(values), inputs).index_add_(1, weight.columns, values)
