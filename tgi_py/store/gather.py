"""Runs checks concurrently, so that one start reports all of their faults."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from tgi_py.errors import Fault, Faults
from tgi_py.store.sources.ranged_reads import CONNECTIONS
from tgi_py.system.tasks import gather_or_cancel

T = TypeVar("T")


async def gather_faults(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs every job to its end, a few at a time, and raises all their faults together."""
    semaphore, faults, queued = asyncio.Semaphore(CONNECTIONS), list[Fault](), list(jobs)

    async def run(job: Coroutine[Any, Any, T]) -> list[T]:
        async with semaphore:
            try:
                return [await job]
            except Fault as fault:
                faults.extend(each_fault(fault))
                return []

    try:
        results = await gather_or_cancel(map(run, queued))
    finally:
        for job in queued:
            job.close()
    if faults:
        distinct = {str(fault): fault for fault in faults}  # a refusal is the same for every file
        raise Faults(sorted(distinct.values(), key=str))
    return [value for result in results for value in result]


def each_fault(fault: Fault) -> tuple[Fault, ...]:
    """The members of a `Faults`, or the one fault."""
    return fault.faults if isinstance(fault, Faults) else (fault,)
