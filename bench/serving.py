"""Tokens a second through HTTP on the CPU, in turns with llama.cpp."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from statistics import median
from typing import NamedTuple

from bench.peer import GGUF_TYPES, add_peer_options, ours, theirs
from bench.rounds import add_options, model_name, rounds, verdict
from bench.workloads import STREAMS, completion, crowd, one, prefill, prefill_rate
from tgi_py.cli.bench.client import Client
from tgi_py.cli.bench.report import Table

Rates = dict[str, float]  # by row

GOALS = {
    "16-bit": {"one": 1.5, "prompt": 1.5, "crowd": 2.2, "long": 1.7, "deep": 2.3},
    "int8": {"one": 1.7, "prompt": 1.8, "crowd": 2.3},
    "int4": {"one": 1.9, "prompt": 1.4, "crowd": 2.0},
}
COLUMNS = ["Weights", "Row", "tgi-py", "llama.cpp", "-fa", "Rounds", "Ratio", "Goal", "Met"]


class Workload(NamedTuple):
    rows: tuple[str, ...]
    measure: Callable[[Client, int], Awaitable[Rates]]
    slots: int
    length: int


def single_row(
    row: str, rate: Callable[[Client, int], Awaitable[float]], slots: int, length: int
) -> Workload:
    async def measure(client: Client, shrink: int) -> Rates:
        return {row: await rate(client, shrink)}

    return Workload((row,), measure, slots, length)


async def long_prompt(client: Client, shrink: int) -> Rates:
    reply = await client.stream(completion(4096, 128, shrink))
    return {"long": prefill_rate(reply), "deep": 1 / reply.seconds_per_token}


WORKLOADS = (
    single_row("one", one, 1, 1024),
    single_row("prompt", prefill, 1, 1024),
    single_row("crowd", crowd, STREAMS, 512),
    Workload(("long", "deep"), long_prompt, 1, 4608),
)


async def compare(
    options: argparse.Namespace,
    weights: str,
    work: Workload,
    client: Client,
    table: Table,
    goals: Rates,
) -> None:
    """The first round tries the peer with flash attention on and off; later ones, its better."""
    rows = [row for row in work.rows if row in options.rows and row in goals]
    if not rows:
        return
    async with AsyncExitStack() as stack:
        sides = {"ours": client}
        for flash in ("on", "off"):
            peer = theirs(options, weights, flash, work.slots, work.length)
            sides[flash] = await stack.enter_async_context(peer)
        samples: dict[str, list[Rates]] = {side: [] for side in sides}

        def rate(side: str, row: str) -> float:
            return median(sample[row] for sample in samples[side])

        def contenders(row: str) -> list[str]:
            """The peer's settings, best first, without one that is clearly behind."""
            first, second = sorted(("on", "off"), key=lambda side: -rate(side, row))
            return [first, second] if rate(second, row) > 0.9 * rate(first, row) else [first]

        for _ in rounds(options):
            for side, each in sides.items():
                samples[side].append(await work.measure(each, options.shrink))
            kept = {"ours", *(side for row in rows for side in contenders(row))}
            sides = {side: each for side, each in sides.items() if side in kept}

    for row in rows:
        flash = contenders(row)[0]
        we, they = rate("ours", row), rate(flash, row)
        figures = [f"{we:.0f}", f"{they:.0f}", flash, len(samples["ours"])]
        table.add([weights, row, *figures, *verdict(we / they, goals[row])])


async def run(options: argparse.Namespace) -> None:
    print(f"{model_name(options)}, tokens/s\n")
    table = Table(COLUMNS)
    for weights in options.weights:
        async with ours(options, weights) as client:
            for work in WORKLOADS:
                await compare(options, weights, work, client, table, GOALS[weights])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    add_peer_options(parser)
    add_options(parser, seconds=30)
    parser.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--rows", nargs="+", choices=GOALS["16-bit"], default=GOALS["16-bit"])
    asyncio.run(run(parser.parse_args()))
