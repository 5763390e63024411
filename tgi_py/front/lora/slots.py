"""Loads adapters into the shards' LoRA slots and evicts them, as `LoraSlotAllocator` decides."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from msgspec import msgpack

from tgi_py.errors import Fault, RequestError
from tgi_py.front.lora.cache import LoraCache
from tgi_py.front.lora.fetcher import LoraVersion
from tgi_py.front.lora.slot_allocator import LoraSlot, LoraSlotAllocator, SlotRequest
from tgi_py.protocol.lora_payload import PayloadHeader, pack, trim
from tgi_py.protocol.request import LoraMerge
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)


class LoraShards(Protocol):
    """The shards' control calls for adapters."""

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        """Loads an adapter into a LoRA slot, and returns its size on the device."""

    async def evict_adapter(self, slot: int) -> None: ...


@dataclass(frozen=True)
class MergedLora:
    """What fills one LoRA slot: an adapter, or a merge of several."""

    versions: tuple[LoraVersion, ...]
    merge: LoraMerge | None = None

    @cached_property
    def digest(self) -> bytes:
        if self.merge is None:
            return self.versions[0].digest
        recipe = [version.digest for version in self.versions], self.merge
        return hashlib.sha256(msgpack.encode(recipe)).digest()

    @cached_property
    def size(self) -> int:
        """An estimate of its bytes on a device, used until the shards report the true size."""
        return sum({key: n for v in self.versions for key, n in v.sizes.items()}.values())

    async def payload(self, cache: LoraCache) -> bytes:
        """The message from which a shard loads it."""
        trimmed = [
            await asyncio.to_thread(trim, version.targets, await cache.data(version))
            for version in self.versions
        ]
        members, data = [member for member, _ in trimmed], [data for _, data in trimmed]
        header = PayloadHeader(members, self.merge, seed=int.from_bytes(self.digest[:7]))
        return await asyncio.to_thread(pack, header, data)


@dataclass(frozen=True, slots=True)
class LoraLease:
    """A request's hold on a LoRA slot. The adapter is not evicted until `release` is called."""

    slot: int
    digest: bytes  # of all that affects the adapter's output
    release: Callable[[], None]


@dataclass(frozen=True, slots=True)
class LoadedLora:
    """The adapter in a LoRA slot, and the task that loads it."""

    lora: MergedLora
    loading: asyncio.Task[None]


class LoraSlotManager:
    """Leases LoRA slots to requests, and keeps the shards' slots in step with the allocator."""

    def __init__(self, shards: LoraShards, cache: LoraCache, slots: int, budget: int) -> None:
        self._shards, self._cache = shards, cache
        self._allocator = LoraSlotAllocator(slots, budget)
        self._waiting: dict[SlotRequest, tuple[MergedLora, asyncio.Event]] = {}
        self._loaded: dict[LoraSlot, LoadedLora] = {}
        self._unwanted: set[LoraSlot] = set()  # evicted as soon as they are idle
        # Loads and evictions run one at a time, in the order decided. That bounds their memory,
        # and how much they slow the running requests.
        self._change_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def acquire(self, lora: MergedLora) -> LoraLease:
        """Waits until the adapter has a LoRA slot and is loaded. Raises `Fault`."""
        if lora.size > self._allocator.budget:
            raise Fault(
                "adapter-too-large",
                f"The adapter needs {lora.size:,} bytes, of {self._allocator.budget:,} in all",
                "raise --adapter-memory-fraction",
            )
        request, granted = SlotRequest(lora.digest, lora.size), asyncio.Event()

        def release() -> None:
            self._waiting.pop(request, None)
            self._allocator.remove(request)
            self._reconcile()

        self._waiting[request] = lora, granted
        self._allocator.add(request)
        try:
            self._reconcile()
            await granted.wait()
            assert request.lora_slot is not None
            await asyncio.shield(self._loaded[request.lora_slot].loading)
        except BaseException:
            release()
            raise
        return LoraLease(request.lora_slot.slot, request.key, release)

    def slot_of(self, digest: bytes) -> tuple[LoraSlot, bool] | None:
        """An adapter's LoRA slot, if it has one, and whether its load has ended."""
        lora_slot = self._allocator.resident.get(digest)
        return (lora_slot, self._loaded[lora_slot].loading.done()) if lora_slot else None

    def evict_when_idle(self, versions: set[LoraVersion]) -> None:
        """Evicts these adapters as soon as their requests have ended."""
        self._unwanted |= {
            key for key, each in self._loaded.items() if versions & {*each.lora.versions}
        }
        self._reconcile()

    async def restore(self, on_each: Callable[[int], None]) -> set[int]:
        """Reloads the adapters in use after a restart. Returns the LoRA slots where that failed."""
        lost = set()
        async with self._change_lock:
            loaded = [(key, each.lora) for key, each in self._loaded.items() if each.loading.done()]
            for lora_slot, lora in loaded:
                try:
                    if lora_slot.users:
                        on_each(lora_slot.slot)
                        await self._send_to_shards(lora_slot, lora)
                        continue
                except Fault as fault:
                    log.warning("An adapter was lost in the restart: %s", fault)
                    lost.add(lora_slot.slot)
                if lora_slot in self._loaded:
                    self._unwanted.add(lora_slot)
                    self._reconcile()
        return lost

    async def close(self) -> None:
        await cancel_and_wait([*self._tasks])

    def _reconcile(self) -> None:
        """Advances the allocator, and starts the evictions and loads that it decides on."""
        idle = [lora_slot for lora_slot in self._unwanted if not lora_slot.users]
        for lora_slot in idle:
            self._allocator.evict(lora_slot)
        evicted, granted = self._allocator.advance()
        for lora_slot in idle + evicted:
            self._unwanted.discard(lora_slot)
            del self._loaded[lora_slot]
            self._spawn(self._evict(lora_slot))
        for request in granted:
            lora, event = self._waiting.pop(request)
            assert request.lora_slot is not None
            if request.lora_slot not in self._loaded:
                self._loaded[request.lora_slot] = LoadedLora(
                    lora, self._spawn(self._load(request.lora_slot, lora))
                )
            event.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def reap(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, Fault | RequestError):
                log.error("An adapter's slot could not be changed", exc_info=error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(reap)
        return task

    async def _load(self, lora_slot: LoraSlot, lora: MergedLora) -> None:
        try:
            async with self._change_lock:
                if lora_slot in self._loaded and lora_slot.users:
                    await self._send_to_shards(lora_slot, lora)
                elif lora_slot in self._loaded:  # its callers left while it waited
                    self._unwanted.add(lora_slot)
                    self._reconcile()
        except Exception:
            if lora_slot in self._loaded:
                self._unwanted.add(lora_slot)
                self._reconcile()
            raise

    async def _send_to_shards(self, lora_slot: LoraSlot, lora: MergedLora) -> None:
        lora_slot.size = await self._shards.load_adapter(
            lora_slot.slot, await lora.payload(self._cache)
        )

    async def _evict(self, lora_slot: LoraSlot) -> None:
        async with self._change_lock:
            await self._shards.evict_adapter(lora_slot.slot)
