"""Drafts from a smaller model that has the same tokenizer.

Its KV cache has the target's block numbers, so the scheduler allocates, shares and preempts both
at once. It runs a request's tokens only when it is about to draft for it. So it adds nothing to
the time to the first token, and costs a busy server no time at all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.decoder import Decoder
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow, RequestState
from tgi_py.shard.speculation.draft_runner import Draft, DraftRunner
from tgi_py.shard.speculation.model_proposer import ModelProposer
from tgi_py.shard.speculation.proposer import MAX_DRAFTS
from tgi_py.shard.transfer import upload
from tgi_py.specs.caches import PoolSizes

_MAX_STATES = 16  # a draft model with recurrent layers drafts for this many requests at once


@dataclass(slots=True)
class _Progress:
    """How far the draft model has got with one request."""

    request: RequestState
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # of the request's real tokens
    drafts_run: list[int] = field(default_factory=list)  # computed after those, and not yet checked
    num_filled_blocks: int = 0  # of its leading blocks, those that it has marked as filled
    num_checked: int = 0  # of its tokens, those that `is_in_vocabulary` speaks for
    is_in_vocabulary: bool = True
    state: int | None = None  # its entry in the pool of recurrent states


class DraftModelProposer(ModelProposer):
    """Runs a whole draft model on rank 0, whatever the number of shards."""

    def __init__(self, target: Decoder, model: Decoder) -> None:
        super().__init__(target, model.traffic)
        self.model = model
        costs = model.cache_costs
        # Its windowed layers keep every token too, since only the full group has all blocks.
        self.kv_token_bytes = costs.token_bytes + sum(costs.window_token_bytes.values())
        self._is_recurrent = costs.state_bytes > 0
        self._progress: dict[int, _Progress] = {}  # by slot
        self._filled_blocks: set[int] = set()  # those that hold its KV for all of their tokens

    def reserve(self, model_runner: ModelRunner, max_shape: BatchShape) -> None:
        super().reserve(model_runner, max_shape)
        model, logits = self.model, model_runner.logits
        model.reserve(self._max_pass_tokens, max_shape.rows, len(logits))
        if model.vocab_size != logits.shape[1]:  # one family pads its tables to several sizes
            logits = logits.new_empty(len(logits), model.vocab_size)
        self._logits = logits
        self._runner = DraftRunner(model_runner, self._forward, logits, self._max_pass_tokens)
        self._state_table = torch.zeros_like(model_runner.inputs.state_table)
        self._free_states = list(range(min(max_shape.rows, _MAX_STATES)))

    def allocate_cache(self, num_blocks: int) -> None:
        self.model.allocate_cache(PoolSizes(num_blocks, states=len(self._free_states)))

    def warm_up(self, shapes: Sequence[BatchShape]) -> None:
        self._runner.warm_up(shapes)

    def admit(self, request: RequestState) -> None:
        super().admit(request)
        self._progress[request.admit.slot] = _Progress(request)
        self.model.admit(request.admit)

    def free(self, request: RequestState) -> None:
        super().free(request)
        if (state := self._progress.pop(request.admit.slot).state) is not None:
            self._free_states.append(state)

    def add_blocks(self, new_blocks: Sequence[tuple[int, int]]) -> None:
        block_size = self.model.ops.block_size
        for slot, block in new_blocks:
            progress = self._progress[slot]
            start = len(progress.blocks) * block_size
            progress.blocks.append(block)
            if start >= progress.request.admit.num_cached_tokens:  # it is for new tokens
                self._filled_blocks.discard(block)
            elif start == progress.num_computed and block in self._filled_blocks:
                # A prefix hit serves the draft model too, unless it needs a state from there.
                progress.num_computed += 0 if self._is_recurrent else block_size

    def observe(self, active: ActiveRow, num_sampled: int, num_rows: int) -> None:
        super().observe(active, num_sampled, num_rows)
        progress, tokens = self._progress.get(active.row.slot), active.request.tokens
        if num_sampled and progress and progress.request is active.request:
            # The last token is left to run again, for its logits.
            for draft in progress.drafts_run[: len(tokens) - 1 - progress.num_computed]:
                if draft != tokens[progress.num_computed]:
                    break
                progress.num_computed += 1
            progress.drafts_run = []

    def _num_behind(self, request: RequestState) -> int | None:
        progress, model = self._progress[request.admit.slot], self.model
        if request.length + MAX_DRAFTS > model.max_length:
            return None
        if self._is_recurrent and progress.state is None and not self._free_states:
            return None
        unchecked = request.tokens[progress.num_checked :]
        progress.num_checked += len(unchecked)
        progress.is_in_vocabulary &= max(unchecked, default=0) < model.vocab_size
        return request.length - 1 - progress.num_computed if progress.is_in_vocabulary else None

    def _draft(self, drafts: Mapping[RequestState, Sequence[int]]) -> dict[RequestState, Draft]:
        if not any(drafts.values()):
            return self._runner.run(self._catch_up_rows(list(drafts)))
        rows = {}
        for request, own in drafts.items():
            slot = request.admit.slot
            # A state can be rewound only within the last row, so that row has all the drafts.
            num_tokens = len(own) if self._is_recurrent else 1
            rows[request] = BatchRow(slot, request.length + len(own) - num_tokens, num_tokens, 1)
            self._progress[slot].drafts_run = list(own)
        return self._runner.run(rows)

    def _catch_up_rows(self, requests: list[RequestState]) -> dict[RequestState, BatchRow]:
        """Rows of the real tokens that it lacks, for the requests that lack fewest first."""
        rows, budget = {}, self._max_pass_tokens
        for request in sorted(requests, key=lambda request: self._num_behind(request) or 0):
            slot = request.admit.slot
            progress = self._progress[slot]
            if not (budget and self._has_state(progress)):
                continue
            start = progress.num_computed
            progress.num_computed = end = min(start + budget, request.length)
            budget -= end - start
            rows[request] = BatchRow(slot, start, end - start, int(end == request.length))
            num_filled = end // self.model.ops.block_size
            self._filled_blocks.update(progress.blocks[progress.num_filled_blocks : num_filled])
            progress.num_filled_blocks = num_filled
        return rows

    def _has_state(self, progress: _Progress) -> bool:
        """Gives a request a recurrent state, if it needs one and one is free."""
        if self._is_recurrent and progress.state is None and self._free_states:
            slot, progress.state = progress.request.admit.slot, self._free_states.pop()
            upload(self.model.ops.runtime, [progress.state], out=self._state_table[slot : slot + 1])
        return not self._is_recurrent or progress.state is not None

    def _forward(self, shape: BatchShape) -> None:
        inputs = self._model_runner.inputs
        batch = replace(inputs.batch(shape), state_table=self._state_table, window_tables={})
        self.model.forward(batch)
        if shape.outputs:
            self.model.logits(*inputs.output_batch(shape), self._logits[: shape.outputs])
