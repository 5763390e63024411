"""Drafts from Medusa heads: a chain of one token from each, as in TGI, and not a tree."""

from collections.abc import Mapping, Sequence
from functools import partial

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.decoder import Decoder
from tgi_py.models.medusa import MedusaHeads
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import RequestState
from tgi_py.shard.speculation.draft_runner import Draft, DraftRunner
from tgi_py.shard.speculation.head_proposer import HeadProposer, one_token_shapes
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS, MAX_DRAFTS


class MedusaProposer(HeadProposer):
    """A pass is one head, so the later heads' weights are read only while the chain is likely."""

    def __init__(self, target: Decoder, heads: MedusaHeads) -> None:
        super().__init__(target, heads.traffic)
        self._heads = heads
        self.max_depth = min(len(heads.heads), MAX_DRAFTS)

    def reserve(self, model_runner: ModelRunner, max_shape: BatchShape) -> None:
        super().reserve(model_runner, max_shape)
        self._heads.reserve(MAX_DRAFTING_TOKENS)
        self._runners = [
            DraftRunner(
                model_runner, partial(self._forward, head), model_runner.logits, MAX_DRAFTING_TOKENS
            )
            for head in range(self.max_depth)
        ]

    def warm_up(self, shapes: Sequence[BatchShape]) -> None:
        for runner in self._runners:
            runner.warm_up(one_token_shapes(shapes))

    def _draft(self, drafts: Mapping[RequestState, Sequence[int]]) -> dict[RequestState, Draft]:
        depth = max(map(len, drafts.values()))
        self._read_target(drafts)
        # The rows only tell the sampler which position it is drawing for.
        return self._runners[depth].run(
            {r: BatchRow(r.admit.slot, r.length - 1 + depth, 1, 1) for r in drafts}
        )

    def _forward(self, head: int, shape: BatchShape) -> None:
        runner = self._model_runner
        picks, batch = runner.inputs.output_batch(shape)
        self._heads.logits(head, self._hidden, picks, batch, runner.logits[: shape.outputs])
