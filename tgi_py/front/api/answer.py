"""What a dialect hands to a transport, and reading several sequences at once."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from tgi_py.protocol.request import OutputToken

Source = AsyncIterable[list[OutputToken]]


class Answer(Protocol):
    """A generation that has begun. A transport reads it in one of the two ways."""

    async def whole(self) -> Any: ...

    def events(self) -> AsyncGenerator[list[Any], None]:
        """Each list holds all the events that are ready, so that they share one write."""


async def merge(sources: Sequence[Source]) -> AsyncGenerator[tuple[int, list[OutputToken]], None]:
    """Tokens as they come, with their source's index. Close it if you leave it early."""
    if len(sources) == 1:
        async for tokens in sources[0]:
            yield 0, tokens
        return

    arrivals: asyncio.Queue[tuple[int, list[OutputToken]] | Exception | None] = asyncio.Queue(1)

    async def forward(index: int) -> None:
        try:
            async for tokens in sources[index]:
                await arrivals.put((index, tokens))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    tasks = [asyncio.create_task(forward(index)) for index in range(len(sources))]
    try:
        for _ in tasks:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()


async def collect(sources: Sequence[Source]) -> list[list[OutputToken]]:
    collected: list[list[OutputToken]] = [[] for _ in sources]
    async with aclosing(merge(sources)) as arrivals:
        async for index, tokens in arrivals:
            collected[index] += tokens
    return collected


def text_of(tokens: Sequence[OutputToken]) -> str:
    return "".join([token.delta for token in tokens])
