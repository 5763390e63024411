"""Constrained decoding with llguidance: compiling grammars, and each request's token masks."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.protocol.turn_grammar import ANSWER, CALL_OPENED, TurnGrammar
from tgi_py.shard.sampling.thinking_budget import BudgetTracker
from tgi_py.system.memory import usable_cores

_MAX_CACHED_GRAMMARS = 256
_MIN_PARALLEL_MASKS = 4  # fewer are not worth waking other threads for
_MAX_THREADS = 8
# Whitespace is bounded, or a model that favours newlines would never close its object.
_JSON_WHITESPACE = r"(\x20|\x0A[\x20\x09]{0,16})"


def _first_line(message: str) -> str:
    return message.strip().split("\n")[0][:300]


# A position in a grammar: a matcher for each of its alternatives that the output still fits.
State = list[LLMatcher]


class GrammarMatcher:
    """One request's position in its grammar."""

    def __init__(
        self, state: State, eos_token_ids: Sequence[int], budget: BudgetTracker | None = None
    ) -> None:
        self._state = state
        self.eos_token_ids = eos_token_ids
        self._budget = budget

    @property
    def error(self) -> str | None:
        if not all(matcher.is_error() for matcher in self._state):
            return None
        return f"the grammar cannot go on: {_first_line(self._state[0].get_error())}"

    def advance(self, tokens: list[int]) -> None:
        # A matcher that is complete allows an end token, but fails if it is given one.
        for token in (token for token in tokens if token not in self.eos_token_ids):
            self._state = _consume(self._state, token)
            if self._budget:
                self._budget.advance(self._state[0])

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar allows, in each of its alternatives."""
        end = next(
            (i for i, token in enumerate(drafts) if token in self.eos_token_ids), len(drafts)
        )
        if self._budget:
            end = self._budget.max_drafts(end)
        return drafts[: min(matcher.validate_tokens(drafts[:end]) for matcher in self._state)]

    def states(self, drafts: Sequence[int]) -> list[State]:
        """The current state, and the state after each draft.

        Drafts are consumed by copies, since one that breaks a matcher must not fail the request.
        """
        if self._budget and (forced := self._budget.forced_token()):
            return [forced]
        states = [self._state]
        for token in drafts:
            states.append(_consume([matcher.deep_copy() for matcher in states[-1]], token))
        return states


def _consume(state: State, token: int) -> State:
    """Drops the alternatives that refuse the token, unless all do."""
    state = [matcher for matcher in state if matcher.consume_token(token)] or state
    # A loose format, such as any object, also fits a JSON call whose arguments break their schema.
    return state[:1] if len(state) > 1 and state[0].get_capture(CALL_OPENED) else state


@cache
def _thread_pool() -> LLExecutor:
    return LLExecutor(min(usable_cores(), _MAX_THREADS))


def fill_masks(states: list[tuple[State, int]], masks: np.ndarray) -> None:
    """For each (state, row), writes the bitmask of the allowed tokens into that row of `masks`."""
    firsts = [(state[0], row) for state, row in states]
    if len(firsts) >= _MIN_PARALLEL_MASKS:
        fill_next_token_bitmask_par(_thread_pool(), firsts, masks)
    else:
        for matcher, row in firsts:
            fill_next_token_bitmask(matcher, masks, row)
    for state, row in states:
        for matcher in state[1:]:
            masks[row] |= np.frombuffer(matcher.compute_bitmask(), np.int32)


class GrammarCompiler:
    """An LRU cache of compiled grammars. A control call fills it, so that no step compiles."""

    def __init__(self, tokenizer: bytes, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._indexed_tokenizer: LLTokenizer | None = None
        self._compile_one = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar) -> State:
        """The grammar's first state, which the caller must not advance. Raises `InvalidRequest`."""
        if grammar.kind is not GrammarKind.TURN:
            return [self._compile_one(grammar, None)]
        turn = TurnGrammar.from_grammar(grammar)
        alternatives = ((turn.with_calls, None), (turn.with_answer, turn.answer))
        return [
            self._compile_one(Grammar(GrammarKind.LARK, text), answer)
            for text, answer in alternatives
            if text
        ]

    def matcher(self, grammar: Grammar, generated: list[int]) -> GrammarMatcher:
        """A new matcher that has consumed the tokens which a resumed request already has."""
        state = [matcher.deep_copy() for matcher in self.compile(grammar)]
        budget = grammar.kind is GrammarKind.TURN and TurnGrammar.from_grammar(grammar).budget
        tracker = BudgetTracker(budget, state[0], self._only_token) if budget else None
        matcher = GrammarMatcher(state, self._tokenizer().eos_tokens, tracker)
        matcher.advance(generated)
        return matcher

    def index_vocabulary(self) -> None:
        """Does the first grammar's set-up early. It holds the GIL for tenths of a second."""
        with suppress(InvalidRequest):
            self._tokenizer()

    def _only_token(self, token: int) -> State:
        return [
            self._compile_one(Grammar(GrammarKind.LARK, f"start: <[{token}]>"), None).deep_copy()
        ]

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

    def _compile(self, grammar: Grammar, answer: Grammar | None) -> LLMatcher:
        tokenizer = self._tokenizer()
        try:
            limits = LLParserLimits(verbose_errors=False)
            source = _with_answer(grammar.text, answer) if answer else _to_llguidance(grammar)
            matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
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
        case _:
            return LLMatcher.grammar_from_lark(grammar.text)


def _with_answer(lark: str, answer: Grammar) -> str:
    """A Lark grammar, with another that it refers to as `@answer`."""
    if answer.kind is GrammarKind.LARK:
        inner = {"lark_grammar": answer.text}
    else:
        [inner] = json.loads(_to_llguidance(answer))["grammars"]
    return json.dumps({"grammars": [{"lark_grammar": lark}, inner | {"name": ANSWER}]})
