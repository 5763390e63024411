"""Compiles a grammar in this process, with no bound on what that takes."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tgi_py.errors import InvalidRequest, first_line
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.protocol.turn_grammar import ANSWER, ThinkingBudget, TurnGrammar
from tgi_py.shard.grammars.matcher import GrammarMatcher, State
from tgi_py.shard.grammars.thinking_budget import BudgetTracker

# Whitespace is bounded, or a model that favours newlines would never close its object.
_JSON_WHITESPACE = r"(\x20|\x0A[\x20\x09]{0,16})"


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    """All that a request needs of its grammar, so that no step compiles anything."""

    first_state: State  # never advanced: requests take copies
    eos_token_ids: Sequence[int]
    budget: ThinkingBudget | None = None
    # For each of the budget's closing tokens, the matcher that allows it alone.
    only_token: dict[int, LLMatcher] = field(default_factory=dict)

    def matcher(self, generated: list[int]) -> GrammarMatcher:
        """A new matcher that has consumed the tokens which a resumed request already has."""
        state = [matcher.deep_copy() for matcher in self.first_state]
        tracker = BudgetTracker(self.budget, state[0], self._only) if self.budget else None
        matcher = GrammarMatcher(state, self.eos_token_ids, tracker)
        matcher.advance(generated)
        return matcher

    def _only(self, token: int) -> State:
        return [self.only_token[token].deep_copy()]


class GrammarCompiler:
    """Compiles grammars for one tokenizer, on any thread."""

    def __init__(self, tokenizer: bytes, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._indexed_tokenizer: LLTokenizer | None = None

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises `InvalidRequest`."""
        eos_token_ids = self._tokenizer().eos_tokens
        if grammar.kind is not GrammarKind.TURN:
            return CompiledGrammar([self._compile(grammar)], eos_token_ids)
        turn = TurnGrammar.from_grammar(grammar)
        state = [
            self._compile(Grammar(GrammarKind.LARK, text), answer)
            for text, answer in ((turn.with_calls, None), (turn.with_answer, turn.answer))
            if text
        ]
        only_token = {
            token: self._compile(Grammar(GrammarKind.LARK, f"start: <[{token}]>"))
            for token in (turn.budget.closing_tokens if turn.budget else ())
        }
        return CompiledGrammar(state, eos_token_ids, turn.budget, only_token)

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
                        f"`grammar` cannot be used with this tokenizer: {first_line(error)}",
                        field="grammar",
                    ) from None
            return self._indexed_tokenizer

    def _compile(self, grammar: Grammar, answer: Grammar | None = None) -> LLMatcher:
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
