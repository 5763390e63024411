"""Asks llguidance whether it can compile one pattern, range or count.

Only small, flat schemas are compiled here. A whole schema can take seconds or overflow the stack,
so that is left to the shard.
"""

from functools import lru_cache

import msgspec
from llguidance import LLMatcher

from tgi_py.front.schemas.keywords import Schema

_MAX_BYTES = 2000  # of one question
_MAX_QUESTIONS = 512  # different ones, for one caller's schema


class Probe:
    """The questions about one caller's schema. They are bounded, since they block the front."""

    def __init__(self) -> None:
        self._asked: set[bytes] = set()

    def problem(self, flat_schema: Schema) -> str | None:
        """llguidance's objection; "" if it has none; None if the question is over the bounds."""
        text = msgspec.json.encode(flat_schema)
        if len(text) > _MAX_BYTES or (
            text not in self._asked and len(self._asked) >= _MAX_QUESTIONS
        ):
            return None
        self._asked.add(text)
        return _compile(text)


@lru_cache(2048)
def _compile(schema: bytes) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema.decode())
    except ValueError as error:
        return str(error)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(messages[0].split())[:200] if failed else ""
