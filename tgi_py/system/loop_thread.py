"""An event loop on a thread of its own, for async code that also makes blocking calls."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """Runs coroutines for callers on another loop."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._tasks: set[asyncio.Task[Any] | None] = set()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Awaits `function(*args)` on the thread. Cancelling this cancels it, without waiting."""

        async def call() -> T:
            self._tasks.add(task := asyncio.current_task())
            try:
                return await function(*args)
            finally:
                self._tasks.discard(task)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._loop))

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Calls `function(*args)` on the thread, before any later `run` begins."""
        self._loop.call_soon_threadsafe(function, *args)

    async def aclose(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Waits for the calls that are still unwinding, runs `clean_up`, and ends the thread."""

        async def finish() -> None:
            others = filter(None, self._tasks - {asyncio.current_task()})
            await asyncio.gather(*others, return_exceptions=True)
            await clean_up()

        if not self._is_closed:
            self._is_closed = True
            try:
                await self.run(finish)
            finally:
                self.call_soon(self._closing.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
