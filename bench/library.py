"""The library's throughput, in turns with the server's on the same requests."""

import argparse
import asyncio
import time
from statistics import median

from bench.rounds import add_options, model_id, model_name, rounds
from bench.workloads import completion
from tests.support.server import serve
from tgi_py import LLM
from tgi_py.cli.bench.client import Body, connect
from tgi_py.cli.bench.report import Table

# The requests at once, and the tokens in and out of each.
WORKLOADS = {"one": (1, 32, 128), "crowd": (16, 128, 128), "many": (128, 16, 16)}


async def server_rate(url: str, bodies: list[Body]) -> float:
    async with connect(url) as client:
        began = time.perf_counter()
        replies = await client.crowd(bodies, len(bodies))
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - began)


def library_rate(llm: LLM, bodies: list[Body]) -> float:
    prompts, length = [body["prompt"] for body in bodies], bodies[0]["max_tokens"]
    began = time.perf_counter()
    outputs = llm.generate(
        prompts, max_tokens=length, temperature=0, ignore_eos=True, progress=False
    )
    tokens = sum(output.usage.completion_tokens for output in outputs if output.usage)
    return tokens / (time.perf_counter() - began)


def run(options: argparse.Namespace) -> None:
    print(f"{model_name(options)}, output tokens/s over the wall time\n")
    table = Table(["Row  ", "Library", "Server", "Rounds", "Ratio"])
    model = model_id(options)
    with serve(model, "--speculate", 0) as server, LLM(model, speculate=0) as llm:
        for name in options.rows:
            count, *lengths = WORKLOADS[name]
            pairs = []
            for _ in rounds(options):
                bodies = [completion(*lengths, options.shrink) for _ in range(count)]
                pairs.append(
                    (library_rate(llm, bodies), asyncio.run(server_rate(server.url, bodies)))
                )
            ours, served = map(median, zip(*pairs, strict=True))
            table.add([name, f"{ours:.0f}", f"{served:.0f}", len(pairs), f"{ours / served:.2f}×"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.library", description=__doc__)
    add_options(parser, seconds=60)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    run(parser.parse_args())
