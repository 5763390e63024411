"""Drafts from the checkpoint's MTP head.

The head attends to a KV cache of its own, in the target's blocks. An entry needs the target's
hidden state, which is gone after its step. So every step fills the entries of its tokens, whether
or not anything is drafted, and a prefix hit finds them all there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from tgi_py.kernels.batch import BatchShape
from tgi_py.kernels.runtime import Replay
from tgi_py.models.decoder import Decoder
from tgi_py.models.mtp import MtpHead
from tgi_py.shard.inputs import BatchRow, shape_of
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow, RequestState
from tgi_py.shard.speculation.draft_runner import Draft, DraftRunner
from tgi_py.shard.speculation.head_proposer import HeadProposer, one_token_shapes
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS
from tgi_py.specs.caches import PoolSizes

_MAX_LAZY_CAPTURES = 256


class MtpProposer(HeadProposer):
    """Runs the head once for each draft, on its own output after the first."""

    def __init__(self, target: Decoder, head: MtpHead) -> None:
        assert target.head is not None
        dense_bytes = head.traffic.dense_bytes + target.head.proj.matrix.nbytes
        super().__init__(target, replace(head.traffic, dense_bytes=dense_bytes))
        self._head, self._runtime = head, target.ops.runtime
        self.kv_token_bytes = head.caches.costs(target.max_length).token_bytes
        self._stores = lru_cache(_MAX_LAZY_CAPTURES)(self._capture_store)
        self._last_pass: dict[RequestState, int] = {}  # each one's row in it

    def reserve(self, model_runner: ModelRunner, max_shape: BatchShape) -> None:
        super().reserve(model_runner, max_shape)
        self._head.reserve(max_shape.tokens, MAX_DRAFTING_TOKENS, max_shape.rows)
        self._runner = DraftRunner(
            model_runner, self._forward, model_runner.logits, MAX_DRAFTING_TOKENS, lookahead=1
        )

    def allocate_cache(self, num_blocks: int) -> None:
        self._stores.cache_clear()
        self._head.caches.allocate(PoolSizes(num_blocks))

    def warm_up(self, shapes: Sequence[BatchShape]) -> None:
        self._runner.warm_up(one_token_shapes(shapes))
        for shape in shapes:
            if not (shape.adapters or shape.images):
                self._store(shape)

    def admit(self, request: RequestState) -> None:
        super().admit(request)
        admit, inputs = request.admit, self._model_runner.inputs
        self._head.admit(admit)
        if len(admit.tokens) >= admit.max_length:  # nothing is sampled, yet an id is read there
            inputs.write(inputs.history, [(admit.slot, len(admit.tokens), 0)])

    def launched(self, rows: Sequence[ActiveRow], seconds: float) -> None:
        """The device's history now has the token after each of the step's, sampled or given."""
        super().launched(rows, seconds)
        shape = shape_of([active.row for active in rows])
        self._stores(shape._replace(tokens=self._runtime.padded_tokens(shape.tokens), outputs=0))()

    def _draft(self, drafts: Mapping[RequestState, Sequence[int]]) -> dict[RequestState, Draft]:
        if depth := max(map(len, drafts.values())):
            self._read(self._head.out, [self._last_pass[request] for request in drafts])
        else:
            self._read_target(drafts)
        self._last_pass = {request: index for index, request in enumerate(drafts)}
        return self._runner.run(
            {r: BatchRow(r.admit.slot, r.length - 2 + depth, 1, 1) for r in drafts}
        )

    def _capture_store(self, shape: BatchShape) -> Replay:
        return self._runtime.capture_if_cheap(partial(self._store, shape))

    def _store(self, shape: BatchShape) -> None:
        self._head.store(self._model_runner.inputs.batch(shape), self._target.hidden_states)

    def _forward(self, shape: BatchShape) -> None:
        runner, lm_head = self._model_runner, self._target.head
        assert lm_head is not None
        self._head.forward(runner.inputs.batch(shape), self._hidden)
        picks, batch = runner.inputs.output_batch(shape)
        lm_head(runner.ops, batch, self._head.out, picks, runner.logits[: shape.outputs])
