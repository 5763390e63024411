"""Decides which compiled grammars the shard holds: all that are in use, and recent ones."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from tgi_py.errors import Fault, Overloaded, RequestError
from tgi_py.protocol.request import Grammar
from tgi_py.system.tasks import cancel_and_wait

MAX_IDLE_BYTES = 128 << 20
MAX_BYTES_IN_USE = 1 << 30
_MIN_BYTES = 512 << 10  # that a grammar counts for, which also bounds their number


class GrammarShards(Protocol):
    """The shards' control calls for grammars."""

    async def compile_grammar(self, id: int, grammar: Grammar) -> int:
        """Returns a bound on the bytes that it takes. Cancelling it stops the work."""

    async def evict_grammar(self, id: int) -> None: ...


@dataclass(eq=False)
class CachedGrammar:
    """A grammar that the shard holds, or is compiling."""

    id: int
    grammar: Grammar
    compiling: asyncio.Task[None] = field(init=False)
    num_users: int = 0
    num_bytes: int = 0  # 0 until it is compiled
    is_stale: bool = False  # it takes no new user, and goes with its last


class GrammarCache:
    """Leases compiled grammars to requests. One is never evicted while a request holds it."""

    def __init__(self, shards: GrammarShards) -> None:
        self._shards = shards
        self._ids = count()
        self._entries: dict[int, CachedGrammar] = {}  # by id, stale ones too
        self._current: dict[Grammar, CachedGrammar] = {}
        self._idle: OrderedDict[int, CachedGrammar] = OrderedDict()  # least recently used first
        self._evictions: set[asyncio.Task[None]] = set()

    async def acquire(self, grammar: Grammar) -> CachedGrammar:
        """Waits until the shard holds the grammar. Pair it with `release`. Raises `RequestError`.

        Callers share a compile, which stops when the last of them is cancelled.
        """
        if (entry := self._current.get(grammar)) is None:
            entry = self._current[grammar] = CachedGrammar(next(self._ids), grammar)
            self._entries[entry.id] = entry
            entry.compiling = asyncio.create_task(self._compile(entry))
        entry.num_users += 1
        self._idle.pop(entry.id, None)
        try:
            await asyncio.shield(entry.compiling)
        except BaseException:
            self.release(entry)
            raise
        return entry

    def mark_stale(self, entry: CachedGrammar) -> None:
        """Has the next request compile it again. Those that hold it keep it."""
        entry.is_stale = True
        if self._current.get(entry.grammar) is entry:
            del self._current[entry.grammar]

    def release(self, entry: CachedGrammar) -> None:
        entry.num_users -= 1
        if entry.num_users:
            return
        if entry.is_stale or not entry.num_bytes:
            self._evict(entry)
            return
        self._idle[entry.id] = entry
        excess = sum(each.num_bytes for each in self._idle.values()) - MAX_IDLE_BYTES
        while excess > 0:
            oldest = next(iter(self._idle.values()))
            excess -= oldest.num_bytes
            self._evict(oldest)

    async def restore(
        self, on_each: Callable[[CachedGrammar], None] = lambda _: None
    ) -> set[CachedGrammar]:
        """Compiles the grammars in use again after a restart. Returns those that failed."""
        held = [entry for entry in self._entries.values() if entry.num_bytes]
        for entry in held:
            self.mark_stale(entry)
        lost = set()
        for entry in held:
            try:
                if entry.num_users:
                    on_each(entry)
                    await self._shards.compile_grammar(entry.id, entry.grammar)
            except (Fault, RequestError):
                lost.add(entry)
            if not entry.num_users:  # its last request left meanwhile
                self._evict(entry)
        return lost

    async def close(self) -> None:
        compiles = [entry.compiling for entry in self._entries.values()]
        await cancel_and_wait([*compiles, *self._evictions])

    async def _compile(self, entry: CachedGrammar) -> None:
        try:
            num_bytes = await self._shards.compile_grammar(entry.id, entry.grammar)
        except Fault as fault:
            raise RequestError(f"the grammar could not be compiled: {fault.problem}") from None
        in_use = sum(each.num_bytes for each in self._entries.values() if each.num_users)
        if in_use + num_bytes > MAX_BYTES_IN_USE:
            raise Overloaded("The grammars of other requests fill the memory for grammars")
        entry.num_bytes = max(num_bytes, _MIN_BYTES)

    def _evict(self, entry: CachedGrammar) -> None:
        self.mark_stale(entry)
        self._entries.pop(entry.id, None)
        self._idle.pop(entry.id, None)
        entry.compiling.cancel()
        task = asyncio.create_task(self._tell_shards(entry))
        self._evictions.add(task)
        task.add_done_callback(self._evictions.discard)

    async def _tell_shards(self, entry: CachedGrammar) -> None:
        await asyncio.gather(entry.compiling, return_exceptions=True)
        with suppress(Fault, RequestError):  # shards that are gone hold nothing
            await self._shards.evict_grammar(entry.id)
