"""A request's position in its grammar, and the token masks of a step."""

import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from tgi_py.errors import first_line
from tgi_py.protocol.turn_grammar import CALL_OPENED
from tgi_py.shard.grammars.thinking_budget import BudgetTracker
from tgi_py.system.memory import usable_cores

# Every request in the batch waits for a mask. So a request earns this much CPU time with each of
# its tokens, and can save up `MASK_BURST_SECONDS`. A usual mask takes under a millisecond.
MASK_SECONDS = 0.02
MASK_BURST_SECONDS = 1.0
TOO_SLOW = f"its token masks take over {MASK_SECONDS * 1000:g} ms each, which holds up the batch"

_MIN_PARALLEL_MASKS = 4  # fewer are not worth waking other threads for
_MAX_THREADS = 8
_USUAL_MASK_SECONDS = 0.002

# A position in a grammar: a matcher for each of its alternatives that the output still fits.
State = list[LLMatcher]


class Matcher(Protocol):
    """One request's position in its grammar, in this process or in a sandbox."""

    eos_token_ids: Sequence[int]

    @property
    def problem(self) -> str | None:
        """Why it cannot go on, if it cannot."""

    def advance(self, tokens: list[int]) -> None: ...

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar is known to allow."""

    def fill(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        """masks: int32 [1 + drafts, words], a bit for each token that may come next."""


class MaskRequest(NamedTuple):
    """The masks of one row of a step: for its next token, and for the one after each draft."""

    matcher: Matcher
    drafts: Sequence[int]
    first_row: int


class GrammarMatcher:
    """The `Matcher` that runs in this process."""

    def __init__(
        self, state: State, eos_token_ids: Sequence[int], budget: BudgetTracker | None = None
    ) -> None:
        self._state = state
        self.eos_token_ids = eos_token_ids
        self._budget = budget
        self._seconds_left = MASK_BURST_SECONDS
        self.may_be_slow = False  # its next masks are then filled alone, so that they can be timed

    @property
    def problem(self) -> str | None:
        if self._seconds_left < 0:
            return TOO_SLOW
        if not all(matcher.is_error() for matcher in self._state):
            return None
        return first_line(self._state[0].get_error())

    def advance(self, tokens: list[int]) -> None:
        # A matcher that is complete allows an end token, but fails if it is given one.
        for token in (token for token in tokens if token not in self.eos_token_ids):
            self._state = _consume(self._state, token)
            if self._budget:
                self._budget.advance(self._state[0])

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        end = next(
            (i for i, token in enumerate(drafts) if token in self.eos_token_ids), len(drafts)
        )
        if self._budget:
            end = self._budget.max_drafts(end)
        return drafts[: min(matcher.validate_tokens(drafts[:end]) for matcher in self._state)]

    def fill(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        started_at = time.thread_time()  # not the wall clock: a busy machine must fail nobody
        states = self.states(drafts)
        for row, state in enumerate(states):
            fill_next_token_bitmask(state[0], masks, row)
            _add_alternatives(state, masks[row])
        seconds = time.thread_time() - started_at
        self.may_be_slow = seconds > MASK_SECONDS / 2 * len(states)
        earned = MASK_SECONDS * len(states)
        self._seconds_left = min(self._seconds_left + earned, MASK_BURST_SECONDS) - seconds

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


def fill_masks(requests: Sequence[MaskRequest], masks: np.ndarray) -> None:
    """Fills the rows of `masks` that the requests name, on several threads if there are many."""
    is_batch = sum(1 + len(request.drafts) for request in requests) >= _MIN_PARALLEL_MASKS
    batched: list[GrammarMatcher] = []
    states: list[tuple[State, int]] = []
    started_at = time.perf_counter()
    for matcher, drafts, first_row in requests:
        if is_batch and isinstance(matcher, GrammarMatcher) and not matcher.may_be_slow:
            batched.append(matcher)
            states += ((state, row) for row, state in enumerate(matcher.states(drafts), first_row))
    if states:
        firsts = [(state[0], row) for state, row in states]
        fill_next_token_bitmask_par(_thread_pool(), firsts, masks)
        for state, row in states:
            _add_alternatives(state, masks[row])
    if time.perf_counter() - started_at > MASK_SECONDS + _USUAL_MASK_SECONDS * len(states):
        for matcher in batched:
            matcher.may_be_slow = True
    done = set(batched)
    for matcher, drafts, first_row in requests:
        if matcher not in done:
            matcher.fill(drafts, masks[first_row : first_row + 1 + len(drafts)])


def _add_alternatives(state: State, mask: np.ndarray) -> None:
    for matcher in state[1:]:
        mask |= np.frombuffer(matcher.compute_bitmask(), np.int32)


def _consume(state: State, token: int) -> State:
    """Drops the alternatives that refuse the token, unless all do."""
    state = [matcher for matcher in state if matcher.consume_token(token)] or state
    # A loose format, such as any object, also fits a JSON call whose arguments break their schema.
    return state[:1] if len(state) > 1 and state[0].get_capture(CALL_OPENED) else state


@cache
def _thread_pool() -> LLExecutor:
    return LLExecutor(min(usable_cores(), _MAX_THREADS))
