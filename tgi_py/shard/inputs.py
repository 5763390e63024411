"""The model's static input buffers, which one host-to-device copy fills for each step."""

from collections.abc import Iterable, Sequence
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

_ALIGNMENT = 16  # in int32 words; Triton compiles anew for a pointer that is not aligned


class BatchRow(NamedTuple):
    """One request's share of a step: the positions [start, start + num_tokens) of its slot."""

    slot: int
    start: int
    num_tokens: int
    num_outputs: int  # how many of its last tokens get logits and are sampled from
    adapter_slot: int = NO_ADAPTER
    drafts: tuple[int, ...] = ()  # its last tokens, when speculating


def shape_of(rows: Sequence[BatchRow]) -> BatchShape:
    """The shape of a batch whose short (decode) rows come first."""
    short = [row.num_tokens for row in rows if row.num_tokens <= SHORT_ROW]
    return BatchShape(
        tokens=sum(row.num_tokens for row in rows),
        rows=len(rows),
        short_rows=len(short),
        short_tokens=max(short, default=0),
        long_tokens=max((row.num_tokens for row in rows[len(short) :]), default=0),
        outputs=sum(row.num_outputs for row in rows),
        adapters=any(row.adapter_slot != NO_ADAPTER for row in rows),
    )


class InputBuffers:
    """The device tensors that a step reads, at fixed addresses so that CUDA graphs can use them.

    `history` (each slot's token ids) and the block and state tables last from step to step. The
    rest are slices of one int32 buffer, which `fill` writes whole.
    """

    def __init__(
        self,
        ops: Ops,
        max_shape: BatchShape,
        num_slots: int,
        max_length: int,
        windows: Iterable[int] = (),
    ) -> None:
        self._runtime = ops.runtime
        # The last row is no slot's: `ImageInputs` has image tokens read their id from it.
        self.history = torch.empty(
            num_slots + 1, max_length + 1, dtype=torch.int32, device=ops.device
        )
        max_blocks = -(-max_length // ops.block_size)
        max_blocks += -max_blocks % _ALIGNMENT
        self.block_table = torch.zeros(num_slots, max_blocks, dtype=torch.int32, device=ops.device)
        self.window_tables: dict[int | None, Tensor] = {
            window: torch.zeros_like(self.block_table) for window in windows
        }
        self.state_table = torch.zeros(num_slots, dtype=torch.int32, device=ops.device)

        # name: (length, the value of its padding)
        fields = {
            "slots": (max_shape.tokens, -1),
            "positions": (max_shape.tokens, 0),
            "adapters": (max_shape.tokens, NO_ADAPTER),
            "row_starts": (max_shape.rows + 1, 0),
            "row_slots": (max_shape.rows, 0),
            "row_lengths": (max_shape.rows, 0),
            "output_starts": (max_shape.rows + 1, 0),
            "output_indices": (max_shape.outputs, 0),
            "output_slots": (max_shape.outputs, -1),
            "output_adapters": (max_shape.outputs, NO_ADAPTER),
            "output_lengths": (max_shape.outputs, 0),
            "penalty_start": (max_shape.outputs, 0),
            "sampling_params": (max_shape.outputs * len(SamplingField), 0),
        }
        sizes = [length + -length % _ALIGNMENT for length, _ in fields.values()]
        self._host = np.repeat(np.array([pad for _, pad in fields.values()], np.int32), sizes)
        self._all_padding, self._bytes = self._host.tobytes(), self._host.data.cast("B")
        self._offsets = dict(
            zip(fields, accumulate((4 * n for n in sizes), initial=0), strict=False)
        )
        self._device_buffer = upload(self._runtime, self._host)
        self._device = dict(zip(fields, self._device_buffer.split(sizes), strict=True))
        self.num_words = len(self._host)  # that `fill` uploads
        self._max_rows = max_shape.rows
        self._in_place = self._runtime.policy.host_visible
        if self._in_place:
            self._bytes = self._device_buffer.numpy().data.cast("B")

    def fill(
        self,
        rows: Sequence[BatchRow],
        sampling_params: Sequence[Sequence[float]] = (),
        penalty_start: Sequence[int] = (),
    ) -> None:
        """Writes a step's rows, short ones first, and each output's sampling inputs.

        It uses plain lists: a few rows are the common case, and there numpy takes far longer.
        """
        self._bytes[:] = self._all_padding
        slots: list[int] = []
        positions: list[int] = []
        adapters: list[int] = []
        output_indices: list[int] = []
        row_starts, output_starts = [0], [0]
        for slot, start, num_tokens, num_outputs, adapter_slot, _ in rows:
            slots += [slot] * num_tokens
            positions += range(start, start + num_tokens)
            adapters += [adapter_slot] * num_tokens
            output_indices += range(len(slots) - num_outputs, len(slots))
            row_starts.append(len(slots))
            output_starts.append(len(output_indices))
        num_padding_rows = self._max_rows - len(rows)
        for name, values in (
            ("slots", slots),
            ("positions", positions),
            ("adapters", adapters),
            ("row_starts", row_starts + [len(slots)] * num_padding_rows),
            ("row_slots", [row.slot for row in rows]),
            ("row_lengths", [row.start + row.num_tokens for row in rows]),
            ("output_starts", output_starts + [len(output_indices)] * num_padding_rows),
            ("output_indices", output_indices),
            ("output_slots", [slots[index] for index in output_indices]),
            ("output_adapters", [adapters[index] for index in output_indices]),
            ("output_lengths", [positions[index] + 1 for index in output_indices]),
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
            upload(self._runtime, self._host, out=self._device_buffer)

    def write(self, table: Tensor, cells: Sequence[tuple[int, int, int]]) -> None:
        """Sets (slot, column, value) cells of `history` or of a block table."""
        if cells:
            slots, columns, values = upload(self._runtime, cells).unbind(1)
            table[slots, columns] = values

    def batch(self, shape: BatchShape) -> Batch:
        """The buffers cut to a shape, as the forward pass takes them."""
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
            state_table=self.state_table,
            window_tables=self.window_tables,
        )

    def output_batch(self, shape: BatchShape) -> tuple[Tensor, Batch]:
        """For the LM head: the indices of the tokens that are sampled from, and their own batch."""
        output_shape = shape._replace(
            tokens=shape.outputs,
            short_rows=shape.rows,
            short_tokens=max(shape.short_tokens, 1),
            long_tokens=0,
        )
        return self._device["output_indices"][: shape.outputs], replace(
            self.batch(output_shape),
            adapters=self._device["output_adapters"][: shape.outputs],
            row_starts=self._device["output_starts"][: shape.rows + 1],
        )

    def span_batch(self, first: int, num_tokens: int, adapter_slot: int) -> tuple[Tensor, Batch]:
        """As `output_batch`, for consecutive tokens of one row."""
        shape = shape_of([BatchRow(0, 0, num_tokens, num_tokens, adapter_slot)])
        return upload(self._runtime, np.arange(first, first + num_tokens)), replace(
            self.batch(shape),
            adapters=upload(self._runtime, [adapter_slot] * num_tokens),
            row_starts=upload(self._runtime, [0, num_tokens]),
        )

    def sampling_batch(self, num_outputs: int) -> SamplingBatch:
        device = self._device
        return SamplingBatch(
            sampling_params=device["sampling_params"][: num_outputs * len(SamplingField)]
            .view(torch.float32)
            .view(num_outputs, len(SamplingField)),
            slots=device["output_slots"][:num_outputs],
            lengths=device["output_lengths"][:num_outputs],
            penalty_start=device["penalty_start"][:num_outputs],
            history=self.history,
        )
