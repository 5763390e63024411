"""Ranged reads that retry when a connection is cut, stalls or slows to a trickle."""

import asyncio
import logging
import math
import os
import random
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from tgi_py.store.errors import ReadFailed
from tgi_py.store.files import RepoFile, Source, Throttled, TransientError
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)

PART_BYTES = 8 << 20
CONNECTIONS = 8
MAX_ATTEMPTS = 6  # in a row with no progress
FIRST_BACKOFF_SECONDS = 0.25
STALL_SECONDS = 20.0
_PROGRESS_BYTES = 64 << 10  # less than this within the stall time counts as a stall


def stall_seconds() -> float:
    """How long a read may make no progress before it is retried."""
    with suppress(KeyError, ValueError):
        seconds = float(os.environ["HF_HUB_DOWNLOAD_TIMEOUT"])
        if 0 < seconds < math.inf:
            return seconds
    return STALL_SECONDS


def backoff_seconds(failures: int) -> float:
    """How long to wait after this many failures in a row."""
    return FIRST_BACKOFF_SECONDS * 2.0 ** (failures - 1) * random.uniform(0.5, 1.5)


def split_range(start: int, end: int, step: int = PART_BYTES) -> list[tuple[int, int]]:
    return [(at, min(at + step, end)) for at in range(start, end, step)]


async def read_range(source: Source, file: RepoFile, start: int, end: int) -> bytearray:
    data = bytearray(end - start)
    await read_range_into(source, file, start, memoryview(data))
    return data


async def read_range_into(source: Source, file: RepoFile, start: int, out: memoryview) -> None:
    """Reads `len(out)` bytes, with backoff. Each retry continues where the last attempt stopped."""
    loop, timeout_seconds = asyncio.get_running_loop(), stall_seconds()
    done = last_progress = failures = 0
    while done < len(out):
        try:
            chunks = source.read(file, start + done, start + len(out))
            async with asyncio.timeout(timeout_seconds) as deadline, aclosing(chunks):
                async for chunk in chunks:
                    count = min(len(chunk), len(out) - done)
                    out[done : done + count] = memoryview(chunk)[:count]
                    done += count
                    if done - last_progress >= _PROGRESS_BYTES:
                        last_progress, failures = done, 0
                        deadline.reschedule(loop.time() + timeout_seconds)
            reason = "the data ended early"
        except Throttled as throttled:
            await asyncio.sleep(throttled.seconds)
            continue
        except TransientError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"it stalled for {timeout_seconds:g} s"
        if done == len(out):
            return
        failures += 1
        if failures == MAX_ATTEMPTS:
            raise ReadFailed(
                f"Reading {source.where(file.key)} failed {MAX_ATTEMPTS} times at byte "
                f"{start + done:,} ({reason})",
                "check the network or the mount and start again; a download resumes",
            )
        log.debug("Reading %s again: %s", file.name, reason)
        await asyncio.sleep(backoff_seconds(failures))


async def read_in_order(source: Source, file: RepoFile) -> AsyncGenerator[bytearray, None]:
    """Yields a whole file part by part, reading a few parts ahead."""
    in_flight: deque[asyncio.Task[bytearray]] = deque()
    try:
        for start, end in split_range(0, file.size):
            in_flight.append(asyncio.create_task(read_range(source, file, start, end)))
            if len(in_flight) == CONNECTIONS:
                yield await in_flight.popleft()
        while in_flight:
            yield await in_flight.popleft()
    finally:
        await cancel_and_wait(in_flight)
