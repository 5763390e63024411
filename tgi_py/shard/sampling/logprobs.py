"""Gathers chosen tokens' logprobs and their top-n alternatives, and copies them to the host."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tgi_py.kernels.runtime import Runtime
from tgi_py.protocol.request import TopTokens
from tgi_py.shard.transfer import download


@dataclass(frozen=True, slots=True)
class LogprobTensors:
    """Host copies of some positions' logprobs. They are valid after the step's event."""

    chosen: Tensor  # [positions]
    top_ids: Tensor  # [positions, top_n]
    top_logprobs: Tensor  # [positions, top_n]
    ranks: Tensor | None  # [positions], of the chosen tokens; the likeliest is 1

    @classmethod
    def gather(
        cls,
        runtime: Runtime,
        logprobs: Tensor,
        tokens: Tensor,
        top_n: int,
        with_ranks: bool = False,
    ) -> Self:
        """logprobs: [positions, vocab]. tokens: [positions], the one chosen at each."""
        chosen = logprobs.gather(1, tokens.long()[:, None]).flatten()
        values, ids = logprobs.topk(min(top_n, logprobs.shape[1]))
        ranks = None
        if with_ranks:
            ranks = download(runtime, (logprobs > chosen[:, None]).sum(1, dtype=torch.int32) + 1)
        return cls(
            download(runtime, chosen),
            download(runtime, ids.int()),
            download(runtime, values),
            ranks,
        )

    def top(self, index: int, top_n: int) -> TopTokens:
        """One position's likeliest tokens, without those that a filter or grammar masked."""
        ids, logprobs = self.top_ids[index, :top_n], self.top_logprobs[index, :top_n]
        pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
        return [(token, logprob) for token, logprob in pairs if logprob > -math.inf]
