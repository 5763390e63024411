"""Guesses at a sequence's next tokens, from where its last few stood before.

A guess is scored against what comes whether or not it was run, so a sequence that has stopped
drafting starts again, for free, once its guesses hold.
"""

from collections.abc import Sequence

from tgi_py.kernels.batch import SHORT_ROW

MAX_DRAFTS = SHORT_ROW - 1
# A step of more tokens than this has no compute to spare.
MAX_DRAFTING_TOKENS = 32

# The chance that a guess holds, by the length of the match behind it, before any is scored.
_PRIORS = {2: 0.25, 3: 0.4, 4: 0.55, 8: 0.75}
_KIND = [max((n for n in _PRIORS if n <= matched), default=0) for matched in range(2 * SHORT_ROW)]
_LEARNING_RATE = 0.2
_LEAST_CHANCE = 0.3


def worthwhile_chance(tokens: int, ridge: int) -> float:
    """The least chance at which one more draft speeds up a step of so many tokens.

    A step costs about `ridge + tokens`: at the ridge, arithmetic takes as long as reading weights.
    """
    return max(_LEAST_CHANCE, tokens / (ridge + tokens))


class NgramProposer:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` does the search
        self._chances = dict(_PRIORS)
        self._guess = ""
        self._matched = 0

    def observe(self, tokens: Sequence[int]) -> None:
        """Scores the last guess against the sequence as it now stands, and guesses again."""
        new = "".join(map(chr, tokens[len(self._text) :]))
        for matched, (guessed, came) in enumerate(
            zip(self._guess, new, strict=False), self._matched
        ):
            kind = _KIND[matched]
            self._chances[kind] += _LEARNING_RATE * ((guessed == came) - self._chances[kind])
            if guessed != came:
                break
        self._text = text = self._text + new
        self._guess = ""
        for length in _PRIORS:
            found = text.rfind(text[-length:], 0, -1)
            if found < 0:
                break
            # A match near the end is a loop, which goes on repeating.
            following = text[found + length : found + length + MAX_DRAFTS]
            self._guess, self._matched = (following * MAX_DRAFTS)[:MAX_DRAFTS], length

    def forget(self) -> None:
        """For a sequence that has moved on unobserved."""
        self._guess = ""

    def propose(self, most: int, least_chance: float) -> list[int]:
        drafts, chance = [], 1.0
        for matched, guessed in enumerate(self._guess[:most], self._matched):
            chance *= self._chances[_KIND[matched]]
            if chance < least_chance:
                break
            drafts.append(ord(guessed))
        return drafts
