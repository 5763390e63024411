"""Ways to wait for several things that leave no task behind."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def run_with_watchdogs(work: Awaitable[T], *guards: Awaitable[Any]) -> T:
    """The result of `work`, unless a guard raises first. A guard may also just end."""
    tasks = [asyncio.ensure_future(each) for each in (work, *guards)]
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


async def gather_or_cancel(works: Iterable[Awaitable[T]]) -> list[T]:
    """All the results in order. The first error cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
