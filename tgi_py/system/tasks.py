"""Ways to wait for several things that leave no task behind."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def guarded(work: Awaitable[T], *guards: Awaitable[Any]) -> T:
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
        await cancel(tasks)


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """All the results in order. The first error cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
