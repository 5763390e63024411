"""Asks llguidance whether it can compile one pattern, range or count.

Only small, flat schemas are compiled here. A whole schema can take seconds or overflow the stack,
so that is left to the shard.
"""

import re
from functools import lru_cache

import msgspec
from llguidance import LLMatcher

from tgi_py.front.schemas.keywords import Schema
from tgi_py.system.offload import checkpoint

_MAX_BYTES = 2000  # of one question
# Folding the case of a wide character class takes about 15 ms each time.
_IGNORES_CASE, _MAX_CASELESS_BYTES = re.compile(rb"\(\?[a-zA-Z]*i"), 200
_MAX_QUESTIONS = 512  # different ones, for one caller's schema


class Probe:
    """The questions about one caller's schema. They are bounded: they run in the front."""

    def __init__(self) -> None:
        self._asked: set[bytes] = set()

    def problem(self, flat_schema: Schema) -> str | None:
        """llguidance's objection; "" if it has none; None if the question is over the bounds."""
        text = msgspec.json.encode(flat_schema)
        checkpoint()
        max_bytes = _MAX_CASELESS_BYTES if _IGNORES_CASE.search(text) else _MAX_BYTES
        if len(text) > max_bytes or (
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
