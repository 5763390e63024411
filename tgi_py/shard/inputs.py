"""A step's rows, written into static device buffers with one copy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from struct import pack_into
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch, BatchShape, SamplingBatch, SamplingField
from tgi_py.kernels.ops import Ops
from tgi_py.protocol.step import NO_ADAPTER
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


def shape_of(rows: Sequence[Row]) -> BatchShape:
    short = [row.count for row in rows if row.count <= SHORT_ROW]
    return BatchShape(
        tokens=sum(row.count for row in rows),
        rows=len(rows),
        short_rows=len(short),
        short_tokens=max(short, default=0),
        long_tokens=max((row.count for row in rows[len(short) :]), default=0),
        outputs=sum(row.outputs for row in rows),
        adapters=any(row.adapter != NO_ADAPTER for row in rows),
    )


class InputBuffers:
    def __init__(self, ops: Ops, most: BatchShape, slots: int, max_length: int) -> None:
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
            "penalty_start": (most.outputs, 0),
            "sampling_params": (most.outputs * len(SamplingField), 0),
        }
        sizes = [length + -length % _ALIGNMENT for length, _ in fields.values()]
        self._host = np.repeat(np.array([pad for _, pad in fields.values()], np.int32), sizes)
        self._blank, self._bytes = self._host.tobytes(), self._host.data.cast("B")
        self._offsets = dict(
            zip(fields, accumulate((4 * n for n in sizes), initial=0), strict=False)
        )
        self._device_all = upload(ops, self._host)
        self._device = dict(zip(fields, self._device_all.split(sizes), strict=True))
        self.words = len(self._host)  # that `fill` uploads
        self._most_rows = most.rows
        self._in_place = ops.runtime.policy.host_visible
        if self._in_place:
            self._bytes = self._device_all.numpy().data.cast("B")

    def fill(
        self,
        rows: Sequence[Row],
        sampling_params: Sequence[Sequence[float]] = (),
        penalty_start: Sequence[int] = (),
    ) -> None:
        """Short rows come first. `sampling_params` and `penalty_start` are by output.

        It uses plain lists: a few rows are the common case, and there numpy takes far longer.
        """
        self._bytes[:] = self._blank
        slots: list[int] = []
        positions: list[int] = []
        adapters: list[int] = []
        picks: list[int] = []
        row_starts, output_starts = [0], [0]
        for slot, start, count, outputs, adapter, _ in rows:
            slots += [slot] * count
            positions += range(start, start + count)
            adapters += [adapter] * count
            picks += range(len(slots) - outputs, len(slots))
            row_starts.append(len(slots))
            output_starts.append(len(picks))
        padding = self._most_rows - len(rows)
        for name, values in (
            ("slots", slots),
            ("positions", positions),
            ("adapters", adapters),
            ("row_starts", row_starts + [len(slots)] * padding),
            ("row_slots", [row.slot for row in rows]),
            ("row_lengths", [row.start + row.count for row in rows]),
            ("output_starts", output_starts + [len(picks)] * padding),
            ("picks", picks),
            ("output_slots", [slots[pick] for pick in picks]),
            ("output_adapters", [adapters[pick] for pick in picks]),
            ("output_lengths", [positions[pick] + 1 for pick in picks]),
            ("penalty_start", penalty_start),
        ):
            pack_into(f"{len(values)}i", self._bytes, self._offsets[name], *values)
        floats = chain.from_iterable(sampling_params)
        pack_into(
            f"{len(sampling_params) * len(SamplingField)}f",
            self._bytes,
            self._offsets["sampling_params"],
            *floats,
        )
        if not self._in_place:
            upload(self._ops, self._host, out=self._device_all)

    def write(self, table: Tensor, cells: Sequence[tuple[int, int, int]]) -> None:
        """Sets (slot, column, value) cells of `history` or `block_table`."""
        if cells:
            slots, columns, values = upload(self._ops, cells).unbind(1)
            table[slots, columns] = values

    def batch(self, shape: BatchShape) -> Batch:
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

    def outputs(self, shape: BatchShape) -> tuple[Tensor, Batch]:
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

    def choices(self, count: int) -> SamplingBatch:
        device = self._device
        return SamplingBatch(
            sampling_params=device["sampling_params"][: count * len(SamplingField)]
            .view(torch.float32)
            .view(count, len(SamplingField)),
            slots=device["output_slots"][:count],
            lengths=device["output_lengths"][:count],
            penalty_start=device["penalty_start"][:count],
            history=self.history,
        )
