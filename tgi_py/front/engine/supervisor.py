"""Keeps the shards running: loads them, replaces them after a fault, and knows when to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from tgi_py.errors import Fault, Unavailable
from tgi_py.front.engine.step_loop import StepLoop
from tgi_py.front.shards.client import ConnectionLost
from tgi_py.front.shards.group import ShardGroup
from tgi_py.front.shards.hosts import RemoteHosts
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.shards.progress_log import ProgressLog
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.packing import pack
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import Admit, StepPlan
from tgi_py.protocol.worker import Capabilities
from tgi_py.telemetry.instruments import Counter

T = TypeVar("T")

SHUTTING_DOWN = "the server is shutting down"
MOST_FUTILE_LIVES = 5  # in a row: each was short, finished no request and found none to blame
_LONG_LIFE_SECONDS = 60
_REJOIN_TIMEOUTS = 2
_RELOAD_TIMEOUTS = 10

log = logging.getLogger(__name__)


class Supervisor:
    """Its control calls wait through a restart."""

    def __init__(self, load: LoadRequest, local: LocalShards, hosts: RemoteHosts | None) -> None:
        self.serving = False
        self._load = load
        self._local = local
        self._hosts = hosts
        self._timeout = load.settings.shard_timeout
        self._group: ShardGroup | None = None
        self._loaded: asyncio.Future[ShardGroup | None] = asyncio.Future()  # None once closed
        self._load_seconds = 0.0

    async def start(self) -> Capabilities:
        """The first load. It is not tried again, since it would only fail the same way."""
        await self._assemble(None)
        began = monotonic()
        capabilities = await self._load_group()
        self._load_seconds = monotonic() - began
        self.serving = True
        return capabilities

    async def run(
        self, driver: StepLoop, restore: Callable[[], Awaitable[None]], restarts: Counter
    ) -> NoReturn:
        """Drives the shards, life after life. Raises `Fault` when it gives up."""

        async def serve() -> NoReturn:
            if not self.serving:
                await self._probe()
                await restore()
                self.serving = True
                log.info("The shards are back")
            await driver.drive(self._current)

        futile = 0
        while True:
            finished, loaded_at = driver.finished, None
            try:
                if not self.serving:
                    await self._reload(driver)
                loaded_at = monotonic()
                await self._current.serve(serve, answers=True)
            except Fault as fault:
                self.serving = False
                if self._loaded.done():
                    self._loaded = asyncio.Future()
                long = loaded_at is not None and monotonic() - loaded_at > _LONG_LIFE_SECONDS
                futile = 0 if driver.crashed() or long or driver.finished > finished else futile + 1
                if futile >= MOST_FUTILE_LIVES:
                    found = f"The shards failed {futile} times in a row. {fault.problem}"
                    raise Fault("crash-loop", found, fault.remedy) from None
                log.error("%s Restarting the shards; running requests will resume.", fault)
            restarts.add(1)
            if self._hosts:
                self._hosts.dismiss()
            await self._current.replace_processes()
            await self._assemble(_REJOIN_TIMEOUTS * self._timeout)

    def close(self) -> None:
        self.serving = False
        if self._group:
            self._group.disconnect()
        if self._loaded.done():
            self._loaded = asyncio.Future()
        self._loaded.set_result(None)

    async def compile_grammar(self, grammar: Grammar) -> None:
        await self._call(lambda group: group.clients[0].compile_grammar(grammar))

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        return await self._call(lambda group: group.load_adapter(slot, payload))

    async def evict_adapter(self, slot: int) -> None:
        await self._call(lambda group: group.evict_adapter(slot))

    @property
    def _current(self) -> ShardGroup:
        assert self._group
        return self._group

    async def _call(self, call: Callable[[ShardGroup], Awaitable[T]]) -> T:
        """Tries again just once, since the call itself may be what kills a shard."""
        group = await self._loaded_group()
        try:
            return await call(group)
        except ConnectionLost:
            await asyncio.wait([group.over], timeout=self._timeout)
            return await call(await self._loaded_group())

    async def _loaded_group(self) -> ShardGroup:
        if group := await asyncio.shield(self._loaded):
            return group
        raise Unavailable(SHUTTING_DOWN)

    async def _assemble(self, seconds: float | None) -> None:
        others = await self._hosts.gather(seconds) if self._hosts else []
        self._group = ShardGroup(self._local, self._timeout, others)

    async def _load_group(self) -> Capabilities:
        settings = self._load.settings
        rendezvous = self._local.fresh_rendezvous()
        if self._hosts:
            rendezvous = f"tcp://{settings.master_addr}:{settings.master_port}"
        load = replace(self._load, rendezvous=rendezvous)
        capabilities = await self._current.load(load, ProgressLog())
        self._loaded.set_result(self._current)
        sharing = capabilities.prefix_caching and settings.prefix_caching
        return replace(capabilities, prefix_caching=sharing)

    async def _reload(self, driver: StepLoop) -> None:
        seconds = _RELOAD_TIMEOUTS * max(self._timeout, self._load_seconds)
        try:
            async with asyncio.timeout(seconds):
                new = await self._load_group()
        except TimeoutError:
            found = f"The new shards did not load in {seconds:.0f} s"
            raise Fault("shard-hung", found, "check the device and the storage") from None
        old = driver.scheduler.capabilities
        if new.max_length < old.max_length or new.adapter_slots < old.adapter_slots:
            raise Fault(
                "memory-shrank",
                "The new shards found less memory than the first, too little for the same limits",
                "stop what else has taken the memory, or start the server again",
            )
        driver.scheduler.reset(new)

    async def _probe(self) -> None:
        """One token, so that shards which crash on any step get no request blamed for it."""
        admit = Admit(
            slot=0, tokens=[0], prompt_length=1, num_cached_tokens=0, max_length=2, eos_token_ids=()
        )
        for plan in (
            StepPlan(admits=[admit], new_blocks=[(0, 0)], rows=[(0, 1)]),
            StepPlan(freed_slots=[0]),
        ):
            await self._current.send(pb.Plan(packed=pack(plan)))
            await self._current.receive(allowance=self._timeout)
