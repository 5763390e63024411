"""Callers who each try to take the server from the others, over and over."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import aiohttp

from tests.support.server import Server
from tgi_py.system.tasks import gather_or_cancel

PAUSE_SECONDS = 1.0  # between one caller's requests
RETRY_SECONDS = 0.1  # after a 429, so that it gets in while the server is overloaded
PATIENCE_SECONDS = 3.0  # after which it hangs up
NUM_IDLE_CONNECTIONS = 500

_HUGE_TEXT = b"word " * 390_000


def _slow_regex(index: int) -> bytes:
    grammar = {"type": "regex", "value": "a?" * 30_000 + str(index)}
    body = {"inputs": "Hi", "parameters": {"grammar": grammar, "max_new_tokens": 4}}
    return json.dumps(body).encode()


def _deep_schema(index: int) -> bytes:
    chain = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1000)
    }
    schema = {"$defs": chain | {"d1000": {"const": index}}, "$ref": "#/$defs/d0"}
    parameters = {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 4}
    return json.dumps({"inputs": "Hi", "parameters": parameters}).encode()


def _huge_chat(index: int) -> bytes:
    return b'{"messages": [{"role": "user", "content": "%d %s"}]}' % (index, _HUGE_TEXT)


# The path, the body for each attempt, and whether the caller has the key.
_CALLERS: dict[str, tuple[str, Callable[[int], bytes], bool]] = {
    "slow regex": ("/generate", _slow_regex, True),
    "deep schema": ("/generate", _deep_schema, True),
    "huge chat": ("/v1/chat/completions", _huge_chat, True),
    "huge chat with no key": ("/chat_tokenize", _huge_chat, False),
}
_attempts = count()


async def harass(server: Server, key: dict[str, str], outcomes: Counter[str]) -> None:
    """Runs until it is cancelled, and counts each caller's statuses in `outcomes`."""
    timeout = aiohttp.ClientTimeout(PATIENCE_SECONDS)
    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(server.url, timeout=timeout, headers=headers) as session:

        async def call(name: str) -> None:
            path, body, has_key = _CALLERS[name]
            while True:
                data, outcome = body(next(_attempts)), "hung up"
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.post(
                        path, data=data, headers=key if has_key else {}
                    ) as reply:
                        outcome = str(reply.status)
                outcomes[f"{name}: {outcome}"] += 1
                await asyncio.sleep(RETRY_SECONDS if outcome == "429" else PAUSE_SECONDS)

        await gather_or_cancel([_hold_connections(server), *map(call, _CALLERS)])


async def _hold_connections(server: Server) -> None:
    """Keeps connections open that never finish their headers, and renews those that are closed."""

    async def hold() -> None:
        while True:
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
                try:
                    writer.write(b"POST /generate HTTP/1.1\r\n")
                    await reader.read()
                finally:
                    writer.close()
            await asyncio.sleep(PAUSE_SECONDS)

    await gather_or_cancel(hold() for _ in range(NUM_IDLE_CONNECTIONS))
