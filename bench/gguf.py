"""Tokens a second through HTTP on the CPU, in turns with llama.cpp on the same GGUF file."""

import argparse
import asyncio
from pathlib import Path
from statistics import median

from bench.peer import llama_server, our_server
from bench.rounds import add_round_options, completion, rounds, verdict
from tgi_py.cli.bench.client import Client, tokens_per_second
from tgi_py.cli.bench.report import Table

GOAL = 1.7
STREAMS = 16


async def one(client: Client, shrink: int) -> float:
    return 1 / (await client.stream(completion(32, 32, shrink))).seconds_per_token


async def prompt(client: Client, shrink: int) -> float:
    reply = await client.stream(completion(512, 2, shrink))
    assert reply.prompt_tokens
    return reply.prompt_tokens / reply.first_token_seconds


async def crowd(client: Client, shrink: int) -> float:
    bodies = [completion(64, 32, shrink) for _ in range(STREAMS)]
    return tokens_per_second(await client.crowd(bodies, STREAMS))


# By row: its workload, and the sequences and their length that llama.cpp gets room for.
ROWS = {"one": (one, 1, 256), "prompt": (prompt, 1, 1024), "crowd": (crowd, STREAMS, 256)}


async def in_turns(
    options: argparse.Namespace, file: Path, row: str, flash: str, ours: Client
) -> tuple[float, str, list[float]]:
    """llama.cpp's median, the `-fa` that it had, and our samples."""
    measure, slots, length = ROWS[row]
    async with llama_server(options.peer, file, flash, slots, length) as theirs:
        samples = [
            [await measure(side, options.shrink) for side in (ours, theirs)]
            for _ in rounds(options)
        ]
    return median(they for _, they in samples), flash, [we for we, _ in samples]


async def compare(options: argparse.Namespace, file: Path, table: Table) -> None:
    async with our_server(file) as ours:
        for row in options.rows:
            runs = [await in_turns(options, file, row, flash, ours) for flash in options.flash]
            they, flash, _ = max(runs)
            we = median(sample for _, _, samples in runs for sample in samples)
            figures = f"{we:.1f}", f"{they:.1f} ({flash})", len(runs[0][2])
            table.add([file.name, row, *figures, *verdict(we / they, GOAL)])


async def run(options: argparse.Namespace) -> None:
    columns = ["Row   ", "tgi-py", "llama.cpp (-fa)", "Rounds", "Ratio", "Goal", "Met"]
    table = Table(["File" + " " * 30, *columns])
    for file in options.files:
        await compare(options, file, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.gguf", description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's build folder")
    parser.add_argument("files", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--flash", nargs="+", default=["on", "off"], help="llama.cpp's -fa; the better counts"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths, for a trial run")
    add_round_options(parser, seconds=60)
    asyncio.run(run(parser.parse_args()))
