"""Benchmarks the front alone, on a fake shard: tokens per CPU second, with 256 streams.

The baseline is a bare aiohttp loop that writes ready-made events, one per write.
"""

import argparse
import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop
from aiohttp import web

from bench.rounds import verdict
from tests.support.fake_shard import Fake
from tests.support.server import serve
from tgi_py.cli.bench.prompts import prompt
from tgi_py.cli.bench.report import Table
from tgi_py.settings import DEFAULT_MODEL

GOAL = 0.3  # of the baseline's rate
STREAMS = 256
STEP_SECONDS = 0.02  # slow enough that each token gets a write of its own
EVENT = (
    b'data: {"index":1,"token":{"id":504,"text":" the","logprob":-0.25,"special":false},'
    b'"generated_text":null,"details":null}\n\n'
)
ROUTES = ("/generate_stream", "/v1/completions", "/v1/chat/completions")


def body(tokens: int) -> dict[str, Any]:
    """One request body that suits every route, since each ignores the others' fields."""
    text = prompt(32)
    native = {"inputs": text, "parameters": {"max_new_tokens": tokens}}
    openai = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    return native | openai | {"max_tokens": tokens, "stream": True}


async def bare_stream(request: web.Request) -> web.StreamResponse:
    tokens = (await request.json())["max_tokens"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(tokens):
        await response.write(EVENT)
        await asyncio.sleep(0)
    return response


def run_bare(sock: socket.socket) -> None:
    app = web.Application()
    app.router.add_post("/", bare_stream)
    loop = uvloop.new_event_loop()
    web.run_app(app, sock=sock, backlog=STREAMS, access_log=None, print=None, loop=loop)


@contextmanager
def bare_server() -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as sock:
        process = multiprocessing.Process(target=run_bare, args=(sock,), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}/", process.pid or 0
        finally:
            process.terminate()


async def tokens_per_cpu_second(url: str, pid: int, tokens: int) -> float:
    async def stream() -> None:
        async with session.post(url, json=body(tokens)) as response:
            events = (await response.read()).count(b"data: {")
        assert events == tokens, f"{url} gave {events} events"

    process = psutil.Process(pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = sum(process.cpu_times()[:2])
        await asyncio.gather(*(stream() for _ in range(STREAMS)))
        return STREAMS * tokens / (sum(process.cpu_times()[:2]) - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    options = parser.parse_args()
    fake = Fake(step_seconds=STEP_SECONDS, slots=STREAMS, blocks=1 << 16, max_step_tokens=4096)
    flags = ("--max-concurrent-requests", STREAMS)
    with bare_server() as bare, serve(DEFAULT_MODEL, *flags, fake=fake) as server:
        table = Table(["Route".ljust(22), "Tokens/CPU s", "Bare aiohttp", "Ratio", "Goal", "Met"])
        for route in ROUTES:
            sides = ((server.url + route, server.process.pid), bare)
            rounds = [
                [uvloop.run(tokens_per_cpu_second(*side, options.tokens)) for side in sides]
                for _ in range(options.rounds)
            ]
            ours, peer = map(median, zip(*rounds, strict=True))
            table.add([f"`{route}`", f"{ours:,.0f}", f"{peer:,.0f}", *verdict(ours / peer, GOAL)])


if __name__ == "__main__":
    main()
