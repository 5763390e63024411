"""Proxies on the loopback: one cuts, stalls and throttles replies, and one is an HTTPS_PROXY."""

import asyncio
import math
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tests.support.loopback import serve_streams

CHUNK = 256 << 10


class RateLimiter:
    """Limits a stream of bytes to a rate."""

    def __init__(self):
        self.free_at = 0.0

    def reserve(self, count, rate):
        """Returns when these bytes may have been sent. It makes up for a sleep that overran."""
        self.free_at = max(self.free_at, time.monotonic() - 0.02) + count / rate
        return self.free_at


@dataclass
class Proxy:
    """A running proxy, whose fields a test may change. Rates are in bytes a second."""

    target: str
    url: str = ""
    rate: float = math.inf
    connection_rate: float = math.inf
    # Each of "cut", "stall" or "drip" hits one connection, after `mishap_after` bytes.
    mishaps: list = field(default_factory=list)
    mishap_after: int = 1 << 20
    limit: float = math.inf  # nothing more passes while `sent` is above it
    sent: int = 0
    _link: RateLimiter = field(default_factory=RateLimiter)

    async def _serve(self, from_client, to_client):
        address = urlsplit(self.target)
        from_server, to_server = await asyncio.open_connection(
            address.hostname, address.port, limit=CHUNK
        )
        pumps = [
            asyncio.create_task(self._forward_requests(from_client, to_server)),
            asyncio.create_task(self._forward_replies(from_server, to_client)),
        ]
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            to_server.transport.abort()
            to_client.close()

    async def _forward_requests(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(CHUNK):
                writer.write(data)
                await writer.drain()

    async def _forward_replies(self, reader, writer):
        carried, own = 0, RateLimiter()
        with suppress(OSError):
            while data := await reader.read(CHUNK):
                if self.mishaps and carried >= self.mishap_after:
                    return await _inject_failure(self.mishaps.pop(0), data, writer)
                while self.sent > self.limit:
                    await asyncio.sleep(0.02)
                count = len(data)
                due = max(
                    self._link.reserve(count, self.rate), own.reserve(count, self.connection_rate)
                )
                await asyncio.sleep(due - time.monotonic())
                carried, self.sent = carried + count, self.sent + count
                writer.write(data)
                await writer.drain()


async def _inject_failure(mishap, data, writer):
    if mishap == "drip":
        for at in range(len(data)):
            writer.write(data[at : at + 1])
            await asyncio.sleep(0.05)
    if mishap != "cut":
        await asyncio.Event().wait()
    writer.transport.abort()


@contextmanager
def proxy_to(url, **fields):
    proxy = Proxy(url, **fields)
    with serve_streams(proxy._serve) as address:
        proxy.url = f"http://{address}"
        yield proxy


@dataclass
class ConnectProxy:
    """A running HTTPS_PROXY, which tunnels only to the servers that it was given."""

    allowed: set  # each as host:port
    address: str = ""  # host:port, with no scheme
    tunnels: list = field(default_factory=list)

    async def _serve(self, from_client, to_client):
        method, target, *_ = (await from_client.readuntil(b"\r\n\r\n")).decode().split()
        if method != "CONNECT" or target not in self.allowed:
            to_client.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return to_client.close()
        self.tunnels.append(target)
        to_client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await Proxy(f"tcp://{target}")._serve(from_client, to_client)


@contextmanager
def connect_proxy(*urls):
    proxy = ConnectProxy({urlsplit(url).netloc for url in urls})
    with serve_streams(proxy._serve) as proxy.address:
        yield proxy
