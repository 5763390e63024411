"""What the HTTP benchmarks share: their options, and rounds taken in turns."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

SIZES = "135M", "360M", "1.7B"


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("--model", choices=SIZES, default="135M", help="of SmolLM2")
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths, for a trial run")


def add_options(parser: ArgumentParser, seconds: int) -> None:
    add_model_options(parser)
    add_round_options(parser, seconds)


def add_round_options(parser: ArgumentParser, seconds: int) -> None:
    parser.add_argument("--rounds", type=int, default=3, help="the most for a row")
    parser.add_argument("--seconds", type=float, default=seconds, help="then a row begins no more")


def model_name(options: Namespace) -> str:
    """`options.model` is a size of SmolLM2, or the folder of a model that the benchmark made."""
    if isinstance(options.model, Path):
        return options.model.name
    return f"SmolLM2-{options.model}-Instruct"


def model_id(options: Namespace) -> str:
    if isinstance(options.model, Path):
        return str(options.model)
    return f"HuggingFaceTB/{model_name(options)}"


def rounds(options: Namespace) -> Iterator[int]:
    deadline = time.monotonic() + options.seconds
    for index in range(options.rounds):
        yield index
        if time.monotonic() > deadline:
            return


def verdict(ratio: float, goal: float) -> list[str]:
    return [f"{ratio:.2f}×", f"{goal:g}×", "yes" if ratio >= goal else "no"]
