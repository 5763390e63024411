"""Moves adapters into the shards' slots and out again, as `scheduler.adapters` decides."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from msgspec import msgpack

from tgi_py.errors import Fault, RequestError
from tgi_py.front.lora.cache import LoraCache, LoraVersion
from tgi_py.front.lora.slot_allocator import LoraSlot, LoraSlotAllocator, SlotRequest
from tgi_py.protocol.lora_payload import LoraHeader, PayloadHeader, pack
from tgi_py.protocol.request import LoraMerge
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)


class LoraShards(Protocol):
    async def load_adapter(self, slot: int, payload: bytes) -> int: ...

    async def evict_adapter(self, slot: int) -> None: ...


@dataclass(frozen=True)
class MergedLora:
    """What fills one slot: an adapter, or a merge of several."""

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
        """On a device. It is a guess, until the shards have told."""
        return sum({key: n for v in self.versions for key, n in v.sizes.items()}.values())

    async def payload(self, library: LoraCache) -> bytes:
        data = [await library.data(version) for version in self.versions]
        members = [LoraHeader(v.targets, len(d)) for v, d in zip(self.versions, data, strict=True)]
        bundle = PayloadHeader(members, self.merge, seed=int.from_bytes(self.digest[:7]))
        return await asyncio.to_thread(pack, bundle, data)


@dataclass(frozen=True, slots=True)
class LoraLease:
    """A request's hold on a slot, which keeps its adapter until it is released."""

    slot: int
    digest: bytes  # of all that decides the adapter's arithmetic
    release: Callable[[], None]


@dataclass(frozen=True, slots=True)
class LoadedLora:
    blend: MergedLora
    loading: asyncio.Task[None]


class LoraSlotManager:
    def __init__(self, shards: LoraShards, library: LoraCache, slots: int, budget: int) -> None:
        self._shards, self._library = shards, library
        self._residency = LoraSlotAllocator(slots, budget)
        self._waiting: dict[SlotRequest, tuple[MergedLora, asyncio.Event]] = {}
        self._tenants: dict[LoraSlot, LoadedLora] = {}
        self._leaving: set[LoraSlot] = set()  # once they are idle
        # One change at a time, in the order decided: it bounds memory, and the toll on steps.
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def acquire(self, blend: MergedLora) -> LoraLease:
        """Waits for room, and for the load. Raises `Fault`."""
        if blend.size > self._residency.budget:
            raise Fault(
                "adapter-too-large",
                f"The adapter needs {blend.size:,} bytes, of {self._residency.budget:,} in all",
                "raise --adapter-memory-fraction",
            )
        claim, seated = SlotRequest(blend.digest, blend.size), asyncio.Event()

        def release() -> None:
            self._waiting.pop(claim, None)
            self._residency.remove(claim)
            self._settle()

        self._waiting[claim] = blend, seated
        self._residency.add(claim)
        try:
            self._settle()
            await seated.wait()
            assert claim.seat is not None
            await asyncio.shield(self._tenants[claim.seat].loading)
        except BaseException:
            release()
            raise
        return LoraLease(claim.seat.slot, claim.key, release)

    def seat_of(self, digest: bytes) -> tuple[LoraSlot, bool] | None:
        """An adapter's seat, and whether it has been loaded."""
        seat = self._residency.seats.get(digest)
        return (seat, self._tenants[seat].loading.done()) if seat else None

    def dismiss(self, versions: set[LoraVersion]) -> None:
        """Frees the slots that hold these, as soon as their requests have ended."""
        self._leaving |= {s for s, t in self._tenants.items() if versions & {*t.blend.versions}}
        self._settle()

    async def restore(self) -> set[int]:
        """Refills new shards with the adapters in use. Returns the slots where that failed."""
        lost = set()
        async with self._changing:
            loaded = [(seat, t.blend) for seat, t in self._tenants.items() if t.loading.done()]
            for seat, blend in loaded:
                try:
                    if seat.users:
                        await self._fill(seat, blend)
                        continue
                except Fault as fault:
                    log.warning("An adapter was lost in the restart: %s", fault)
                    lost.add(seat.slot)
                if seat in self._tenants:
                    self._leaving.add(seat)
                    self._settle()
        return lost

    async def close(self) -> None:
        await cancel_and_wait([*self._tasks])

    def _settle(self) -> None:
        left = [seat for seat in self._leaving if not seat.users]
        for seat in left:
            self._residency.vacate(seat)
        vacated, seated = self._residency.advance()
        for seat in left + vacated:
            self._leaving.discard(seat)
            del self._tenants[seat]
            self._spawn(self._evict(seat))
        for claim in seated:
            blend, event = self._waiting.pop(claim)
            assert claim.seat is not None
            if claim.seat not in self._tenants:
                self._tenants[claim.seat] = LoadedLora(
                    blend, self._spawn(self._load(claim.seat, blend))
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

    async def _load(self, seat: LoraSlot, blend: MergedLora) -> None:
        try:
            async with self._changing:
                if seat in self._tenants:
                    await self._fill(seat, blend)
        except Exception:
            if seat in self._tenants:
                self._leaving.add(seat)
                self._settle()
            raise

    async def _fill(self, seat: LoraSlot, blend: MergedLora) -> None:
        seat.size = await self._shards.load_adapter(seat.slot, await blend.payload(self._library))

    async def _evict(self, seat: LoraSlot) -> None:
        async with self._changing:
            await self._shards.evict_adapter(seat.slot)
