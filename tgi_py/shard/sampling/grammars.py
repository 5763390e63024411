"""Constrained decoding with llguidance: compiling grammars, and each request's token masks."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.system.memory import usable_cores

_MAX_CACHED_GRAMMARS = 256
_MIN_PARALLEL_MASKS = 4  # fewer are not worth waking other threads for
_MAX_THREADS = 8
# Whitespace is bounded, or a model that favours newlines would never close its object.
_JSON_WHITESPACE = r"(\x20|\x0A[\x20\x09]{0,16})"


def _first_line(message: str) -> str:
    return message.strip().split("\n")[0][:300]


class GrammarMatcher:
    """One request's position in its grammar."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self.eos_token_ids = eos_token_ids

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"the grammar cannot go on: {_first_line(self._matcher.get_error())}"

    def advance(self, tokens: list[int]) -> None:
        # A matcher that is complete allows an end token, but fails if it is given one.
        self._matcher.consume_tokens([token for token in tokens if token not in self.eos_token_ids])

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar allows."""
        end = next(
            (i for i, token in enumerate(drafts) if token in self.eos_token_ids), len(drafts)
        )
        return drafts[: self._matcher.validate_tokens(drafts[:end])]

    def states(self, drafts: Sequence[int]) -> list[LLMatcher]:
        """The current state, and the state after each draft.

        Drafts are consumed by copies, since one that breaks a matcher must not fail the request.
        """
        states = [self._matcher]
        for token in drafts:
            states.append(states[-1].deep_copy())
            states[-1].consume_token(token)
        return states


@cache
def _thread_pool() -> LLExecutor:
    return LLExecutor(min(usable_cores(), _MAX_THREADS))


def fill_masks(states: list[tuple[LLMatcher, int]], masks: np.ndarray) -> None:
    """For each (state, row), writes the bitmask of the allowed tokens into that row of `masks`."""
    if len(states) >= _MIN_PARALLEL_MASKS:
        fill_next_token_bitmask_par(_thread_pool(), states, masks)
    else:
        for state, row in states:
            fill_next_token_bitmask(state, masks, row)


class GrammarCompiler:
    """An LRU cache of compiled grammars. A control call fills it, so that no step compiles."""

    def __init__(self, tokenizer: bytes, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._indexed_tokenizer: LLTokenizer | None = None
        self.compile = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar, generated: list[int]) -> GrammarMatcher:
        """A new matcher that has consumed the tokens which a resumed request already has."""
        matcher = GrammarMatcher(self.compile(grammar).deep_copy(), self._tokenizer().eos_tokens)
        matcher.advance(generated)
        return matcher

    def index_vocabulary(self) -> None:
        """Does the first grammar's set-up early. It holds the GIL for tenths of a second."""
        with suppress(InvalidRequest):
            self._tokenizer()

    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._indexed_tokenizer is None:
                try:
                    self._indexed_tokenizer = LLTokenizer(
                        self._tokenizer_json.decode(), self._vocab_size, self._eos_token_ids or None
                    )
                except ValueError as error:
                    raise InvalidRequest(
                        f"`grammar` cannot be used with this tokenizer: {_first_line(str(error))}",
                        field="grammar",
                    ) from None
            return self._indexed_tokenizer

    def _compile(self, grammar: Grammar) -> LLMatcher:
        tokenizer = self._tokenizer()
        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(tokenizer, _to_llguidance(grammar), log_level=0, limits=limits)
            problem = matcher.get_error()
            if not problem:
                matcher.compute_bitmask()  # some errors appear only with the first mask
                dead_end = "NoExtension" in matcher.get_error()
                problem = "no text satisfies it" if dead_end else matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            problem = " ".join(problem.split())[:300]
            raise InvalidRequest(f"`grammar` is not valid: {problem}", field="grammar")
        return matcher


def _to_llguidance(grammar: Grammar) -> str:
    match grammar.kind:
        case GrammarKind.JSON_SCHEMA:
            return LLMatcher.grammar_from_json_schema(
                grammar.text, overrides={"whitespace_pattern": _JSON_WHITESPACE}
            )
        case GrammarKind.REGEX:
            return LLMatcher.grammar_from_regex(grammar.text)
        case GrammarKind.LARK:
            return LLMatcher.grammar_from_lark(grammar.text)
