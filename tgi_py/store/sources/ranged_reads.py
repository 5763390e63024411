"""Ranged reads that outlast cut, stalled and dripping connections."""

import asyncio
import logging
import math
import os
import random
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from tgi_py.errors import Fault, Faults
from tgi_py.store.files import RepoFile, Source, TransientError
from tgi_py.system.tasks import cancel_and_wait, gather_or_cancel

log = logging.getLogger(__name__)
T = TypeVar("T")

PART_BYTES = 8 << 20
CONNECTIONS = 8
TRIES = 6  # in a row with no progress
FIRST_PAUSE = 0.25
STALL_SECONDS = 20.0
_PROGRESS_BYTES = 64 << 10  # less than this within the stall time is a drip, not progress


def stall_seconds() -> float:
    with suppress(KeyError, ValueError):
        seconds = float(os.environ["HF_HUB_DOWNLOAD_TIMEOUT"])
        if 0 < seconds < math.inf:
            return seconds
    return STALL_SECONDS


def is_valid_header_value(credential: str) -> bool:
    """HTTP clients refuse any other in a way that looks like a network failure."""
    return credential.isascii() and credential.isprintable()


def split_range(start: int, end: int, step: int = PART_BYTES) -> list[tuple[int, int]]:
    return [(at, min(at + step, end)) for at in range(start, end, step)]


async def read_range(origin: Source, file: RepoFile, start: int, end: int) -> bytearray:
    data = bytearray(end - start)
    await fill(origin, file, start, memoryview(data))
    return data


async def fill(origin: Source, file: RepoFile, start: int, out: memoryview) -> None:
    """Reads `len(out)` bytes. Each try goes on from where the last one stopped."""
    loop, patience = asyncio.get_running_loop(), stall_seconds()
    done = marked = failures = 0
    while done < len(out):
        try:
            chunks = origin.read(file, start + done, start + len(out))
            async with asyncio.timeout(patience) as deadline, aclosing(chunks):
                async for chunk in chunks:
                    count = min(len(chunk), len(out) - done)
                    out[done : done + count] = memoryview(chunk)[:count]
                    done += count
                    if done - marked >= _PROGRESS_BYTES:
                        marked, failures = done, 0
                        deadline.reschedule(loop.time() + patience)
            reason = "the data ended early"
        except TransientError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"it stalled for {patience:g} s"
        if done == len(out):
            return
        failures += 1
        if failures == TRIES:
            raise Fault(
                "read-failed",
                f"Reading {origin.where(file.key)} failed {TRIES} times at byte "
                f"{start + done:,} ({reason})",
                "check the network or the mount and start again; a download resumes",
            )
        log.debug("Reading %s again: %s", file.name, reason)
        await asyncio.sleep(FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.5, 1.5))


async def in_order(origin: Source, file: RepoFile) -> AsyncGenerator[bytearray, None]:
    """A whole file, part by part, with a few parts read ahead."""
    ahead: deque[asyncio.Task[bytearray]] = deque()
    try:
        for start, end in split_range(0, file.size):
            ahead.append(asyncio.create_task(read_range(origin, file, start, end)))
            if len(ahead) == CONNECTIONS:
                yield await ahead.popleft()
        while ahead:
            yield await ahead.popleft()
    finally:
        await cancel_and_wait(ahead)


async def gather_faults(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs a few at a time, all to their end, and raises all their faults at once."""
    turns, faults, queued = asyncio.Semaphore(CONNECTIONS), list[Fault](), list(jobs)

    async def run(job: Coroutine[Any, Any, T]) -> list[T]:
        async with turns:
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
        raise Faults(sorted(faults, key=str))
    return [value for result in results for value in result]


def each_fault(fault: Fault) -> tuple[Fault, ...]:
    return fault.faults if isinstance(fault, Faults) else (fault,)
