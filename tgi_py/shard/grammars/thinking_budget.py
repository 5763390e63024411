"""Ends a model's reasoning once it has used its budget of tokens."""

from collections.abc import Callable

from llguidance import LLMatcher

from tgi_py.protocol.turn_grammar import REASONING_CLOSED, REASONING_OPENED, ThinkingBudget


class BudgetTracker:
    """Counts one request's reasoning tokens, and then forces those of the closing marker.

    The turn's grammar says where reasoning starts and ends, by its captures. `only_token` gives the
    matchers that allow one token alone.
    """

    def __init__(
        self,
        budget: ThinkingBudget,
        matcher: LLMatcher,
        only_token: Callable[[int], list[LLMatcher]],
    ) -> None:
        self._closing_tokens = list(budget.closing_tokens)
        self._only_token = only_token
        self._num_left = budget.num_tokens
        self._is_open = budget.already_open
        self._is_closed = False
        self._to_force: list[int] = []
        self._force_if_spent(matcher)

    def advance(self, matcher: LLMatcher) -> None:
        """Counts the token that `matcher` has just consumed."""
        if self._is_closed:
            return
        if not self._is_open:
            self._is_open = matcher.get_capture(REASONING_OPENED) is not None
        else:
            self._num_left -= 1
            del self._to_force[:1]
            self._is_closed = matcher.get_capture(REASONING_CLOSED) is not None
        self._force_if_spent(matcher)

    def forced_token(self) -> list[LLMatcher] | None:
        return self._only_token(self._to_force[0]) if self._to_force else None

    def max_drafts(self, proposed: int) -> int:
        """Drafts stop short of the budget's end, so that they change no token."""
        return proposed if self._is_closed else max(min(proposed, self._num_left - 1), 0)

    def _force_if_spent(self, matcher: LLMatcher) -> None:
        closing = self._closing_tokens
        if self._is_closed:
            self._to_force = []
        elif self._is_open and self._num_left <= 0 and not self._to_force:
            # The grammar refuses the marker in the middle of a character, which may then be ended.
            self._to_force = list(closing) * (matcher.validate_tokens(closing) == len(closing))
