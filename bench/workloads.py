"""The streamed workloads that the HTTP benchmarks share. Each gives tokens a second."""

from typing import Any

from tgi_py.cli.bench.client import Body, Client, RequestTiming, tokens_per_second
from tgi_py.cli.bench.prompts import prompt

STREAMS = 16


def completion(inputs: int, outputs: int, shrink: int) -> Body:
    return {"prompt": prompt(inputs // shrink), "max_tokens": max(2, outputs // shrink)}


def prefill_rate(reply: RequestTiming) -> float:
    assert reply.prompt_tokens
    return reply.prompt_tokens / reply.first_token_seconds


async def one(client: Client, shrink: int, outputs: int = 128, **fields: Any) -> float:
    return 1 / (await client.stream(completion(32, outputs, shrink) | fields)).seconds_per_token


async def prefill(client: Client, shrink: int) -> float:
    return prefill_rate(await client.stream(completion(512, 2, shrink)))


async def crowd(
    client: Client, shrink: int, inputs: int = 128, outputs: int = 128, **fields: Any
) -> float:
    bodies = [completion(inputs, outputs, shrink) | fields for _ in range(STREAMS)]
    return tokens_per_second(await client.crowd(bodies, STREAMS))


async def short_one(client: Client, shrink: int) -> float:
    return await one(client, shrink, outputs=32)


async def short_crowd(client: Client, shrink: int) -> float:
    return await crowd(client, shrink, inputs=64, outputs=32)


# The rows for a large model: the workload, and the sequences and length that it needs room for.
SHORT_ROWS = {
    "one": (short_one, 1, 256),
    "prompt": (prefill, 1, 1024),
    "crowd": (short_crowd, STREAMS, 256),
}
