"""Tokens a second through HTTP on the CPU, in turns with llama.cpp on the same GGUF file."""

import argparse
import asyncio
from pathlib import Path
from statistics import median

from bench.peer import llama_server, our_server
from bench.rounds import add_round_options, rounds, verdict
from bench.workloads import SHORT_ROWS
from tgi_py.cli.bench.client import Client
from tgi_py.cli.bench.report import Table

GOAL = 1.7


async def in_turns(
    options: argparse.Namespace, file: Path, row: str, flash: str, ours: Client
) -> tuple[float, str, list[float]]:
    """llama.cpp's median, the `-fa` that it had, and our samples."""
    measure, slots, length = SHORT_ROWS[row]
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
    parser.add_argument("--rows", nargs="+", choices=SHORT_ROWS, default=list(SHORT_ROWS))
    parser.add_argument(
        "--flash", nargs="+", default=["on", "off"], help="llama.cpp's -fa; the better counts"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths, for a trial run")
    add_round_options(parser, seconds=60)
    asyncio.run(run(parser.parse_args()))
