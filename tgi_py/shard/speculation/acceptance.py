"""Estimates of how likely a drafter's tokens are to be accepted, learnt from those before."""

from bisect import bisect
from dataclasses import dataclass, field, replace
from typing import Self

PRIOR_RATE = 0.7  # assumed of a drafter before any of its tokens has been checked
# Drafts are binned by their probability under the drafter, which predicts acceptance well.
_BIN_EDGES = (0.15, 0.3, 0.5, 0.7, 0.9)
_PRIOR_BY_BIN = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_SERVER_LEARNING_RATE, _REQUEST_LEARNING_RATE = 0.02, 0.07


@dataclass(slots=True)
class Acceptance:
    """Moving averages of a draft's acceptance, given that the drafts before it were accepted.

    Each request has its own, since its temperature, adapter and subject all matter. It starts
    from the server's, and what it learns goes there too.
    """

    rate: float = PRIOR_RATE
    by_bin: list[float] = field(default_factory=lambda: list(_PRIOR_BY_BIN))
    server: "Acceptance | None" = None  # None in the server's own

    def for_request(self) -> Self:
        return replace(self, by_bin=self.by_bin.copy(), server=self)

    def of(self, confidence: float) -> float:
        """The estimate for a draft to which the drafter gives this probability."""
        return self.by_bin[bisect(_BIN_EDGES, confidence)]

    def update(self, confidence: float, accepted: bool) -> None:
        step = _REQUEST_LEARNING_RATE if self.server else _SERVER_LEARNING_RATE
        index = bisect(_BIN_EDGES, confidence)
        self.rate += step * (accepted - self.rate)
        self.by_bin[index] += step * (accepted - self.by_bin[index])
        if self.server:
            self.server.update(confidence, accepted)
