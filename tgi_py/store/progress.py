"""A bar on a terminal, and a line now and then anywhere else."""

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
    title: str
    total: int
    done: int = 0


@asynccontextmanager
async def show_progress(
    meter: ProgressCounter, settings: Settings
) -> AsyncIterator[ProgressCounter]:
    """Work that ends at once shows nothing."""
    show = _bar if sys.stderr.isatty() and not settings.json_output else _lines
    task = asyncio.create_task(show(meter))
    try:
        yield meter
    finally:
        await cancel_and_wait([task])


async def _lines(meter: ProgressCounter) -> None:
    began, before = time.monotonic(), meter.done
    while True:
        await asyncio.sleep(LINE_SECONDS)
        rate = (meter.done - before) / (time.monotonic() - began)
        left = f", {(meter.total - meter.done) / rate:.0f} s left" if rate else ""
        done, total = format_bytes(meter.done), format_bytes(meter.total)
        log.info("%s: %s of %s, %s/s%s", meter.title, done, total, format_bytes(rate), left)


async def _bar(meter: ProgressCounter) -> None:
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
        row = bar.add_task(meter.title, total=meter.total)
        while True:
            bar.update(row, completed=meter.done)
            await asyncio.sleep(_BAR_SECONDS)
