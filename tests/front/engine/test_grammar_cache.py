"""Which grammars the front has the shard hold."""

import asyncio

import pytest

from tgi_py.errors import Overloaded
from tgi_py.front.engine.grammar_cache import MAX_BYTES_IN_USE, MAX_IDLE_BYTES, GrammarCache
from tgi_py.protocol.request import Grammar, GrammarKind

SIZE = MAX_IDLE_BYTES // 4


class Shard:
    def __init__(self):
        self.held, self.compiled, self.may_compile = {}, [], asyncio.Event()
        self.may_compile.set()

    async def compile_grammar(self, id, grammar):
        await self.may_compile.wait()
        self.held[id] = grammar.text
        self.compiled.append(grammar.text)
        return SIZE

    async def evict_grammar(self, id):
        self.held.pop(id, None)


def regex(text):
    return Grammar(GrammarKind.REGEX, str(text))


async def settled(cache):
    await asyncio.gather(*cache._evictions)


async def test_idle_grammars_are_bounded_in_bytes_and_one_in_use_is_never_evicted():
    cache = GrammarCache(shard := Shard())
    await cache.acquire(regex("waiting"))
    for number in range(64):
        for text in (number, "often"):
            cache.release(await cache.acquire(regex(text)))
    await settled(cache)
    assert sorted(shard.held.values()) == ["61", "62", "63", "often", "waiting"]
    assert shard.compiled.count("often") == 1


async def test_grammars_in_use_are_bounded_too():
    cache = GrammarCache(shard := Shard())
    held = [await cache.acquire(regex(number)) for number in range(MAX_BYTES_IN_USE // SIZE)]
    with pytest.raises(Overloaded):
        await cache.acquire(regex("more"))
    await settled(cache)
    assert "more" not in shard.held.values()
    cache.release(held[0])
    await cache.acquire(regex("more"))


async def test_a_shared_compile_stops_with_its_last_caller():
    cache = GrammarCache(shard := Shard())
    shard.may_compile.clear()
    callers = [asyncio.create_task(cache.acquire(regex(text))) for text in "aabb"]
    await asyncio.sleep(0)
    for caller in callers[:3]:
        caller.cancel()
    await asyncio.wait(callers[:3])
    shard.may_compile.set()
    await callers[3]
    await settled(cache)
    assert shard.compiled == ["b"]


async def test_a_restart_compiles_only_what_is_in_use():
    cache = GrammarCache(shard := Shard())
    await cache.acquire(regex("used"))
    cache.release(await cache.acquire(regex("idle")))
    shard.held.clear()
    assert not await cache.restore()
    assert list(shard.held.values()) == ["used"]
    await cache.acquire(regex("idle"))
    await settled(cache)
    assert sorted(shard.held.values()) == ["idle", "used"]
