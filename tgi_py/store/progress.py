"""Shows progress: a bar on a terminal, and otherwise a periodic log line."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tgi_py.settings import Settings
from tgi_py.store.files import format_bytes
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)

LINE_SECONDS = 5.0
_BAR_SECONDS = 0.25


@dataclass
class ProgressCounter:
    """The bytes that a job has done, out of its total."""

    title: str
    total: int
    done: int = 0


@asynccontextmanager
async def show_progress(
    counter: ProgressCounter, settings: Settings
) -> AsyncIterator[ProgressCounter]:
    """Displays `counter` while the block runs. A block that ends quickly shows nothing."""
    show = _draw_bar if sys.stderr.isatty() and not settings.json_output else _log_periodically
    task = asyncio.create_task(show(counter))
    try:
        yield counter
    finally:
        await cancel_and_wait([task])


async def _log_periodically(counter: ProgressCounter) -> None:
    start, done_at_start = time.monotonic(), counter.done
    while True:
        await asyncio.sleep(LINE_SECONDS)
        rate = (counter.done - done_at_start) / (time.monotonic() - start)
        left = f", {(counter.total - counter.done) / rate:.0f} s left" if rate else ""
        done, total = format_bytes(counter.done), format_bytes(counter.total)
        log.info("%s: %s of %s, %s/s%s", counter.title, done, total, format_bytes(rate), left)


async def _draw_bar(counter: ProgressCounter) -> None:
    await asyncio.sleep(_BAR_SECONDS)
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task(counter.title, total=counter.total)
        while True:
            bar.update(row, completed=counter.done)
            await asyncio.sleep(_BAR_SECONDS)
