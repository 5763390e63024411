"""The part of a step that every rank does alike: keep the tables, and run the model."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.batch import BatchShape, SamplingBatch
from tgi_py.kernels.runtime import Replay
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.step import NO_ADAPTER, StepPlan
from tgi_py.shard.inputs import InputBuffers, Row, shape_of
from tgi_py.shard.transfer import upload

# Recordings made while serving. Those of the warm-up are kept for good.
_RECENT_RECORDINGS = 256


class Views(NamedTuple):
    """The buffers of a step with so many outputs, and the ops that end it.

    They are made once: between steps the caches are cold, and each call into torch is dear.
    """

    logits: Tensor
    choices: SamplingBatch
    tokens: Tensor
    logprobs: Tensor
    sample: Replay
    feed: Replay


class ModelRunner:
    def __init__(
        self, model: LoadedModel, most: BatchShape, slots: int, max_length: int, leads: bool
    ) -> None:
        self.model = model
        self.ops = model.ops
        self.inputs = InputBuffers(self.ops, most, slots, max_length)
        device = self.ops.device
        self.logits = torch.empty(most.outputs if leads else 0, model.vocab_size, device=device)
        self.tokens = torch.zeros(most.outputs, dtype=torch.int32, device=device)
        self._logprobs = torch.zeros(most.outputs, device=device)
        model.reserve(most.tokens, slots, most.outputs)
        self._most = most
        self._leads = leads
        self._granted = [0] * slots
        self._warm: dict[BatchShape, Replay] = {}
        self._recent = lru_cache(_RECENT_RECORDINGS)(self._record)
        self.views = cache(self._views)

    def apply(self, plan: StepPlan) -> None:
        """Brings the history and the block table up to date."""
        for admit in plan.admits:
            upload(self.ops, admit.tokens, out=self.inputs.history[admit.slot, : len(admit.tokens)])
            self.model.admit(admit.slot, admit.prompt_length)
            self._granted[admit.slot] = 0
        cells = []
        for slot, block in plan.new_blocks:
            # Blocks granted for drafts may reach past the longest sequence.
            if self._granted[slot] < self.inputs.block_table.shape[1]:
                cells.append((slot, self._granted[slot], block))
                self._granted[slot] += 1
        self.inputs.write(self.inputs.block_table, cells)

    def run(
        self,
        rows: Sequence[Row],
        sampling_params: Sequence[Sequence[float]] = (),
        penalty_start: Sequence[int] = (),
    ) -> int:
        """Returns how many rows of `logits` the step fills."""
        drafts = [
            (row.slot, position, token)
            for row in rows
            for position, token in enumerate(row.drafts, row.start + 1)
        ]
        self.inputs.write(self.inputs.history, drafts)
        self.inputs.fill(rows, sampling_params, penalty_start)
        shape = shape_of(rows)
        if bucket := self._bucket(shape):
            (self._warm.get(bucket) or self._recent(bucket))()
        else:
            self._forward(shape._replace(tokens=self.ops.runtime.padded_tokens(shape.tokens)))
        return shape.outputs

    def feed(self, count: int) -> None:
        """Makes the sampled `tokens` the next step's input, without a trip to the host."""
        self.views(count).feed()

    def score(self, first: int, count: int, adapter: int) -> Tensor:
        """The logits of any run of the last step's tokens that fits in `logits`."""
        self.model.logits(*self.inputs.span(first, count, adapter), self.logits[:count])
        return self.logits[:count]

    def rehearse(self, shape: BatchShape) -> None:
        """Runs a step of nothing but padding, and records it if it has a bucket."""
        self.inputs.fill([])
        bucket = self._bucket(shape)
        if not bucket:
            self._forward(shape)
        elif bucket not in self._warm:
            self._warm[bucket] = self._record(bucket)

    def warm_matmuls(self) -> None:
        """Runs the rehearsed steps' matmuls at their other sizes, the head's largest included."""
        if self._leads:
            self.score(0, len(self.logits), NO_ADAPTER)
        self.ops.runtime.warm_up_matmuls(len(self.logits))

    def drop_recordings(self) -> None:
        self._warm.clear()
        self._recent.cache_clear()
        self.ops.runtime.drop_captures()

    def _views(self, count: int) -> Views:
        ops, choices = self.ops, self.inputs.choices(count)
        logits, tokens, logprobs = self.logits[:count], self.tokens[:count], self._logprobs[:count]
        sample = partial(ops.sample, logits, choices, tokens, logprobs)
        feed = ops.runtime.capture_if_cheap(partial(ops.write_tokens, tokens, choices))
        return Views(logits, choices, tokens, logprobs, ops.runtime.capture_if_cheap(sample), feed)

    def _bucket(self, shape: BatchShape) -> BatchShape | None:
        bucket, most = self.ops.runtime.bucket(shape), self._most
        if bucket is None or bucket.tokens > most.tokens or bucket.rows > most.rows:
            return None
        return bucket if bucket.outputs <= most.outputs else None

    def _record(self, shape: BatchShape) -> Replay:
        return self.ops.runtime.capture(partial(self._forward, shape))

    def _forward(self, shape: BatchShape) -> None:
        self.model.forward(self.inputs.batch(shape))
        if shape.outputs and self._leads:
            self.model.logits(*self.inputs.outputs(shape), self.logits[: shape.outputs])
