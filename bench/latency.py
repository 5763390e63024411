"""One stream's gaps between tokens, and the start of a quantised model, beside llama.cpp."""

import argparse
import asyncio
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from bench.loading import first_token
from bench.peer import GGUF_TYPES, add_peer_options, ours, theirs
from bench.rounds import add_options, model_id, rounds
from bench.workloads import completion
from tests.support.server import Server, wait_for
from tgi_py.cli.bench.report import Table


async def gaps(options: argparse.Namespace) -> None:
    table = Table(["Weights", "Server   ", "Tokens/s", "Median gap, ms", "99th percentile, ms"])
    for weights in GGUF_TYPES:
        async with ours(options, weights) as we, theirs(options, weights, "on", 1, 1024) as they:
            samples = [
                [await side.stream(completion(32, 128, options.shrink)) for side in (we, they)]
                for _ in rounds(options)
            ]
        for name, replies in zip(("tgi-py", "llama.cpp"), zip(*samples, strict=True), strict=True):
            pauses = [1000 * pause for reply in replies for pause in reply.pauses]
            rate = 1 / median(reply.seconds_per_token for reply in replies)
            figures = rate, median(pauses), quantiles(pauses, n=100, method="inclusive")[-1]
            table.add([weights, name, *(f"{figure:.1f}" for figure in figures)])


async def starts(options: argparse.Namespace, cache: Path) -> None:
    """From launch to the first token, with the files in the page cache and the kernels compiled."""
    model, env = model_id(options), {"XDG_CACHE_HOME": str(cache)}
    int4, packed = ("--quantize", "int4"), cache / "tgi-py" / "packed"

    def fill_cache() -> None:
        with Server(model, "--device", "cpu", *int4, env=env) as server:
            wait_for(lambda: "Saved the packed" in server.log and "Connected" in server.log)

    async def llama_cpp() -> float:
        start = time.perf_counter()
        async with theirs(options, "int4", "on", 1, 1024) as client:
            ready = time.perf_counter()
            # `theirs` has sent one such request already, whose time is taken off.
            reply = await client.stream(completion(32, 4, 1))
            again = reply.arrivals[-1] - reply.sent
            first = await client.stream({"prompt": "Hello", "max_tokens": 1})
            return ready - start - again + first.first_token_seconds

    first_token(model, env=env)
    samples = []
    for _ in rounds(options):
        fill_cache()
        later = first_token(model, *int4, env=env)
        shutil.rmtree(packed)
        first = first_token(model, *int4, env=env)
        samples.append([first_token(model, env=env), first, later, await llama_cpp()])
    table = Table(["Launch to first token", "Seconds"])
    names = "16-bit", "int4, the first time", "int4, later", "llama.cpp, Q4_0"
    for name, seconds in zip(names, zip(*samples, strict=True), strict=True):
        table.add([name, f"{median(seconds):.2f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.latency", description=__doc__)
    parser.add_argument("what", choices=["gaps", "starts"])
    add_peer_options(parser)
    add_options(parser, seconds=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_gaps = arguments.what == "gaps"
        asyncio.run(gaps(arguments) if is_gaps else starts(arguments, Path(scratch)))
