"""Keeps the latest version of each adapter, and the bytes of those that were used last."""

import asyncio
import logging
from collections import Counter, OrderedDict
from time import monotonic

from tgi_py.errors import Fault, first_fault
from tgi_py.front.lora.fetcher import LoraFetcher, LoraSource, LoraVersion
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.settings import Settings
from tgi_py.store.errors import HubUnreachable
from tgi_py.store.location import HubRepo, LocalFolder
from tgi_py.system.memory import available_memory
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)

FRESH_SECONDS = 30.0  # how long a remote lookup, and its check of the token, stays valid
_MAX_LOOKUPS = 1024


class LoraCache:
    """The front's cache of adapters: their latest versions, and an LRU of their bytes."""

    def __init__(self, settings: Settings, lora_targets: LoraTargets) -> None:
        self._settings = settings
        self._fetcher = LoraFetcher(settings, lora_targets)
        self._lookups: OrderedDict[LoraSource, tuple[float, LoraVersion]] = OrderedDict()
        self._pending: dict[LoraSource, asyncio.Task[LoraVersion]] = {}
        self._num_waiting: Counter[asyncio.Task[LoraVersion]] = Counter()
        self._memory: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._memory_budget = available_memory() * settings.adapter_memory_fraction

    async def find(self, source: LoraSource, *, afresh: bool = False) -> LoraVersion:
        """Returns the adapter's current version, fetching it if need be. Raises `Fault`.

        A remote source is checked at most once in `FRESH_SECONDS`, unless `afresh` is set.
        Concurrent calls share one lookup, which stops when the last of them is cancelled.
        """
        if not isinstance(source.location, HubRepo):
            source = source._replace(caller=None)
        checked_at, version = self._lookups.get(source, (0.0, None))
        stale = afresh or isinstance(source.location, LocalFolder)
        if version and not stale and monotonic() - checked_at < FRESH_SECONDS:
            return version
        if source not in self._pending:
            task = self._pending[source] = asyncio.create_task(self._refresh(source))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        task = self._pending[source]
        self._num_waiting[task] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._num_waiting[task] -= 1
            if not self._num_waiting[task]:
                del self._num_waiting[task]
                if task.cancel():
                    self._forget_pending(source, task)

    async def data(self, version: LoraVersion) -> bytes:
        """An adapter's bytes, from memory, disk or its source. Raises `Fault` if they changed."""
        data = self._memory.get(version.checksum) or await self._reload(version)
        self._cache_bytes(version, data)
        return data

    def versions(self) -> list[LoraVersion]:
        return list(dict.fromkeys(version for _, version in self._lookups.values()))

    def holds(self, version: LoraVersion) -> bool:
        """Whether the adapter's bytes are in memory."""
        return version.checksum in self._memory

    def forget(self, versions: set[LoraVersion]) -> None:
        for source, (_, version) in list(self._lookups.items()):
            if version in versions:
                del self._lookups[source]
        self._fetcher.forget(versions)
        for version in versions:
            self._memory.pop(version.checksum, None)

    async def aclose(self) -> None:
        await cancel_and_wait([*self._pending.values()])
        await self._fetcher.aclose()

    async def _refresh(self, source: LoraSource) -> LoraVersion:
        try:
            version = await self._latest_version(source)
        except Fault as fault:
            # The Hub has accepted this same token before, so keep serving through its outage.
            _, previous = self._lookups.pop(source, (0.0, None))
            if previous is None or not isinstance(first_fault(fault), HubUnreachable):
                raise
            log.warning("%s, so the adapter at hand is used", fault.problem)
            version = previous
        finally:
            self._forget_pending(source, asyncio.current_task())
        self._lookups[source] = monotonic(), version
        self._lookups.move_to_end(source)
        if len(self._lookups) > _MAX_LOOKUPS:
            self._lookups.popitem(last=False)
        return version

    def _forget_pending(self, source: LoraSource, task: object) -> None:
        if self._pending.get(source) is task:
            del self._pending[source]

    async def _latest_version(self, source: LoraSource) -> LoraVersion:
        version, data = await self._fetcher.latest(source)
        if data is not None:
            self._cache_bytes(version, data)
        return version

    async def _reload(self, version: LoraVersion) -> bytes:
        if (data := await self._fetcher.reload(version)) is None:
            self.forget({version})
            problem = f"The adapter at {version.query.location} has changed since it was loaded"
            raise Fault("adapter-changed", problem, "ask again, or load it again if it is named")
        return data

    def _cache_bytes(self, version: LoraVersion, data: bytes) -> None:
        """Marks the bytes as most recently used, and evicts others to stay within the limits."""
        memory, max_entries = self._memory, 2 * self._settings.max_active_adapters
        memory[version.checksum] = data
        memory.move_to_end(version.checksum)
        while len(memory) > 1 and (
            len(memory) > max_entries or sum(map(len, memory.values())) > self._memory_budget
        ):
            memory.popitem(last=False)
