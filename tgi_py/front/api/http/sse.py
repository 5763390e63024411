"""Server-sent events."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web

from tgi_py.errors import RequestError

DONE = b"data: [DONE]\n\n"
IDLE_SECONDS = 15.0

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "x-accel-buffering": "no",
}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_encode = msgspec.json.Encoder().encode


def frame(event: object) -> bytes:
    """One event, as a `data:` line of ASCII JSON."""
    data = _encode(event)
    if not data.isascii():  # some clients split lines at U+2028 and other Unicode breaks
        data = _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()
    return b"data: %b\n\n" % data


def named_frame(event: Any) -> bytes:
    """As `frame`, after an `event:` line with the event's `type`."""
    return b"event: %b\n%b" % (event.type.encode(), frame(event))


def _is_ready(transport: asyncio.Transport) -> bool:
    return not (transport.is_closing() or transport.get_write_buffer_size())


@dataclass(frozen=True, slots=True)
class Framing:
    """How an API writes its stream."""

    error_events: Callable[[RequestError], Sequence[object]]  # for an error once it has begun
    frame: Callable[[Any], bytes] = frame
    terminator: bytes = b""


class EventStream(web.StreamResponse):
    """A response of server-sent events.

    The headers are sent with the first event, so that an error before it still gets its own HTTP
    status.
    """

    def __init__(self, request: web.Request, headers: Mapping[str, str]) -> None:
        super().__init__(headers={**_HEADERS, **headers})
        self._request = request
        self._idle = True

    async def send_all(self, events: AsyncGenerator[list[Any], None], framing: Framing) -> None:
        keep_alive = asyncio.create_task(self._send_keep_alives())
        try:
            # In a task of its own, or each token would resume all of the handler's coroutines.
            await asyncio.create_task(self._send_events(events, framing.frame))
        finally:
            keep_alive.cancel()

    async def _send_events(
        self, events: AsyncGenerator[list[Any], None], frame: Callable[[Any], bytes]
    ) -> None:
        async with aclosing(events):
            batch = await anext(events)
            await self.prepare(self._request)
            await self.write(b"".join(map(frame, batch)))
            is_chunked = self.headers.get("Transfer-Encoding") == "chunked"  # not in HTTP/1.0
            transport = self._request.transport if is_chunked else None
            async for batch in events:
                self._idle = False
                data = frame(batch[0]) if len(batch) == 1 else b"".join(map(frame, batch))
                # aiohttp's `write` is a tenth of a token's cost. It is needed only for its
                # backpressure and its errors.
                if data and transport and _is_ready(transport):
                    transport.write(b"%x\r\n%b\r\n" % (len(data), data))
                else:
                    await self.write(data)

    async def _send_keep_alives(self) -> None:
        """Sends an SSE comment whenever the stream is idle, since proxies close silent ones."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(IDLE_SECONDS)
                if self._idle:
                    await self.prepare(self._request)
                    await self.write(b":\n\n")
                self._idle = True
