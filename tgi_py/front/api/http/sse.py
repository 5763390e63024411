"""Server-sent events."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from aiohttp import web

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


class EventStream(web.StreamResponse):
    """A response of server-sent events.

    The headers are sent with the first event, so that an error before it still gets its own HTTP
    status.
    """

    def __init__(self, request: web.Request, headers: Mapping[str, str]) -> None:
        super().__init__(headers={**_HEADERS, **headers})
        self._request = request
        self._idle = True

    async def send_all(self, events: AsyncGenerator[list[Any], None]) -> None:
        keep_alive = asyncio.create_task(self._send_keep_alives())
        try:
            async with aclosing(events):
                batch = await anext(events)
                await self.prepare(self._request)
                await self.write(b"".join(map(frame, batch)))
                async for batch in events:
                    self._idle = False
                    await self.write(b"".join(map(frame, batch)))
        finally:
            keep_alive.cancel()

    async def _send_keep_alives(self) -> None:
        """Sends an SSE comment whenever the stream is idle, since proxies close silent ones."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(IDLE_SECONDS)
                if self._idle:
                    await self.prepare(self._request)
                    await self.write(b":\n\n")
                self._idle = True
