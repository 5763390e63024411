"""The work behind a library call. It runs on the engine's loop."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, TypeVar

from tgi_py.errors import RequestError, Unavailable
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.openai.conversation import ImageObjects
from tgi_py.front.api.openai.endpoints import Endpoint
from tgi_py.front.api.pooling.endpoints import PoolingEndpoint
from tgi_py.library.progress import Advance
from tgi_py.library.requests import RequestBatch
from tgi_py.system.tasks import gather_or_cancel

T = TypeVar("T")
AnyEndpoint = Endpoint | PoolingEndpoint


async def for_each(
    handler: RequestHandler, items: Iterator[T], process: Callable[[T], Awaitable[None]]
) -> None:
    """Processes as many items at a time as the engine admits, so memory stays bounded."""

    async def worker() -> None:
        for item in items:
            await process(item)

    await gather_or_cancel(worker() for _ in range(handler.engine.settings.max_concurrent_requests))


async def complete(
    handler: RequestHandler, endpoint: AnyEndpoint, body: bytes, images: ImageObjects | None = None
) -> Any:
    """One reply. Raises `RequestError`, or the `Fault` that stopped the engine."""
    try:
        if isinstance(endpoint, PoolingEndpoint):
            return await endpoint.complete(handler, body)
        return await endpoint.complete(handler, body, images)
    except Unavailable:
        await handler.engine.wait_closed()
        raise


async def complete_all(
    requests: RequestBatch, return_exceptions: bool, advance: Advance, handler: RequestHandler
) -> list[Any]:
    """The replies, in the order of the requests."""
    replies: list[Any] = [None] * len(requests.inputs)

    async def process(index: int) -> None:
        try:
            reply = replies[index] = await complete(
                handler, requests.endpoint, *requests.body(index)
            )
        except RequestError as error:
            if not return_exceptions:
                if len(replies) > 1:
                    error.add_note(
                        f"In request {index}. With return_exceptions=True, the rest run."
                    )
                raise
            replies[index] = error.with_traceback(None)  # its frames hold the tokenised prompt
            advance(0)
        else:
            advance(reply.usage.completion_tokens)

    await for_each(handler, iter(range(len(replies))), process)
    return replies


async def stream(
    request: RequestBatch, deliver: Callable[[list[Any]], object], handler: RequestHandler
) -> None:
    """Delivers the chunks as they come. It never waits for the reader, who may be slow."""
    try:
        async with (
            request.endpoint.open(handler, *request.body(0)) as answer,
            aclosing(answer.events()) as events,
        ):
            async for chunks in events:
                deliver(chunks)
    except Unavailable:
        await handler.engine.wait_closed()
        raise
