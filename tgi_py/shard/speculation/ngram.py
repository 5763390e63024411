"""N-gram speculation (prompt lookup): drafts what followed the last few tokens earlier on.

Each proposal is compared with the tokens that really come, whether or not it was run. So a
request that has stopped drafting starts again, at no cost, once its proposals would be accepted.
"""

from collections.abc import Iterable, Iterator, Sequence

from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.shard.request_state import ActiveRow, RequestState
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS, MAX_DRAFTS, Proposal, Proposer

# The n-gram sizes that are looked up, each with the acceptance rate assumed of it at first.
_PRIOR_ACCEPTANCE = {2: 0.25, 3: 0.4, 4: 0.55, 8: 0.75}
# For a match of each length, the n-gram size whose acceptance rate applies.
_NGRAM_SIZE = [
    max((size for size in _PRIOR_ACCEPTANCE if size <= match_length), default=0)
    for match_length in range(2 * SHORT_ROW)
]
_LEARNING_RATE = 0.2
_MIN_ACCEPTANCE = 0.3


def break_even_acceptance(num_tokens: int, ridge_tokens: int) -> float:
    """The acceptance probability at which one more draft speeds up a step of `num_tokens`.

    By the roofline model, a step's time is proportional to `ridge_tokens + num_tokens`.
    """
    return max(_MIN_ACCEPTANCE, num_tokens / (ridge_tokens + num_tokens))


class NgramProposer(Proposer):
    """Drafts from each request's own text. `ridge_tokens` is `DevicePolicy`'s."""

    def __init__(self, ridge_tokens: int) -> None:
        self._ridge_tokens = ridge_tokens
        self._lookups: dict[RequestState, PromptLookup] = {}

    def admit(self, request: RequestState) -> None:
        image_tokens = {request.tokens[span.start] for span in request.admit.images}
        self._lookups[request] = PromptLookup(image_tokens)

    def free(self, request: RequestState) -> None:
        del self._lookups[request]

    def would_propose(self, proposals: Sequence[Proposal], num_tokens: int) -> bool:
        """It goes by the match before the last token, since that is all that the host knows."""
        min_acceptance = break_even_acceptance(num_tokens, self._ridge_tokens)
        return any(self._lookups[each.request].propose(1, min_acceptance) for each in proposals)

    def propose(self, proposals: Sequence[Proposal], num_tokens: int) -> None:
        min_acceptance = break_even_acceptance(num_tokens, self._ridge_tokens)
        for proposal in proposals:
            lookup = self._lookups[proposal.request]
            if drafts := lookup.propose(proposal.max_drafts, min_acceptance):
                proposal.drafts = proposal.request.allowed_prefix(drafts)
                proposal.num_expected = sum(lookup.chances(len(proposal.drafts)))

    def observe(self, active: ActiveRow, num_sampled: int, num_rows: int) -> None:
        if not (lookup := self._lookups.get(active.request)):
            return
        if num_sampled and num_rows <= MAX_DRAFTING_TOKENS:  # else the search would be wasted
            lookup.observe(active.request.tokens)
        else:
            lookup.discard_proposal()


class PromptLookup:
    """Finds one request's drafts, and keeps a moving average of their acceptance rates.

    A proposal stops before any of `image_tokens`: prompts repeat them, and answers do not.
    """

    def __init__(self, image_tokens: Iterable[int] = ()) -> None:
        self._image_tokens = [chr(token) for token in image_tokens]
        self._text = ""  # a character for each token, so that `rfind` does the search
        self._acceptance = dict(_PRIOR_ACCEPTANCE)
        self._proposal = ""
        self._match_length = 0  # of the n-gram that the proposal follows

    def observe(self, tokens: Sequence[int]) -> None:
        """Takes all of the request's tokens: scores the last proposal, and makes the next."""
        new = "".join(map(chr, tokens[len(self._text) :]))
        for match_length, (proposed, actual) in enumerate(
            zip(self._proposal, new, strict=False), self._match_length
        ):
            size, accepted = _NGRAM_SIZE[match_length], proposed == actual
            self._acceptance[size] += _LEARNING_RATE * (accepted - self._acceptance[size])
            if not accepted:
                break
        self._text = text = self._text + new
        self._proposal = ""
        for size in _PRIOR_ACCEPTANCE:
            start = text.rfind(text[-size:], 0, -1)
            if start < 0:
                break
            # A match near the end means that the text is looping, so its short tail is repeated.
            following = text[start + size : start + size + MAX_DRAFTS]
            self._proposal, self._match_length = (following * MAX_DRAFTS)[:MAX_DRAFTS], size
        for image_token in self._image_tokens:
            self._proposal = self._proposal.partition(image_token)[0]

    def discard_proposal(self) -> None:
        """For a step after which `observe` is not called, which leaves the proposal stale."""
        self._proposal = ""

    def chances(self, max_drafts: int) -> Iterator[float]:
        """For each draft, the probability that it and all before it are accepted."""
        chance = 1.0
        for index in range(min(len(self._proposal), max_drafts)):
            chance *= self._acceptance[_NGRAM_SIZE[self._match_length + index]]
            yield chance

    def propose(self, max_drafts: int, min_acceptance: float) -> list[int]:
        """The longest run of drafts that is accepted whole with at least that probability."""
        pairs = zip(self._proposal, self.chances(max_drafts), strict=False)
        return [ord(proposed) for proposed, chance in pairs if chance >= min_acceptance]
