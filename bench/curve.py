"""Plots throughput against latency on the CPU, for tgi-py and llama.cpp in turns."""

import argparse
import asyncio
from pathlib import Path

from bench.peer import GGUF_TYPES, add_peer_options, ours, theirs
from bench.rounds import add_model_options, model_name
from bench.workloads import completion
from tgi_py.cli.bench.client import Client
from tgi_py.cli.bench.report import COLUMNS, Level, Table, plot

INPUTS = OUTPUTS = 128


async def measure(client: Client, streams: int, shrink: int) -> Level:
    bodies = [completion(INPUTS, OUTPUTS, shrink) for _ in range(streams)]
    return Level.of(streams, await client.crowd(bodies, streams))


async def run(options: argparse.Namespace) -> None:
    curves: dict[str, list[Level]] = {"tgi-py": [], "llama.cpp": []}
    table = Table(["Server   ", *COLUMNS])
    async with ours(options, options.weights) as client:
        for streams in options.concurrency:
            curves["tgi-py"].append(await measure(client, streams, options.shrink))
            tries = []
            for flash in ("on", "off"):
                async with theirs(options, options.weights, flash, streams, 512) as peer:
                    tries.append(await measure(peer, streams, options.shrink))
            curves["llama.cpp"].append(max(tries, key=lambda level: level.output_tokens_per_second))
            for name, levels in curves.items():
                table.add([name, *levels[-1].cells()])
    title = f"{model_name(options)}, {options.weights}: {INPUTS} tokens in, {OUTPUTS} out"
    plot(curves, title, options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.curve", description=__doc__)
    add_peer_options(parser)
    add_model_options(parser)
    parser.add_argument("--weights", choices=GGUF_TYPES, default="16-bit")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--plot", type=Path, default=Path("docs/throughput.png"))
    asyncio.run(run(parser.parse_args()))
