"""Keeps the shards running: loads them, restarts them after a fault, and detects a crash loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NoReturn, Protocol, TypeVar

from msgspec.structs import replace

from tgi_py.errors import Fault, Unavailable
from tgi_py.front.shards.client import ConnectionLost
from tgi_py.front.shards.group import ShardGroup
from tgi_py.front.shards.hosts import RemoteHosts
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.shards.progress_log import ProgressLog
from tgi_py.front.startup.download import ModelDownload
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.packing import pack
from tgi_py.protocol.pooling import PoolingParams
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import Admit, StepPlan
from tgi_py.protocol.worker import Capabilities
from tgi_py.telemetry.instruments import Counter

T = TypeVar("T")

SHUTTING_DOWN = "the server is shutting down"
# This many futile runs in a row are a crash loop. A run of the shards is futile if it is short,
# finishes no request, and ends with no caller's work in flight. So no request can cause one.
MAX_FUTILE_RUNS = 5
_STABLE_RUN_SECONDS = 60
_REJOIN_TIMEOUT_FACTOR = 2  # other hosts get this many --shard-timeouts to join again
_RELOAD_TIMEOUT_FACTOR = 10  # times that timeout or the first load's time, whichever is longer

log = logging.getLogger(__name__)


class SupervisedLoop(Protocol):
    """What the supervisor needs of the engine's step loop."""

    num_finished: int  # requests, since the start

    @property
    def capabilities(self) -> Capabilities:
        """The limits that it plans by."""

    async def run(self, shards: ShardGroup) -> NoReturn:
        """Runs steps until the shards fail."""

    def handle_crash(self, has_other_cause: bool) -> bool:
        """Queues the running requests again. Returns whether any request was in the crash."""

    def reset(self, capabilities: Capabilities) -> None:
        """Adopts the limits of restarted shards."""


