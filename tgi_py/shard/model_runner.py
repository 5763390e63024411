"""The forward pass of a step, which every tensor-parallel rank runs alike."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.batch import BatchShape, SamplingBatch
from tgi_py.kernels.runtime import Replay
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.step import NO_ADAPTER, Admit, Snapshot, StepPlan
from tgi_py.shard.images.cache import ImageCache
from tgi_py.shard.images.inputs import image_inputs
from tgi_py.shard.inputs import BatchRow, InputBuffers, shape_of
from tgi_py.shard.transfer import upload

# The most captured steps kept of those made while serving. The warm-up's are never evicted.
_MAX_LAZY_CAPTURES = 256


class OutputViews(NamedTuple):
    """Slices of the output buffers for one number of outputs, with the ops that run on them.

    They are cached, since between steps the CPU's caches are cold and each torch call is slow.
    """

    logits: Tensor
    sampling_batch: SamplingBatch
    tokens: Tensor
    logprobs: Tensor
    sample: Replay
    write_tokens: Replay


class ModelRunner:
    """Runs the model on static buffers: by replaying a capture if one fits, else eagerly.

    A capture is a CUDA graph on a GPU, and a list of kernel calls on a CPU. The runner knows
    slots and blocks but not requests, and only rank 0's gets the logits.
    """

    def __init__(
        self,
        model: LoadedModel,
        max_shape: BatchShape,
        num_slots: int,
        max_length: int,
        is_leader: bool,
        broadcast_features: Callable[[Tensor], None] = lambda features: None,
    ) -> None:
        self.model = model
        self.ops = model.ops
        self._runtime = model.ops.runtime
        windows = model.cache_costs.window_token_bytes
        self.inputs = InputBuffers(self.ops, max_shape, num_slots, max_length, windows)
        self.image_cache = ImageCache(model)
        self._images = image_inputs(
            model, max_shape.tokens, self.inputs.history, broadcast_features
        )
        device, max_outputs = self.ops.device, max_shape.outputs
        num_logits = model.vocab_size if is_leader and model.has_head else 0
        self.logits = torch.empty(max_outputs if model.has_head else 0, num_logits, device=device)
        self.tokens = torch.zeros(max_outputs, dtype=torch.int32, device=device)
        self._logprobs = torch.zeros(max_outputs, device=device)
        model.reserve(max_shape.tokens, num_slots, max_outputs)
        self._max_shape = max_shape
        self._is_leader = is_leader
        self._num_blocks = [0] * num_slots  # in each slot's row of the block table
        self._is_recurrent = model.cache_costs.state_bytes > 0
        self._snapshots: dict[int, list[Snapshot]] = {}  # by slot, those that may still be due
        self._live_states = [0] * num_slots  # the host's copy of the state table
        self._warm_captures: dict[BatchShape, Replay] = {}
        self._lazy_captures = lru_cache(_MAX_LAZY_CAPTURES)(self._capture)
        self.output_views = cache(self._make_output_views)

    def update_tables(self, plan: StepPlan) -> None:
        """Writes a plan's new requests into the token history, and its blocks into the tables."""
        if self._images:
            for slot in plan.freed_slots:
                self._images.free(slot)
        for admit in plan.admits:
            history = self.inputs.history[admit.slot, : len(admit.tokens)]
            upload(self._runtime, admit.tokens, out=history)
            self.model.admit(admit)
            self._num_blocks[admit.slot] = 0
            if self._images:
                self._images.admit(admit, self.image_cache if self._is_leader else None)
            if self._is_recurrent:
                self._admit_state(admit)
        cells = []
        for slot, block in plan.new_blocks:
            # Blocks granted for drafts may reach past the longest sequence.
            if self._num_blocks[slot] < self.inputs.block_table.shape[1]:
                cells.append((slot, self._num_blocks[slot], block))
                self._num_blocks[slot] += 1
        self.inputs.write(self.inputs.block_table, cells)
        for window, cells in plan.new_window_blocks.items():
            self.inputs.write(self.inputs.window_tables[window], cells)
        for snapshot in plan.snapshots:
            self._snapshots[snapshot.slot].append(snapshot)

    def run(
        self,
        rows: Sequence[BatchRow],
        sampling_params: Sequence[Sequence[float]] = (),
        penalty_start: Sequence[int] = (),
    ) -> int:
        """Launches the forward pass, and returns how many rows of `logits` it fills."""
        drafts = [
            (row.slot, position, token)
            for row in rows
            for position, token in enumerate(row.drafts, row.start + 1)
        ]
        self.inputs.write(self.inputs.history, drafts)
        self.inputs.fill(rows, sampling_params, penalty_start)
        shape = shape_of(rows)
        if self._images and self._images.fill(rows):
            shape = shape._replace(images=True)
        if bucket := self._bucket(shape):
            (self._warm_captures.get(bucket) or self._lazy_captures(bucket))()
            if not bucket.outputs:
                self._run_head(shape)
        else:
            self._forward(shape._replace(tokens=self._runtime.padded_tokens(shape.tokens)))
        if self._is_recurrent:
            self._take_snapshots(rows)
        return shape.outputs

    def append_sampled(self, num_outputs: int) -> None:
        """Appends `tokens` to the history on the device, where the next step reads its input."""
        self.output_views(num_outputs).write_tokens()

    def compute_logits(self, first_token: int, num_tokens: int, adapter_slot: int) -> Tensor:
        """The logits of consecutive tokens of the last step, as many as fit in `logits`."""
        out = self.logits[:num_tokens]
        self.model.logits(*self.inputs.span_batch(first_token, num_tokens, adapter_slot), out)
        return out

    def warm_up(self, shape: BatchShape) -> None:
        """Runs a step of nothing but padding, and captures it if its shape is a bucket."""
        self.inputs.fill([])
        if self._bucket(shape) != shape:
            self._forward(shape)
        elif shape not in self._warm_captures:
            self._warm_captures[shape] = self._capture(shape)

    def warm_up_matmuls(self) -> None:
        """Runs the warmed-up steps' matmuls at their other sizes, up to the LM head's largest."""
        if self.model.has_head:
            self.compute_logits(0, len(self.logits), NO_ADAPTER)
        self._runtime.warm_up_matmuls(len(self.logits))

    def drop_captures(self) -> None:
        self._warm_captures.clear()
        self._lazy_captures.cache_clear()
        self._runtime.drop_captures()

    def _admit_state(self, admit: Admit) -> None:
        slot = admit.slot
        self._snapshots[slot], self._live_states[slot] = [], admit.state
        upload(self._runtime, [admit.state], out=self.inputs.state_table[slot : slot + 1])
        if admit.snapshot is not None and admit.snapshot != admit.state:
            self.model.copy_state(admit.snapshot, admit.state)

    def _take_snapshots(self, rows: Sequence[BatchRow]) -> None:
        """Copies the states of the rows that reached a snapshot's length.

        A snapshot stays due until a row starts beyond it, since this row's drafts may be rejected.
        """
        for row in rows:
            if due := self._snapshots[row.slot]:
                due[:] = [snapshot for snapshot in due if snapshot.length > row.start]
                for snapshot in due:
                    if snapshot.length <= row.start + row.num_tokens:
                        self.model.copy_state(self._live_states[row.slot], snapshot.state)

    def _make_output_views(self, num_outputs: int) -> OutputViews:
        ops, batch = self.ops, self.inputs.sampling_batch(num_outputs)
        logits, tokens = self.logits[:num_outputs], self.tokens[:num_outputs]
        logprobs = self._logprobs[:num_outputs]
        write_tokens = self._runtime.capture_if_cheap(partial(ops.write_tokens, tokens, batch))
        sample = self._runtime.capture_if_cheap(
            partial(ops.sample, logits, batch, tokens, logprobs)
        )
        return OutputViews(logits, batch, tokens, logprobs, sample, write_tokens)

    def _bucket(self, shape: BatchShape) -> BatchShape | None:
        """The padded shape that a step is captured at, if it has one that fits the buffers."""
        bucket, limit = self._runtime.bucket(shape), self._max_shape
        if bucket is None or bucket.tokens > limit.tokens or bucket.rows > limit.rows:
            return None
        return bucket if bucket.outputs <= limit.outputs else None

    def _capture(self, shape: BatchShape) -> Replay:
        return self._runtime.capture(partial(self._forward, shape))

    def _forward(self, shape: BatchShape) -> None:
        batch = self.inputs.batch(shape)
        self.model.forward(self._images.extend(batch) if self._images else batch)
        self._run_head(shape)

    def _run_head(self, shape: BatchShape) -> None:
        if shape.outputs and self.model.has_head:
            self.model.logits(*self.inputs.output_batch(shape), self.logits[: shape.outputs])
