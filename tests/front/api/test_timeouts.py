"""The real HTTP server in this process, where its waits can be made short."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, closing

import msgspec
import pytest
import pytest_asyncio

from tests.support import fake_shard
from tgi_py.front.api import limits, listen
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import app, sse
from tgi_py.front.api.http.connection import Connection
from tgi_py.front.engine.engine import Engine
from tgi_py.front.shards import process as launch
from tgi_py.settings import Settings

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def address(smollm):
    settings = Settings(model_id=str(smollm), hostname="127.0.0.1", port=0)
    with pytest.MonkeyPatch.context() as patch:
        fake = fake_shard.Fake(step_seconds=0.3)
        patch.setenv(fake_shard.VARIABLE, msgspec.json.encode(fake).decode())
        patch.setattr(launch, "SHARD_MODULE", fake_shard.__name__)
        sock = listen.start_listening(listen.bind(settings).http)
        with launch.LocalShards(settings) as shards:
            async with (
                Engine.start(settings, shards) as engine,
                app.serving(RequestHandler(engine, None), sock),
            ):
                yield sock.getsockname()


@asynccontextmanager
async def connect(address):
    """Gives a function that sends some bytes, and reads the answer up to others."""
    reader, writer = await asyncio.open_connection(*address)

    async def exchange(data, until):
        writer.write(data)
        return await reader.readuntil(until)

    with closing(writer):
        yield exchange


async def test_a_connection_that_sends_nothing_gets_408(address, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.1)
    async with connect(address) as exchange:
        answer = await exchange(b"", until=b"}")
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"headers must arrive within 0.1 s" in answer


async def test_slow_headers_get_408(address, monkeypatch):
    async with connect(address) as exchange:
        await exchange(b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n", until=b"\r\n\r\n")
        monkeypatch.setattr(limits, "HEADER_SECONDS", 0.1)
        answer = await exchange(b"GET /live HTTP/1.1\r\nHo", until=b"}")
    assert answer.startswith(b"HTTP/1.1 408")


async def test_a_slow_body_gets_408(address, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    async with connect(address) as exchange:
        assert (await exchange(head, until=b"}")).startswith(b"HTTP/1.1 408")


async def test_a_slow_stream_gets_comments_and_has_no_deadline(address, monkeypatch):
    """The header timer is inspected, since a short one could fire before the request is read."""
    timers, start = [], Connection._start_deadline

    def start_and_note(connection):
        start(connection)
        timers.append(connection._deadline)

    monkeypatch.setattr(Connection, "_start_deadline", start_and_note)
    monkeypatch.setattr(sse, "IDLE_SECONDS", 0.05)
    body = json.dumps({"inputs": "Hi", "parameters": {"max_new_tokens": 100}}).encode()
    head = b"POST /generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    async with connect(address) as exchange:
        assert (await exchange(head + body, until=b"\r\n:\n\n")).startswith(b"HTTP/1.1 200")
        await exchange(b"", until=b'data: {"index"')
        assert [timer.cancelled() for timer in timers] == [True]


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has it")
async def test_a_reader_that_has_stopped_is_dropped(monkeypatch):
    monkeypatch.setattr(listen, "STALLED_READER_SECONDS", 1)
    server = listen.start_listening(listen.bind(Settings(hostname="127.0.0.1", port=0)).http)
    with server, socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
        accepted.settimeout(60)
        with pytest.raises(TimeoutError, match="Connection timed out"):
            accepted.sendall(bytes(50_000_000))