class Supervisor:
    """Loads the model on the shards, and restarts them all when one dies or hangs.

    Control calls (grammars and LoRA adapters) wait through a restart.
    """

    def __init__(
        self,
        load: LoadRequest,
        download: ModelDownload,
        local: LocalShards,
        hosts: RemoteHosts | None,
    ) -> None:
        self.serving = False
        self._load_request = load
        self._download = download
        self._local = local
        self._hosts = hosts
        self._timeout = load.settings.shard_timeout
        self._group: ShardGroup | None = None
        self._loaded: asyncio.Future[ShardGroup | None] = asyncio.Future()  # None once closed
        self._load_seconds = 0.0
        self._calls_in_flight: set[object] = set()  # control calls sent to the current group

    async def start(self) -> Capabilities:
        """Loads the model for the first time. A failure is not retried: it would only recur."""
        await self._form_group(None)
        started_at = monotonic()
        capabilities = await self._load_group()
        self._load_seconds = monotonic() - started_at
        self._loaded.set_result(self._current_group)
        self.serving = True
        return capabilities

    async def run(
        self,
        step_loop: SupervisedLoop,
        restore: Callable[[], Awaitable[None]],
        restart_counter: Counter,
    ) -> NoReturn:
        """Runs the step loop, restarting the shards after each fault. Raises `Fault` to give up.

        `restore` gives new shards the adapters and grammars of the requests in flight.
        """

        async def serve() -> NoReturn:
            if not self.serving:
                await self._probe()
                self._loaded.set_result(self._current_group)
                await restore()
                self.serving = True
                log.info("The shards are back")
            await step_loop.run(self._current_group)

        num_futile_runs = 0
        while True:
            num_finished, loaded_at = step_loop.num_finished, None
            if not self.serving:  # as at a start, a fault in the weights is not retried
                await self._download.verify_again()
            try:
                if not self.serving:
                    await self._reload(step_loop)
                loaded_at = monotonic()
                await self._current_group.serve(serve, answers=True)
            except Fault as fault:
                # With `_loaded` done and nothing served, the shards died in `restore`.
                had_calls = bool(self._calls_in_flight) or (
                    self._loaded.done() and not self.serving
                )
                self._calls_in_flight = set()
                self.serving = False
                if self._loaded.done():
                    self._loaded = asyncio.Future()
                was_stable = loaded_at is not None and monotonic() - loaded_at > _STABLE_RUN_SECONDS
                had_work = step_loop.handle_crash(has_other_cause=had_calls) or had_calls
                progressed = had_work or was_stable or step_loop.num_finished > num_finished
                num_futile_runs = 0 if progressed else num_futile_runs + 1
                if num_futile_runs >= MAX_FUTILE_RUNS:
                    problem = f"The shards failed {num_futile_runs} times in a row. {fault.problem}"
                    raise Fault("crash-loop", problem, fault.remedy) from None
                log.error("%s Restarting the shards; running requests will resume.", fault)
            restart_counter.add(1)
            if self._hosts:
                self._hosts.dismiss()
            await self._current_group.replace_processes()
            await self._form_group(_REJOIN_TIMEOUT_FACTOR * self._timeout)

    def close(self) -> None:
        """Disconnects from the shards. Waiting and later control calls raise `Unavailable`."""
        self.serving = False
        if self._group:
            self._group.disconnect()
        if self._loaded.done():
            self._loaded = asyncio.Future()
        self._loaded.set_result(None)

    async def compile_grammar(self, id: int, grammar: Grammar) -> int:
        return await self._control_call(lambda group: group.clients[0].compile_grammar(id, grammar))

    async def evict_grammar(self, id: int) -> None:
        await (await self._loaded_group()).clients[0].evict_grammar(id)

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        """Fills an adapter slot on every shard, and returns the most bytes that one used."""
        return await self._control_call(lambda group: group.load_adapter(slot, payload))

    async def evict_adapter(self, slot: int) -> None:
        await self._control_call(lambda group: group.evict_adapter(slot))

    @property
    def _current_group(self) -> ShardGroup:
        assert self._group
        return self._group

    async def _control_call(self, call: Callable[[ShardGroup], Awaitable[T]]) -> T:
        """Retries only once after a restart, since the call itself may be what kills a shard."""
        group = await self._loaded_group()
        try:
            return await self._call_group(call, group)
        except ConnectionLost:
            await asyncio.wait([group.disconnected], timeout=self._timeout)
            return await self._call_group(call, await self._loaded_group())

    async def _call_group(self, call: Callable[[ShardGroup], Awaitable[T]], group: ShardGroup) -> T:
        """An unanswered call stays in `_calls_in_flight`, as a possible cause of the crash."""
        calls, token, is_lost = self._calls_in_flight, object(), False
        calls.add(token)
        try:
            return await call(group)
        except ConnectionLost:
            is_lost = True
            raise
        finally:
            if not is_lost:
                calls.discard(token)

    async def _loaded_group(self) -> ShardGroup:
        if group := await asyncio.shield(self._loaded):
            return group
        raise Unavailable(SHUTTING_DOWN)

    async def _form_group(self, seconds: float | None) -> None:
        remote_clients = await self._hosts.wait_for_all(seconds) if self._hosts else []
        self._group = ShardGroup(self._local, self._timeout, remote_clients)

    async def _load_group(self) -> Capabilities:
        settings = self._load_request.settings
        rendezvous = self._local.fresh_rendezvous()
        if self._hosts:
            rendezvous = f"tcp://{settings.master_addr}:{settings.master_port}"
        load = replace(
            self._load_request,
            rendezvous=rendezvous,
            checkpoint=self._download.checkpoint,
            draft_checkpoint=self._download.draft_checkpoint,
        )
        capabilities = await self._current_group.load(load, ProgressLog())
        prefix_caching = capabilities.prefix_caching and settings.prefix_caching
        return replace(capabilities, prefix_caching=prefix_caching)

    async def _reload(self, step_loop: SupervisedLoop) -> None:
        seconds = _RELOAD_TIMEOUT_FACTOR * max(self._timeout, self._load_seconds)
        try:
            async with asyncio.timeout(seconds):
                new = await self._load_group()
        except TimeoutError:
            problem = f"The new shards did not load in {seconds:.0f} s"
            raise Fault("shard-hung", problem, "check the device and the storage") from None
        await self._download.check_unchanged()
        old = step_loop.capabilities
        if new.max_length < old.max_length or new.adapter_slots < old.adapter_slots:
            raise Fault(
                "memory-shrank",
                "The new shards found less memory than the first, too little for the same limits",
                "stop what else has taken the memory, or start the server again",
            )
        step_loop.reset(new)

    async def _probe(self) -> None:
        """Runs one token, so that no request is blamed if the shards crash on any step."""
        spec = self._load_request.spec
        admit = Admit(
            slot=0, tokens=[0], prompt_length=1, num_cached_tokens=0, max_length=2, eos_token_ids=()
        )
        if spec and not spec.task.generates:
            admit.max_length, admit.pooling = 1, PoolingParams()
        for plan in (
            StepPlan(admits=[admit], new_blocks=[(0, 0)], rows=[(0, 1)]),
            StepPlan(freed_slots=[0]),
        ):
            await self._current_group.send(pb.Plan(packed=pack(plan)))
            await self._current_group.receive(extra_seconds=self._timeout)
