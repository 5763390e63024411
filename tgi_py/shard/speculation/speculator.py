"""The executor's one interface to speculation."""

import time
from collections.abc import Sequence

from tgi_py.shard.request_state import ActiveRow, PlannedRow, RequestState
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS, Proposal, Proposer


class Speculator:
    """Asks each proposer in turn, the cheapest first, for the drafts of a step's decode rows."""

    def __init__(self, proposers: Sequence[Proposer], max_drafts: int) -> None:
        self.max_drafts = max_drafts  # per row; 0 turns speculation off
        self._proposers = proposers if max_drafts else ()
        self._proposed_at = 0.0

    def admit(self, request: RequestState) -> None:
        for proposer in self._proposers:
            proposer.admit(request)

    def free(self, request: RequestState) -> None:
        for proposer in self._proposers:
            proposer.free(request)

    def add_blocks(self, new_blocks: Sequence[tuple[int, int]]) -> None:
        for proposer in self._proposers:
            proposer.add_blocks(new_blocks)

    def needs_last_tokens(self, planned: Sequence[PlannedRow]) -> bool:
        """Whether there would be drafts if the host waited for the step in flight."""
        proposals, num_tokens = self._open_proposals(planned, last_token_known=False)
        return bool(proposals) and any(
            proposer.would_propose(proposals, num_tokens) for proposer in self._proposers
        )

    def propose(self, planned: Sequence[PlannedRow]) -> dict[RequestState, list[int]]:
        """The drafts that are worth verifying in this step."""
        proposals, num_tokens = self._open_proposals(planned, last_token_known=True)
        for proposer in self._proposers if proposals else ():
            proposer.propose(proposals, num_tokens)
        self._proposed_at = time.perf_counter()
        return {proposal.request: proposal.drafts for proposal in proposals}

    def launched(self, rows: Sequence[ActiveRow]) -> None:
        """Follows `propose` and the launch of the step."""
        seconds = time.perf_counter() - self._proposed_at
        for proposer in self._proposers if rows else ():
            proposer.launched(rows, seconds)

    def observe(self, active: ActiveRow, num_sampled: int, num_rows: int) -> None:
        for proposer in self._proposers:
            proposer.observe(active, num_sampled, num_rows)

    def _open_proposals(
        self, planned: Sequence[PlannedRow], last_token_known: bool
    ) -> tuple[list[Proposal], int]:
        """An empty proposal for each row that has room for drafts, and the size of the step."""
        if not self._proposers or len(planned) > MAX_DRAFTING_TOKENS:
            return [], 0
        num_tokens = sum(
            min(max_tokens, request.length - request.num_computed_tokens)
            for request, max_tokens in planned
        )
        if num_tokens > MAX_DRAFTING_TOKENS:
            return [], 0
        proposals = [
            Proposal(request, min(room, self.max_drafts))
            for request, max_tokens in planned
            if (request.length == len(request.tokens)) == last_token_known
            and (room := request.room_for_drafts(max_tokens))
        ]
        return proposals, num_tokens
