"""N-gram speculation (prompt lookup): drafts what followed the last few tokens earlier on.

Each proposal is compared with the tokens that really come, whether or not it was run. So a
request that has stopped drafting starts again, at no cost, once its proposals would be accepted.
"""

from collections.abc import Iterable, Sequence

from tgi_py.kernels.batch import SHORT_ROW

MAX_DRAFTS = SHORT_ROW - 1  # so that a row with drafts still takes the decode kernels

# The n-gram sizes that are looked up, each with the acceptance rate assumed of it at first.
_PRIOR_ACCEPTANCE = {2: 0.25, 3: 0.4, 4: 0.55, 8: 0.75}
# For a match of each length, the n-gram size whose acceptance rate applies.
_NGRAM_SIZE = [
    max((size for size in _PRIOR_ACCEPTANCE if size <= match_length), default=0)
    for match_length in range(2 * SHORT_ROW)
]
_LEARNING_RATE = 0.2


class NgramProposer:
    """Proposes one request's drafts, and keeps a moving average of their acceptance rates.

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

    def propose(self, max_drafts: int, min_acceptance: float) -> list[int]:
        """The longest run of drafts that is accepted whole with at least that probability."""
        drafts, probability = [], 1.0
        for match_length, proposed in enumerate(self._proposal[:max_drafts], self._match_length):
            probability *= self._acceptance[_NGRAM_SIZE[match_length]]
            if probability < min_acceptance:
                break
            drafts.append(ord(proposed))
        return drafts
