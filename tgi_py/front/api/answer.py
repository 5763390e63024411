"""The interface between a dialect and a transport, and helpers that read token streams."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from tgi_py.protocol.request import OutputToken

TokenStream = AsyncIterable[list[OutputToken]]  # one sequence's output, in batches


class Answer(Protocol):
    """The pending output of a submitted request. A transport calls one of its two methods."""

    async def response(self) -> Any:
        """Waits for every sequence to finish, and returns the non-streaming response."""

    def events(self) -> AsyncGenerator[list[Any], None]:
        """Streams the response. Each list has all the events that are ready, for one write."""


async def merge(
    streams: Sequence[TokenStream],
) -> AsyncGenerator[tuple[int, list[OutputToken]], None]:
    """Interleaves streams: yields tokens as they arrive, with the index of their stream.

    A caller that stops early must close the generator, which cancels its reader tasks.
    """
    if len(streams) == 1:
        async for tokens in streams[0]:
            yield 0, tokens
        return

    queue: asyncio.Queue[tuple[int, list[OutputToken]] | Exception | None] = asyncio.Queue(1)

    async def forward(index: int) -> None:
        try:
            async for tokens in streams[index]:
                await queue.put((index, tokens))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward(index)) for index in range(len(streams))]
    try:
        for _ in tasks:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()


async def collect(streams: Sequence[TokenStream]) -> list[list[OutputToken]]:
    """Reads every stream to its end, and returns each one's tokens."""
    collected: list[list[OutputToken]] = [[] for _ in streams]
    async with aclosing(merge(streams)) as batches:
        async for index, tokens in batches:
            collected[index] += tokens
    return collected


def text_of(tokens: Sequence[OutputToken]) -> str:
    return "".join([token.delta for token in tokens])
