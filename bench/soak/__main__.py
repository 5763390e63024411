"""Runs the soak test, and exits with status 1 if a check fails."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import uvloop

from bench.soak import stream_speed
from bench.soak.churn import MAX_CONCURRENT_REQUESTS, MIN_KILLS, Churn
from bench.soak.workload import make_model
from tests.support.server import Server, serve
from tgi_py.cli.bench.report import Table
from tgi_py.settings.settings import DEFAULT_MODEL

MAX_GROWTH = 1.1  # of memory and open files, from the run's first half to its last quarter
MIN_SPEED_KEPT = 0.7
KEY = {"Authorization": "Bearer soak"}

Row = tuple[str, Any, Any, bool]  # the check, what was measured, what is needed, and the verdict


@contextmanager
def serve_with_unread_log(model: str | Path, *flags: object) -> Iterator[tuple[Server, BinaryIO]]:
    """The server writes its log to a pipe, whose other end comes with it."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder, "log"))
        redirect = ("sh", "-c", 'exec "$@" >"$0" 2>&1', str(pipe))
        flags += ("--device", "cpu", "--mode", "openai", "--api-key", "soak")
        with (
            open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as log,
            serve(model, *flags, prefix=redirect) as server,
        ):
            yield server, log


def run_churn(options: argparse.Namespace) -> list[Row]:
    limit = ("--max-concurrent-requests", MAX_CONCURRENT_REQUESTS)
    with tempfile.TemporaryDirectory() as folder:
        model = options.model_id or make_model(Path(folder))
        with serve_with_unread_log(model, *limit) as (server, log):
            churn = Churn(server, KEY, log, options.requests)
            uvloop.run(churn.run(options.kill_seconds, options.most_seconds))
            returned, metrics = churn.all_blocks_freed(), server.metrics()
    print("Completed:", dict(churn.completed_kinds))
    print("Hostile callers:", dict(sorted(churn.hostile_outcomes.items())))
    counts, memory, files = churn.counts, churn.growth(0), churn.growth(1)
    completed, restarts = counts["completed"], int(metrics["tgi_shard_restart_count"])
    return [
        ("Requests completed", completed, options.requests, completed >= options.requests),
        ("Requests lost", counts["lost"], 0, not counts["lost"]),
        ("Answers that were wrong", counts["wrong"], 0, not counts["wrong"]),
        ("Requests refused with 429", counts["refused"], "some", counts["refused"] > 0),
        ("Requests cancelled", counts["cancelled"], "some", counts["cancelled"] > 0),
        ("Shards killed", counts["kills"], MIN_KILLS, counts["kills"] >= MIN_KILLS),
        ("Shards restarted", restarts, counts["kills"], restarts <= counts["kills"]),
        ("Peak memory, late over early", f"{memory:.2f}", MAX_GROWTH, memory <= MAX_GROWTH),
        ("Open files, late over early", f"{files:.2f}", MAX_GROWTH, files <= MAX_GROWTH),
        ("Tracebacks in the log", counts["tracebacks"], 0, not counts["tracebacks"]),
        ("Every block returned", returned, True, returned),
    ]


def run_stream(options: argparse.Namespace) -> list[Row]:
    with serve_with_unread_log(options.model_id or DEFAULT_MODEL, "--speculate", 0) as (server, _):
        kept = uvloop.run(stream_speed.share_kept(server, KEY, options.rounds))
    return [("A stream's speed kept", f"{kept:.2f}", MIN_SPEED_KEPT, kept >= MIN_SPEED_KEPT)]


def main() -> None:
    parts = {"churn": run_churn, "stream": run_stream}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model-id", help="by default a tiny Qwen3.5, then the default model")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kill-seconds", type=float, default=30)
    parser.add_argument("--most-seconds", type=float, default=900)
    parser.add_argument("--rounds", type=int, default=5, help="of the stream")
    options = parser.parse_args()
    rows = [
        row for name in ([options.only] if options.only else parts) for row in parts[name](options)
    ]
    table = Table(["Soak".ljust(28), "Measured", "Needed", "Met"])
    for name, measured, needed, met in rows:
        table.add([name, measured, needed, "yes" if met else "NO"])
    sys.exit(not all(met for *_, met in rows))


if __name__ == "__main__":
    main()
