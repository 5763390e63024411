"""Shows how many requests are done: as a bar on a terminal, and in the log elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_LOG_SECONDS = 10.0

Advance = Callable[[int], None]  # counts one finished request, with the tokens that it generated


@contextmanager
def request_progress(total: int, bar: bool = True) -> Iterator[Advance]:
    """Without `bar`, a terminal gets log lines too."""
    with (_bar if bar and sys.stderr and sys.stderr.isatty() else _log_lines)(total) as show:
        began, done, tokens = time.monotonic(), 0, 0

        def advance(generated: int) -> None:
            nonlocal done, tokens
            done, tokens = done + 1, tokens + generated
            count, unit = (tokens, "tokens") if tokens else (done, "requests")
            show(done, f"{count / max(time.monotonic() - began, 1e-3):,.0f} {unit}/s")

        yield advance


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int, str], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("Running"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # The caller's own prints must stay on standard output, which may be a file.
    with progress.Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, rate: bar.update(task, completed=done, description=rate)


@contextmanager
def _log_lines(total: int) -> Iterator[Callable[[int, str], None]]:
    logged_at = time.monotonic()

    def show(done: int, rate: str) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= _LOG_SECONDS:
            logged_at = time.monotonic()
            log.info("%d of %d requests done, %s", done, total, rate)

    yield show
