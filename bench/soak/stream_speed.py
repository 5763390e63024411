"""How much of its speed a well-behaved stream keeps among hostile callers."""

import asyncio
import statistics
import time
from collections import Counter

import aiohttp

from bench.soak import hostile
from tests.support.server import Server
from tgi_py.system.tasks import cancel_and_wait

_NUM_TOKENS = 400
_BODY = {
    "prompt": "Once",
    "max_tokens": _NUM_TOKENS,
    "ignore_eos": True,
    "temperature": 0,
    "stream": True,
}


async def share_kept(server: Server, key: dict[str, str], rounds: int) -> float:
    """The median speed with them over the median without, measured in turns."""
    alone, harassed, outcomes = [], [], Counter[str]()
    async with aiohttp.ClientSession(server.url, headers=key) as session:
        await _seconds(session)
        for _ in range(rounds):
            alone.append(await _seconds(session))
            neighbours = asyncio.create_task(hostile.harass(server, key, outcomes))
            await asyncio.sleep(hostile.PAUSE_SECONDS)
            harassed.append(await _seconds(session))
            await cancel_and_wait([neighbours])
            await asyncio.sleep(hostile.PATIENCE_SECONDS)  # for their work to end
    for name, seconds in (("alone", alone), ("among hostile callers", harassed)):
        print(f"Tokens a second, {name}:", *(f"{_NUM_TOKENS / each:.1f}" for each in seconds))
    print("Hostile callers:", dict(sorted(outcomes.items())))
    return statistics.median(alone) / statistics.median(harassed)


async def _seconds(session: aiohttp.ClientSession) -> float:
    began = time.monotonic()
    async with session.post("/v1/completions", json=_BODY, raise_for_status=True) as response:
        await response.read()
    return time.monotonic() - began
