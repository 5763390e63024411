"""Runs work on a caller's input off the event loop: bounded, and only while the caller waits.

Work goes to one of three lanes, each with threads of its own, so that a usual request never waits
behind huge inputs, nor behind callers who have no key.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

from tgi_py.errors import InvalidRequest, Overloaded

T = TypeVar("T")

LARGE_SIZE = 1 << 17  # larger work takes tenths of a second, and memory in proportion
MAX_CPU_SECONDS = 20.0  # of one function
_USUAL_CPU_SECONDS = 0.25
_INLINE_SIZE = 1024
_KEYLESS_CPU_SECONDS = 2.0
_KEYLESS_CORE_SHARE = 0.1
_KEYLESS_BURST_SECONDS = 1.0

# Set by a transport, for a request that lacks the server's key.
keyless: ContextVar[bool] = ContextVar("keyless", default=False)


class _Abandoned(BaseException):
    """Unwinds work whose caller has left. No `except Exception` in that work can stop it."""


class _TooSlow(BaseException):
    """Unwinds work that has used its CPU time."""


class _Job:
    """One call of `offload`, as its thread sees it."""

    def __init__(self) -> None:
        self.abandoned = False
        self.deadline = 0.0  # on the thread's CPU clock


class _Running(threading.local):
    job: _Job | None = None


class _CpuAllowance:
    """A token bucket of CPU seconds. Work is charged once it is done, so it can go into debt."""

    def __init__(self, core_share: float, burst_seconds: float) -> None:
        self._core_share, self._burst_seconds = core_share, burst_seconds
        self._seconds, self._updated_at = burst_seconds, time.monotonic()
        self._lock = threading.Lock()

    def spend(self, seconds: float) -> bool:
        """Returns whether any is left."""
        with self._lock:
            now = time.monotonic()
            earned = (now - self._updated_at) * self._core_share
            self._seconds = min(self._seconds + earned, self._burst_seconds) - seconds
            self._updated_at = now
            return self._seconds > 0


_running = _Running()
_usual_lane = ThreadPoolExecutor(4, "offload")
_large_lane = ThreadPoolExecutor(1, "offload-large")
_keyless_lane = ThreadPoolExecutor(1, "offload-keyless")
_keyless_allowance = _CpuAllowance(_KEYLESS_CORE_SHARE, _KEYLESS_BURST_SECONDS)


async def offload(
    function: Callable[[], T], *, size: int | None, lane: ThreadPoolExecutor | None = None
) -> T:
    """Calls `function` on a thread, in the caller's context. Raises `Overloaded` if keyless.

    `size` is the work, as the number of characters that take as long to tokenize (about a
    microsecond each). With None, it is taken for usual work, and if it proves slow it is stopped at
    a `checkpoint` and called again in the large lane. `lane` is for a kind of work that is both
    large and usual, and would fill either of those two.

    If the caller is cancelled, a function that has not started never does, and one that runs ends
    at its next `checkpoint`.
    """
    if keyless.get():
        return await _run(partial(_charged, function), _keyless_lane, _KEYLESS_CPU_SECONDS)
    if size is None:
        with suppress(_TooSlow):
            return await _run(function, _usual_lane, _USUAL_CPU_SECONDS, may_retry=True)
    is_large = size is None or size > LARGE_SIZE
    return await _run(function, lane or (_large_lane if is_large else _usual_lane), MAX_CPU_SECONDS)


async def offload_if_large(function: Callable[[], T], *, size: int) -> T:
    """As `offload`, except that work which costs less than a hop to a thread runs here."""
    return function() if size <= _INLINE_SIZE else await offload(function, size=size)


async def _run(
    function: Callable[[], T], lane: ThreadPoolExecutor, seconds: float, may_retry: bool = False
) -> T:
    job = _Job()

    def run() -> T:
        _running.job, job.deadline = job, time.thread_time() + seconds
        try:
            return function()
        finally:
            _running.job = None

    try:
        return await asyncio.get_running_loop().run_in_executor(lane, copy_context().run, run)
    except _TooSlow:
        if may_retry:
            raise
        raise InvalidRequest(f"the request takes over {seconds:g} s to prepare") from None
    finally:
        job.abandoned = True


def _charged(function: Callable[[], T]) -> T:
    """Charges keyless work by the wall clock, since native code may use other threads."""
    check_keyless_allowance()
    started_at = time.monotonic()
    try:
        return function()
    finally:
        _keyless_allowance.spend(time.monotonic() - started_at)


def checkpoint() -> None:
    """Ends offloaded work whose caller has left, or that has used its CPU time.

    Call it between the pieces of any long loop. It takes under a microsecond, and does nothing
    outside `offload`.
    """
    if job := _running.job:
        if job.abandoned:
            raise _Abandoned
        if time.thread_time() > job.deadline:
            raise _TooSlow


def check_keyless_allowance() -> None:
    """Raises `Overloaded` while callers without a key have used up their share of a core."""
    if not _keyless_allowance.spend(0):
        raise Overloaded("Callers without a key have used their share of the server: send the key")
