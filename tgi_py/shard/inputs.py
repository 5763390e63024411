"""A step's rows, written into static device buffers with one copy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_py.core.step import NO_ADAPTER
from tgi_py.kernels.batch import SHORT_ROW, Batch, Choices, Knob, Shape
from tgi_py.kernels.ops import Ops
from tgi_py.shard.transfer import upload

_ALIGNMENT = 16  # in words; Triton compiles anew for a pointer that is not aligned


class Row(NamedTuple):
    """The positions [start, start + count) of one slot."""

    slot: int
    start: int
    count: int  # type: ignore[assignment]
    outputs: int  # how many of its last tokens are sampled from
    adapter: int = NO_ADAPTER
    drafts: tuple[int, ...] = ()  # its last tokens, where they are guesses


def shape_of(rows: Sequence[Row]) -> Shape:
    short = [row.count for row in rows if row.count <= SHORT_ROW]
    return Shape(
        tokens=sum(row.count for row in rows),
        rows=len(rows),
        short_rows=len(short),
        short_tokens=max(short, default=0),
        long_tokens=max((row.count for row in rows[len(short) :]), default=0),
        outputs=sum(row.outputs for row in rows),
        adapters=any(row.adapter != NO_ADAPTER for row in rows),
    )


class Inputs:
    def __init__(self, ops: Ops, most: Shape, slots: int, max_length: int) -> None:
        self._ops = ops
        self.history = torch.empty(slots, max_length + 1, dtype=torch.int32, device=ops.device)
        blocks = -(-max_length // ops.block_size)
        blocks += -blocks % _ALIGNMENT
        self.block_table = torch.zeros(slots, blocks, dtype=torch.int32, device=ops.device)

        # name: (length, what padding holds)
        fields = {
            "slots": (most.tokens, -1),
            "positions": (most.tokens, 0),
            "adapters": (most.tokens, NO_ADAPTER),
            "row_starts": (most.rows + 1, 0),
            "row_slots": (most.rows, 0),
            "row_lengths": (most.rows, 0),
            "output_starts": (most.rows + 1, 0),
            "picks": (most.outputs, 0),
            "output_slots": (most.outputs, -1),
            "output_adapters": (most.outputs, NO_ADAPTER),
            "output_lengths": (most.outputs, 0),
            "counted_from": (most.outputs, 0),
            "knobs": (most.outputs * len(Knob), 0),
        }
        sizes = [length + -length % _ALIGNMENT for length, _ in fields.values()]
        self._blank = np.repeat(np.array([pad for _, pad in fields.values()], np.int32), sizes)
        self._host_all = self._blank.copy()
        self._device_all = upload(ops, self._blank)
        self._host = dict(zip(fields, np.split(self._host_all, np.cumsum(sizes[:-1])), strict=True))
        self._device = dict(zip(fields, self._device_all.split(sizes), strict=True))

    def fill(
        self,
        rows: Sequence[Row],
        knobs: Sequence[Sequence[float]] = (),
        counted_from: Sequence[int] = (),
    ) -> None:
        """Short rows come first. `knobs` and `counted_from` have an entry for each output."""
        self._host_all[:] = self._blank
        host = self._host
        if rows:
            slots, starts, counts, outputs, adapters = np.array([row[:5] for row in rows]).T
            ends, output_ends = counts.cumsum(), outputs.cumsum()
            positions = np.arange(ends[-1]) + (starts + counts - ends).repeat(counts)
            picks = np.arange(output_ends[-1]) + (ends - output_ends).repeat(outputs)
            host["row_starts"][1:] = ends[-1]
            host["output_starts"][1:] = output_ends[-1]
            host["row_starts"][1 : len(rows) + 1] = ends
            host["output_starts"][1 : len(rows) + 1] = output_ends
            for name, values in (
                ("slots", slots.repeat(counts)),
                ("positions", positions),
                ("adapters", adapters.repeat(counts)),
                ("row_slots", slots),
                ("row_lengths", starts + counts),
                ("picks", picks),
                ("output_slots", slots.repeat(outputs)),
                ("output_adapters", adapters.repeat(outputs)),
                ("output_lengths", positions[picks] + 1),
                ("counted_from", counted_from),
                ("knobs", np.array(knobs, np.float32).ravel().view(np.int32)),
            ):
                host[name][: len(values)] = values
        upload(self._ops, self._host_all, out=self._device_all)

    def write(self, table: Tensor, cells: Sequence[tuple[int, int, int]]) -> None:
        """Sets (slot, column, value) cells of `history` or `block_table`."""
        if cells:
            slots, columns, values = upload(self._ops, cells).unbind(1)
            table[slots, columns] = values

    def batch(self, shape: Shape) -> Batch:
        device = self._device
        return Batch(
            shape,
            slots=device["slots"][: shape.tokens],
            positions=device["positions"][: shape.tokens],
            adapters=device["adapters"][: shape.tokens],
            row_starts=device["row_starts"][: shape.rows + 1],
            row_slots=device["row_slots"][: shape.rows],
            row_lengths=device["row_lengths"][: shape.rows],
            block_table=self.block_table,
            history=self.history,
        )

    def outputs(self, shape: Shape) -> tuple[Tensor, Batch]:
        """The tokens that are sampled from, and the batch of those alone."""
        count = shape.outputs
        most = max(shape.short_tokens, 1)
        only = shape._replace(tokens=count, short_rows=shape.rows, short_tokens=most, long_tokens=0)
        return self._device["picks"][:count], replace(
            self.batch(only),
            adapters=self._device["output_adapters"][:count],
            row_starts=self._device["output_starts"][: shape.rows + 1],
        )

    def span(self, first: int, count: int, adapter: int) -> tuple[Tensor, Batch]:
        """As `outputs`, for a run of one row's tokens."""
        shape = shape_of([Row(0, 0, count, count, adapter)])
        return upload(self._ops, np.arange(first, first + count)), replace(
            self.batch(shape),
            adapters=upload(self._ops, [adapter] * count),
            row_starts=upload(self._ops, [0, count]),
        )

    def choices(self, count: int) -> Choices:
        device = self._device
        return Choices(
            knobs=device["knobs"][: count * len(Knob)].view(torch.float32).view(count, len(Knob)),
            slots=device["output_slots"][:count],
            lengths=device["output_lengths"][:count],
            counted_from=device["counted_from"][:count],
            history=self.history,
        )
