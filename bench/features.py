"""What each feature gains or costs, against the same server without it."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from statistics import median
from typing import NamedTuple

from bench.rounds import add_options, model_id, model_name, rounds, verdict
from bench.workloads import completion, crowd
from tests.support.collector import grpc_collector
from tests.support.server import serve
from tgi_py.cli.bench.client import Body, Client, connect, tokens_per_second
from tgi_py.cli.bench.prompts import prompt
from tgi_py.cli.bench.report import Table

PLAIN, DRAFTING = ("--speculate", "0"), ()

CODE = '''def summarise(orders, rates, currency):
    """Returns each customer's total in one currency, largest first."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        rate = rates[order.currency] / rates[currency]
        amount = round(order.quantity * order.unit_price * rate, 2)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": total} for name, total in ranked]
'''
EDIT = f"Rename the function `summarise` to `rank_customers`. Give only the code.\n\n{CODE}"
QUESTIONS = ("Why is the sky blue?", "Tell me a short story about a lighthouse keeper.")
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# Too long to finish, so that every request makes as many tokens as a plain one.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 40}

Pair = tuple[float, float]  # with the feature, and without


class Bench:
    """Starts a server when a row first asks for its flags."""

    def __init__(self, stack: AsyncExitStack, options: argparse.Namespace) -> None:
        self.shrink = options.shrink
        self._stack = stack
        self._model = model_id(options)
        self._collector = stack.enter_context(grpc_collector())
        self._clients: dict[tuple[str, ...], Client] = {}

    async def _client(self, *flags: str) -> Client:
        if flags not in self._clients:
            server = self._stack.enter_context(serve(self._model, *flags))
            self._clients[flags] = await self._stack.enter_async_context(connect(server.url))
            await self._clients[flags].stream(completion(32, 4, 1))
        return self._clients[flags]

    async def second_turn(self) -> Pair:
        client = await self._client(*PLAIN)
        chat = [{"role": "user", "content": prompt(4096 // self.shrink)}]
        first = await client.stream({"messages": chat, "max_tokens": 16})
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
        second = await client.stream({"messages": chat, "max_tokens": 2})
        return 1000 * second.first_token_seconds, 1000 * first.first_token_seconds

    async def shared_prefix(self) -> Pair:
        prefix = prompt(2048 // self.shrink)
        bodies = [completion(32, 64, self.shrink) for _ in range(16)]
        bodies = [body | {"prompt": prefix + body["prompt"]} for body in bodies]
        cached = await self._client(*PLAIN)
        uncached = await self._client(*PLAIN, "--prefix-caching", "false")
        return (
            tokens_per_second(await cached.crowd(bodies, 16)),
            tokens_per_second(await uncached.crowd(bodies, 16)),
        )

    async def drafted_edit(self) -> Pair:
        return await self._chat_rate(DRAFTING, EDIT), await self._chat_rate(PLAIN, EDIT)

    async def drafted_chat(self) -> Pair:
        return await self._chat_rate(DRAFTING, *QUESTIONS), await self._chat_rate(PLAIN, *QUESTIONS)

    async def drafted_crowd(self) -> Pair:
        return await self._crowd(DRAFTING), await self._crowd(PLAIN)

    async def tracing(self) -> Pair:
        traced = (*PLAIN, "--otlp-endpoint", self._collector.endpoint)
        return await self._crowd(traced), await self._crowd(PLAIN)

    async def schema(self) -> Pair:
        shape = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
        return await self._crowd(PLAIN, response_format=shape), await self._crowd(PLAIN)

    async def pause(self) -> Pair:
        """A stream's longest pause while a long prompt arrives, and that prompt's time alone."""
        client = await self._client(*PLAIN)
        alone = await client.stream(completion(4096, 2, self.shrink))
        running = asyncio.create_task(client.stream(completion(32, 384, self.shrink)))
        await asyncio.sleep(0.3 / self.shrink)
        prompted = await client.stream(completion(4096, 2, self.shrink))
        stream = await running
        if self.shrink == 1 and stream.arrivals[-1] < prompted.arrivals[0]:
            print("The stream ended before the prompt did, so its longest pause may be missed.")
        return 1000 * max(stream.pauses), 1000 * alone.first_token_seconds

    async def _crowd(self, flags: tuple[str, ...], **fields: Body) -> float:
        return await crowd(await self._client(*flags), self.shrink, **fields)

    async def _chat_rate(self, flags: tuple[str, ...], *questions: str) -> float:
        """Decoding alone. The answers end by themselves: past its end, a model repeats itself."""
        client, seconds, tokens = await self._client(*flags), 0.0, 0
        for question in questions:
            body = {"messages": [{"role": "user", "content": question}], "ignore_eos": False}
            reply = await client.stream(body | {"max_tokens": 160 // self.shrink})
            seconds += reply.arrivals[-1] - reply.arrivals[0]
            tokens += reply.tokens - 1
        return tokens / seconds


class Row(NamedTuple):
    measure: Callable[[Bench], Awaitable[Pair]]
    unit: str
    goal: float


ROWS = {
    "second-turn": Row(Bench.second_turn, "ms", 30),
    "shared-prefix": Row(Bench.shared_prefix, "tokens/s", 5),
    "drafts-edit": Row(Bench.drafted_edit, "tokens/s", 1.8),
    "drafts-chat": Row(Bench.drafted_chat, "tokens/s", 0.97),
    "drafts-crowd": Row(Bench.drafted_crowd, "tokens/s", 0.97),
    "pause": Row(Bench.pause, "ms", 20),
    "tracing": Row(Bench.tracing, "tokens/s", 0.95),
    "schema": Row(Bench.schema, "tokens/s", 0.95),
}


async def run(options: argparse.Namespace) -> None:
    print(f"{model_name(options)}\n")
    table = Table(["Row          ", "With", "Without", "Unit    ", "Rounds", "Gain", "Goal", "Met"])
    async with AsyncExitStack() as stack:
        bench = Bench(stack, options)
        for name in options.rows:
            measure, unit, goal = ROWS[name]
            pairs = [await measure(bench) for _ in rounds(options)]
            having, lacking = map(median, zip(*pairs, strict=True))
            gain = lacking / having if unit == "ms" else having / lacking
            figures = [f"{having:.0f}", f"{lacking:.0f}", unit, len(pairs)]
            table.add([name, *figures, *verdict(gain, goal)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.features", description=__doc__)
    add_options(parser, seconds=20)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    asyncio.run(run(parser.parse_args()))
