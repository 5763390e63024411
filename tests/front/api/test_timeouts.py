"""The real HTTP server in this process, where its waits can be made short."""

import asyncio
import json
import socket

import msgspec
import pytest
import pytest_asyncio

from tests.support import fake_shard
from tgi_py.front.api import limits, listen
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import app, sse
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


async def exchange(address, *pieces, until):
    """Sends each piece, once the answer to the one before has come."""
    reader, writer = await asyncio.open_connection(*address)
    for piece in pieces:
        writer.write(piece)
        answer = await reader.readuntil(until if piece is pieces[-1] else b"\r\n\r\n")
    writer.close()
    return answer


@pytest.mark.parametrize("before", [[], [b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n"]])
async def test_slow_headers_get_408(address, monkeypatch, before):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)
    answer = await exchange(address, *before, b"GET /live HTTP/1.1\r\nHo", until=b"}")
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"headers must arrive within 0.5 s" in answer


async def test_a_slow_body_gets_408(address, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    assert (await exchange(address, head, until=b"}")).startswith(b"HTTP/1.1 408")


async def test_a_slow_stream_gets_comments_and_outlives_the_deadlines(address, monkeypatch):
    monkeypatch.setattr(sse, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)
    body = json.dumps({"inputs": "Hi", "parameters": {"max_new_tokens": 3}}).encode()
    head = b"POST /generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    answer = await exchange(address, head + body, until=b"\r\n0\r\n\r\n")
    assert b"\r\n:\n\n" in answer
    assert (answer.count(b"data: "), answer.count(b"HTTP/1.1")) == (3, 1)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has it")
async def test_a_reader_that_has_stopped_is_dropped(monkeypatch):
    monkeypatch.setattr(listen, "STALLED_READER_SECONDS", 1)
    server = listen.start_listening(listen.bind(Settings(hostname="127.0.0.1", port=0)).http)
    with server, socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
        accepted.settimeout(60)
        with pytest.raises(TimeoutError, match="Connection timed out"):
            accepted.sendall(bytes(50_000_000))
