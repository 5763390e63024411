"""Logprobs beyond the sampled token's: alternatives, and the prompt's."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tgi_py.kernels.ops import Ops
from tgi_py.protocol.request import TopTokens
from tgi_py.shard.transfer import download


@dataclass(frozen=True, slots=True)
class Scores:
    """Some rows' logprobs, on their way to the host: read them after an event."""

    chosen: Tensor
    top_ids: Tensor
    top_logprobs: Tensor

    @classmethod
    def of(cls, ops: Ops, logprobs: Tensor, tokens: Tensor, top_n: int) -> Self:
        chosen = logprobs.gather(1, tokens.long()[:, None]).flatten()
        values, ids = logprobs.topk(min(top_n, logprobs.shape[1]))
        return cls(download(ops, chosen), download(ops, ids.int()), download(ops, values))

    def top(self, row: int, top_n: int) -> TopTokens:
        """Without the tokens that were ruled out."""
        ids, logprobs = self.top_ids[row, :top_n], self.top_logprobs[row, :top_n]
        pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
        return [(token, logprob) for token, logprob in pairs if logprob > -math.inf]
