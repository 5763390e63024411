"""Llama-3-8B's and Llama-3.2-1B's shapes, served over HTTP."""

import math
import random
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench.gpu.kernels import judged
from tests.support.random_llama import LLAMA_1B, LLAMA_8B, TOY, tensor_shapes, words, write_model
from tests.support.server import serve
from tgi_py.cli.bench.client import Client, connect, tokens_per_second
from tgi_py.cli.bench.report import Table

_TOY_FLAGS = ("--device", "cpu", "--kernels", "triton")


def bytes_per_token(config: dict[str, Any]) -> int:
    """All bf16 weights but an embedding table of its own, of which a token reads one row."""
    shapes = tensor_shapes(config)
    if not config["tie_word_embeddings"]:
        del shapes["model.embed_tokens.weight"]
    return 2 * sum(map(math.prod, shapes.values()))


@contextmanager
def busy_shares(toy: bool) -> Iterator[list[float]]:
    """On leaving, the list holds the share of each tenth of a second in which a kernel ran."""
    shares: list[float] = []
    if toy:
        yield [0.0]
        return
    gpu = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = "--query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 100".split()  # noqa: SIM905
    with subprocess.Popen(["nvidia-smi", "-i", gpu, *query], stdout=subprocess.PIPE) as sampler:
        try:
            yield shares
        finally:
            sampler.terminate()
        shares += [int(word) / 100 for word in sampler.communicate()[0].split() if word.isdigit()]


class Workloads:
    """The loads that are sent to a running server."""

    def __init__(self, toy: bool) -> None:
        self._toy = toy

    def _completion(self, inputs: int, outputs: int) -> dict[str, Any]:
        inputs, outputs = (4, 3) if self._toy else (inputs, outputs)
        prompt = words(random.choices(range(TOY["vocab_size"]), k=inputs))
        return {"prompt": prompt, "max_tokens": outputs}

    @asynccontextmanager
    async def server(self, folder: Path, *flags: object) -> AsyncIterator[Client]:
        flags += _TOY_FLAGS if self._toy else ("--device", "cuda", "--num-shard", 1)
        plain = ("--speculate", 0, "--disable-grammar-support", "--max-concurrent-requests", 256)
        with serve(folder, *plain, "--max-batch-size", 128, *flags) as server:
            async with connect(server.url) as client:
                yield client

    async def one_stream(self, client: Client) -> float:
        bodies = [self._completion(32, 256) for _ in range(1 if self._toy else 5)]
        return 1 / median(reply.seconds_per_token for reply in await client.crowd(bodies, 1))

    async def crowd(self, client: Client) -> tuple[float, float]:
        """Tokens a second, and the share of the time that the GPU was busy."""
        streams = 2 if self._toy else 128
        bodies = [self._completion(512, 256) for _ in range(3 * streams)]
        with busy_shares(self._toy) as shares:
            replies = await client.crowd(bodies, streams)
        return tokens_per_second(replies), fmean(shares or [math.nan])


async def measure(toy: bool, scratch: Path, roof: float, table: Table) -> None:
    work, (large, small) = Workloads(toy), (TOY, TOY) if toy else (LLAMA_8B, LLAMA_1B)

    def add(name: str, rate: float, against: str, ratio: float, goal: float | None) -> None:
        table.add([name, f"{rate:,.0f} tokens/s", against, *judged(ratio, goal)])

    with TemporaryDirectory(dir=scratch) as root:
        folders = write_model(Path(root, "8b"), large), write_model(Path(root, "1b"), small)
        torch.cuda.empty_cache()
        async with work.server(folders[0]) as client:
            bf16 = await work.one_stream(client)
            add("One stream, 8B", bf16, "the roof", bf16 * bytes_per_token(large) / roof, 0.8)
            rate, busy = await work.crowd(client)
            add("128 streams, 512 in, 256 out, 8B", rate, "a GPU that is always busy", busy, 0.95)
        async with work.server(folders[0], "--quantize", "int4") as client:
            rate = await work.one_stream(client)
            add("One stream, 8B, int4", rate, "bf16", rate / bf16, 2)
        async with work.server(folders[1]) as client:
            rate = await work.one_stream(client)
            add("One stream, 1B", rate, "the roof", rate * bytes_per_token(small) / roof, 0.6)
        async with work.server(folders[1], "--cuda-graphs", 0) as client:
            eager = await work.one_stream(client)
            add("One stream, 1B", rate, f"no graphs, {eager:,.0f}", rate / eager, None)
