"""Benchmarks the front alone, on a fake shard: tokens per CPU second, with 256 streams.

The baseline is a bare aiohttp loop that writes ready-made events, one per write. In the rows with
tools the parser is on: the model has Qwen3's template, and spends a third of its tokens each on
reasoning, on text and on a call's arguments.
"""

import argparse
import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop
from aiohttp import web
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.rounds import verdict
from tests.support.fake_shard import Fake
from tests.support.notations import TRL_TEMPLATES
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
CUE = "Take a note."
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@dataclass(frozen=True)
class Workload:
    """A request, and an event that its stream has `num_events` times if all went well."""

    route: str
    body: dict[str, Any]
    event: bytes
    num_events: int


def workloads(tokens: int) -> list[Workload]:
    text = prompt(32)
    # One body suits all three plain routes, since each ignores the others' fields.
    plain: dict[str, Any] = {"inputs": text, "parameters": {"max_new_tokens": tokens}}
    plain |= {
        "prompt": text,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "stream": True,
    }
    messages = [{"role": "user", "content": f"{text}\n{CUE}"}]
    function = {"name": "note", "parameters": PARAMETERS}
    chat = {"messages": messages, "stream": True, "tools": [{"function": function}]}
    responses = {"input": messages, "stream": True, "tools": [{"type": "function", **function}]}
    anthropic = chat | {"max_tokens": 2 * tokens, "thinking": {"type": "adaptive"}}
    anthropic["tools"] = [{"name": "note", "input_schema": PARAMETERS}]
    return [
        Workload("/generate_stream", plain, b"data: {", tokens),
        Workload("/v1/completions", plain, b"data: {", tokens),
        Workload("/v1/chat/completions", plain, b"data: {", tokens),
        Workload("/v1/chat/completions", chat, b'"finish_reason":"tool_calls"', 1),
        Workload("/v1/responses", responses, b"event: response.function_call_arguments.done", 1),
        Workload("/v1/messages", anthropic, b'"stop_reason":"tool_use"', 1),
    ]


def agent_script(tokens: int) -> tuple[list[int], list[int]]:
    """The fake shard's cue, and an answer that makes `tokens` with its end token."""
    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    call = '\n<tool_call>\n{"name": "note", "arguments": {"text": "'
    markers = ("<think>\n", "\n</think>\n\nWell,", call, '"}}\n</tool_call>')
    think, text, arguments, end = (tokenizer.encode(marker).ids for marker in markers)
    num_words = tokens - len(think + text + arguments + end) - 1
    words = tokenizer.encode(prompt(num_words)).ids[:num_words]
    answer = think + words[::3] + text + words[1::3] + arguments + words[2::3] + end
    assert len(answer) == tokens - 1
    return tokenizer.encode(CUE).ids, answer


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
            yield f"http://127.0.0.1:{sock.getsockname()[1]}", process.pid or 0
        finally:
            process.terminate()


async def tokens_per_cpu_second(url: str, pid: int, workload: Workload, tokens: int) -> float:
    async def stream() -> None:
        async with session.post(url + workload.route, json=workload.body) as response:
            events = await response.read()
        assert events.count(workload.event) == workload.num_events, events[-500:]

    process = psutil.Process(pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = sum(process.cpu_times()[:2])
        await asyncio.gather(*(stream() for _ in range(STREAMS)))
        return STREAMS * tokens / (sum(process.cpu_times()[:2]) - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    parser.add_argument("--tools", action=argparse.BooleanOptionalAction, help="only such rows")
    options = parser.parse_args()
    tokens = options.tokens
    fake = Fake(step_seconds=STEP_SECONDS, slots=STREAMS, blocks=1 << 16, max_step_tokens=4096)
    fake.scripts = [agent_script(tokens)]
    baseline = Workload("/", {"max_tokens": tokens}, b"data: {", tokens)
    table = Table(["Route".ljust(34), "Tokens/CPU s", "Bare aiohttp", "Ratio", "Goal", "Met"])
    for has_tools in (False, True) if options.tools is None else (options.tools,):
        flags: list[object] = ["--max-concurrent-requests", STREAMS]
        flags += ["--chat-template", TRL_TEMPLATES / "qwen3.jinja"] * has_tools
        with bare_server() as bare, serve(DEFAULT_MODEL, *flags, fake=fake) as server:
            for workload in workloads(tokens):
                if ("tools" in workload.body) != has_tools:
                    continue
                sides = ((server.url, server.process.pid, workload), (*bare, baseline))
                rounds = [
                    [uvloop.run(tokens_per_cpu_second(*side, tokens)) for side in sides]
                    for _ in range(options.rounds)
                ]
                ours, peer = map(median, zip(*rounds, strict=True))
                name = f"`{workload.route}`" + ", with tools" * has_tools
                table.add([name, f"{ours:,.0f}", f"{peer:,.0f}", *verdict(ours / peer, GOAL)])


if __name__ == "__main__":
    main()
