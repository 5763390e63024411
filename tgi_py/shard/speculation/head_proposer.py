"""What Medusa and MTP share: they draft from the target's final hidden states."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.decoder import Decoder
from tgi_py.models.traffic import WeightTraffic
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow, RequestState
from tgi_py.shard.speculation.model_proposer import ModelProposer
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS
from tgi_py.shard.transfer import upload


class HeadProposer(ModelProposer):
    """Reads the hidden state that a request's newest token was sampled from.

    That is still in the target's buffer, since drafts are made before its next step. Every row of
    a head's pass has one token.
    """

    def __init__(self, target: Decoder, traffic: WeightTraffic) -> None:
        super().__init__(target, traffic)
        self._target = target
        self._last_step: dict[RequestState, ActiveRow] = {}

    def reserve(self, model_runner: ModelRunner, max_shape: BatchShape) -> None:
        super().reserve(model_runner, max_shape)
        ops, width = self._target.ops, self._target.spec.hidden
        # The input of a pass: a hidden state for each row.
        self._hidden = torch.zeros(MAX_DRAFTING_TOKENS, width, dtype=ops.dtype, device=ops.device)

    def launched(self, rows: Sequence[ActiveRow], seconds: float) -> None:
        super().launched(rows, seconds)
        self._last_step = {active.request: active for active in rows if active.row.num_outputs}

    def _num_behind(self, request: RequestState) -> int | None:
        return 0 if request in self._last_step else None

    def _read_target(self, requests: Iterable[RequestState]) -> None:
        actives = map(self._last_step.__getitem__, requests)
        # The newest token is at length - 1, and was sampled from the one before it.
        indices = [a.first_token + a.request.length - 2 - a.row.start for a in actives]
        self._read(self._target.hidden_states, indices)

    def _read(self, source: Tensor, indices: list[int]) -> None:
        ops = self._target.ops
        ops.gather(source, upload(ops.runtime, indices), self._hidden[: len(indices)])


def one_token_shapes(shapes: Iterable[BatchShape]) -> list[BatchShape]:
    return [shape for shape in shapes if shape.short_tokens == 1 and not shape.long_tokens]
