"""Matches patterns against text that arrives in pieces, wherever those are cut."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Pattern: TypeAlias = regex.Pattern[str]
_MAX_TOKEN_LENGTH = 24
# A reader is a generator that yields whenever it needs more text.
Reader = Generator[None, None, T]


@lru_cache(1024)
def compiled(source: str) -> Pattern:
    return regex.compile(source, regex.DOTALL)


@lru_cache(8192)
def _is_plain(pattern: Pattern, token_text: str) -> bool:
    """Whether no match can begin in a token. Most tokens recur, and a search takes microseconds."""
    match = pattern.search(token_text, partial=True)
    return not match or (match.partial and match.start() == len(token_text))


class Scanner:
    """The unread text, and the two ways of reading it.

    No pattern may match less than it would with more text, unless its reader reads on anyway.
    """

    __slots__ = ("ended", "text")

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, pattern: Pattern) -> "Reader[regex.Match[str] | None]":
        """Consumes a match at the start. Consumes nothing, and gives None, if there is none."""
        while (
            match := pattern.match(self.text, partial=not self.ended, concurrent=False)
        ) and match.partial:
            yield
        if match:
            self.text = self.text[match.end() :]
        return match

    def until(self, pattern: Pattern | None, emit: Callable[[str], None]) -> Reader[bool]:
        """Emits the text before the first match, and consumes both. False if there is none.

        Text that may be the start of a match is held back.
        """
        while True:
            text = self.text
            is_token = not self.ended and 0 < len(text) <= _MAX_TOKEN_LENGTH
            if pattern and is_token and _is_plain(pattern, text):
                emit(text)
                self.text = ""
                yield
                continue
            match = pattern.search(text, partial=not self.ended) if pattern else None
            start = match.start() if match else len(text)
            if start:
                emit(text[:start])
            if match and not match.partial:
                self.text = text[match.end() :]
                return True
            self.text = text[start:]
            if self.ended:
                return False
            yield
