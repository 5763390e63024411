"""Helpers for awaiting several asyncio tasks, none of which leaves a task running."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def run_with_watchdogs(work: Awaitable[T], *watchdogs: Awaitable[Any]) -> T:
    """Awaits `work`, unless a watchdog raises first. A watchdog that returns is ignored."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in (work, *watchdogs)]
    try:
        pending = set(tasks)
        while not tasks[0].done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        result: T = tasks[0].result()
        return result
    finally:
        await cancel_and_wait(tasks)


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other tasks."""
    tasks = [asyncio.ensure_future(work) for work in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancels the tasks and waits until they have ended, discarding their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
