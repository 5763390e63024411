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
from bench.soak.churn import MAX_CONCURRENT_REQUESTS, NUM_KILLS, Churn
from bench.soak.workload import make_model
from tests.support.caps import MIB
from tests.support.server import Server, serve
from tgi_py.cli.bench.report import Table
from tgi_py.settings.settings import DEFAULT_MODEL

MAX_GROWTH = 1.05  # of memory and open files, from the run's third quarter to its last
MAX_SANDBOX_MIB = 1024  # two compiles at their cap, the idle grammars, and the parent process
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
            churn = Churn(server, KEY, log)
            uvloop.run(churn.run(options.seconds))
            returned, metrics = churn.all_blocks_freed(), server.metrics()
    print("Completed:", dict(churn.completed_kinds))
    print("Hostile callers:", dict(sorted(churn.hostile_outcomes.items())))
    counts, sandboxes = churn.counts, max(each.sandboxes for each in churn.samples) // MIB
    completed, restarts = counts["completed"], int(metrics["tgi_shard_restart_count"])

    def growth(name: str, field: str, unit: int) -> Row:
        before, after = (level / unit for level in churn.late_levels(field))
        limit = MAX_GROWTH * before
        return name, f"{before:.0f} to {after:.0f}", f"{limit:.0f}", after <= limit

    return [
        ("Requests completed", completed, "some", completed > 0),
        ("Requests lost", counts["lost"], 0, not counts["lost"]),
        ("Answers that were wrong", counts["wrong"], 0, not counts["wrong"]),
        ("Requests refused with 429", counts["refused"], "some", counts["refused"] > 0),
        ("Requests cancelled", counts["cancelled"], "some", counts["cancelled"] > 0),
        ("Shards killed", counts["kills"], NUM_KILLS, counts["kills"] >= NUM_KILLS),
        ("Shards restarted", restarts, counts["kills"], restarts <= counts["kills"]),
        growth("The front's MiB", "front", MIB),
        growth("The shard's MiB", "shard", MIB),
        growth("The front's open files", "open_files", 1),
        ("The sandboxes' peak MiB", sandboxes, MAX_SANDBOX_MIB, sandboxes <= MAX_SANDBOX_MIB),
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
    parser.add_argument("--seconds", type=float, default=600, help="of the churn")
    parser.add_argument("--rounds", type=int, default=5, help="of the stream")
    options = parser.parse_args()
    rows = [
        row for name in ([options.only] if options.only else parts) for row in parts[name](options)
    ]
    table = Table(["Soak".ljust(28), "Measured".ljust(10), "Needed", "Met"])
    for name, measured, needed, met in rows:
        table.add([name, measured, needed, "yes" if met else "NO"])
    sys.exit(not all(met for *_, met in rows))


if __name__ == "__main__":
    main()
