"""`Proposer`: the interface of every source of draft tokens.

A draft is kept only if it equals the token that the model samples at its position. So a proposer
can change how long an answer takes, but never the answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.shard.request_state import ActiveRow, RequestState

MAX_DRAFTS = SHORT_ROW - 1  # so that a row with drafts still takes the decode kernels
# A step of more tokens than this has no compute to spare.
MAX_DRAFTING_TOKENS = 32


@dataclass(slots=True)
class Proposal:
    """The best drafts so far for one decode row."""

    request: RequestState
    max_drafts: int
    drafts: list[int] = field(default_factory=list)
    num_expected: float = 0.0  # how many of them should be accepted, on average


class Proposer(ABC):
    """Drafts tokens for the requests of rank 0. `num_tokens` is a step's size without drafts."""

    @abstractmethod
    def admit(self, request: RequestState) -> None: ...

    @abstractmethod
    def free(self, request: RequestState) -> None: ...

    def add_blocks(self, new_blocks: Sequence[tuple[int, int]]) -> None:
        """Takes a plan's `new_blocks`, after its admits."""
        return

    @abstractmethod
    def would_propose(self, proposals: Sequence[Proposal], num_tokens: int) -> bool:
        """Whether these rows' last tokens, which are still on the device, are worth waiting for."""

    @abstractmethod
    def propose(self, proposals: Sequence[Proposal], num_tokens: int) -> None:
        """Replaces the drafts of each proposal that it can better."""

    def launched(self, rows: Sequence[ActiveRow], seconds: float) -> None:
        """Follows each step's forward pass and sampling, which may not have run yet.

        `seconds` is the time of the launch, without drafting. On a CPU, that is the whole step.
        """
        return

    @abstractmethod
    def observe(self, active: ActiveRow, num_sampled: int, num_rows: int) -> None:
        """Follows the commit of a row, in a step of `num_rows`. Its request may have been freed."""
