"""What rank-16 adapters on all linear layers cost, against the same server without them."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from bench import workloads
from bench.rounds import add_options, model_id, model_name, rounds, verdict
from bench.workloads import STREAMS, completion
from tests.support.adapters import write_random
from tests.support.server import serve
from tgi_py.cli.bench.client import Client, connect, tokens_per_second
from tgi_py.cli.bench.report import Table


async def one(client: Client, adapters: list[str], shrink: int) -> float:
    return await workloads.one(client, shrink, adapter_id=adapters[0])


async def crowd(client: Client, adapters: list[str], shrink: int) -> float:
    bodies = [completion(128, 128, shrink) | {"adapter_id": adapter} for adapter in adapters]
    return tokens_per_second(await client.crowd(bodies, len(bodies)))


async def first_use(client: Client, adapters: list[str], shrink: int) -> str:
    """Loads the adapters one by one, beside a running stream."""
    running = asyncio.create_task(client.stream(completion(32, 512, shrink)))
    replies = [await client.stream(completion(2, 2, 1) | {"adapter_id": a}) for a in adapters]
    wait, stream = median(reply.first_token_seconds for reply in replies), await running
    usual, longest = 1000 * median(stream.pauses), 1000 * max(stream.pauses)
    return (
        f"On first use an adapter's first token took {1000 * wait:.0f} ms. Meanwhile a stream's "
        f"pauses were {usual:.0f} ms, at most {longest:.0f}."
    )


async def run(options: argparse.Namespace, root: Path) -> None:
    config = json.loads(Path(hf_hub_download(model_id(options), "config.json")).read_text())
    adapters = [str(write_random(root / str(i), config, i, 16, 0.01)) for i in range(STREAMS)]
    flags = ("--speculate", 0, "--adapter-source", "local", "--allow-adapters-from", root)
    with serve(model_id(options), *flags, "--adapter-memory-fraction", 0.3) as server:
        async with connect(server.url) as client:
            print(await first_use(client, adapters, options.shrink))
            print(f"\n{model_name(options)}, tokens/s\n")
            table = Table(["Row", "With", "Without", "Rounds", "Ratio", "Goal", "Met"])
            for measure, goal in ((one, 0.9), (crowd, 0.8)):
                pairs = [
                    [
                        await measure(client, ids, options.shrink)
                        for ids in (adapters, [""] * STREAMS)
                    ]
                    for _ in rounds(options)
                ]
                having, lacking = map(median, zip(*pairs, strict=True))
                figures = [f"{having:.0f}", f"{lacking:.0f}", len(pairs)]
                table.add([measure.__name__, *figures, *verdict(having / lacking, goal)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.adapters", description=__doc__)
    add_options(parser, seconds=40)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(parser.parse_args(), Path(folder)))
