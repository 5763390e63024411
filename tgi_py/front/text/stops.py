"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Cuts one text at its first stop string: before it, or with `keep_stop` after it."""

    __slots__ = ("_keep_stop", "_stops", "_tail", "matched")

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # the end of the text, where it may be the start of a stop string
        self.matched: str | None = None

    def feed(self, text: str, last: bool, may_stop: bool = True) -> str:
        """Returns the text that can be sent now. Sets `matched` if a stop string was completed.

        Unless `keep_stop` is set, text that may be the start of a stop string is held back.
        """
        window = self._tail + text
        num_sent = len(self._tail) if self._keep_stop else 0
        # The stop that ends first wins, so the result does not depend on where tokens end.
        # One that ends within the tail was passed over, when it could not yet stop the text.
        first_end = len(self._tail) + 1
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := window.find(stop, max(first_end - len(stop), 0))) >= 0
        ]
        if matches and may_stop:
            end, start = min(matches)
            self.matched = window[start:end]
            return window[num_sent : end if self._keep_stop else start]
        safe_end = (
            len(window) if last else min(_partial_match_start(window, stop) for stop in self._stops)
        )
        self._tail = window[safe_end:]
        return text if self._keep_stop else window[:safe_end]


def _partial_match_start(text: str, stop: str) -> int:
    """Where the longest suffix of `text` that is a prefix of `stop` starts, or `len(text)`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
