"""All the shards of a tensor-parallel group, from their load until one dies, hangs or fails."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import NoReturn, TypeVar, cast

from grpclib.client import Channel
from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.front.shards import exit_diagnosis
from tgi_py.front.shards.client import ConnectionLost, ShardClient, StepStream, receiving_errors
from tgi_py.front.shards.process import LocalShards
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.grpc_errors import unpack_fault
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.system.memory import memory_limit
from tgi_py.system.tasks import gather_or_cancel, run_with_watchdogs

T = TypeVar("T")

_HEARTBEATS_PER_TIMEOUT = 10
_LOAD_TIMEOUT_FACTOR = 4  # imports and compilers hold the GIL for long, which delays heartbeats
_EXIT_WAIT_SECONDS = 5  # a dead shard's socket closes before it has freed its memory and exited


class ShardGroup:
    """The tensor-parallel group: broadcasts calls to every shard, and monitors their health.

    `clients` has this host's shards in rank order, and then the other hosts. A group is not
    reused: after a restart there is a new one.
    """

    def __init__(
        self, local: LocalShards, timeout: float, hosts: Sequence[ShardClient] = ()
    ) -> None:
        self._local = local
        self._timeout = timeout
        self._exits = [asyncio.wrap_future(process.exit) for process in local.processes]
        self.clients = [
            ShardClient(f"Shard {index}", partial(Channel, path=process.path))
            for index, process in enumerate(local.processes)
        ]
        self.clients += hosts
        self._streams: list[StepStream] = []
        self._result_deadline = math.inf
        self.disconnected: asyncio.Future[None] = asyncio.Future()  # done after `disconnect`

    async def load(
        self, load: LoadRequest, on_progress: Callable[[LoadProgress], None]
    ) -> Capabilities:
        """Loads the model on every shard. Raises `Fault`.

        `load.rank` is the first shard's rank, and only that shard reports progress.
        """
        loads, rank = [], load.rank
        for index, client in enumerate(self.clients):
            if index < len(self._exits):
                client.name = f"Shard {rank}"
            shard_load = replace(load, rank=rank, local_rank=index, local_size=len(self._exits))
            loads.append(client.load(shard_load, on_progress if index == 0 else lambda _: None))
            rank += client.num_shards
        heartbeat_timeout = _LOAD_TIMEOUT_FACTOR * self._timeout
        return (await self._run_monitored(gather_or_cancel(loads), heartbeat_timeout))[0]

    async def serve(self, work: Callable[[], Awaitable[NoReturn]], answers: bool) -> NoReturn:
        """Opens the step streams, and runs `work` until a `Fault`.

        `work` may call `send`. It may call `receive` only if `answers` is true, which says that
        this group has rank 0, the only one that sends results.
        """

        async def with_streams() -> NoReturn:
            async with AsyncExitStack() as stack:
                self._streams = [await stack.enter_async_context(c.steps()) for c in self.clients]
                fault_only = range(1 if answers else 0, len(self.clients))
                faults = map(self._receive, fault_only)
                await run_with_watchdogs(work(), self._watch_exits(), *faults)

        await self._run_monitored(with_streams(), self._timeout)

    async def send(self, plan: pb.Plan) -> None:
        """Broadcasts a plan to every shard."""
        for client, stream in zip(self.clients, self._streams, strict=True):
            with receiving_errors(client.name):
                await stream.send_message(plan)

    async def receive(self, extra_seconds: float) -> pb.Result:
        """The oldest plan's result. It counts as a hang after the timeout plus `extra_seconds`."""
        self._result_deadline = time.monotonic() + self._timeout + extra_seconds
        result = await self._receive(0)
        self._result_deadline = math.inf
        return result

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        """Fills an adapter slot on every shard, and returns the most bytes that one used."""
        return max(
            await gather_or_cancel(client.load_adapter(slot, payload) for client in self.clients)
        )

    async def evict_adapter(self, slot: int) -> None:
        await gather_or_cancel(client.evict_adapter(slot) for client in self.clients)

    def disconnect(self) -> None:
        for client in self.clients:
            client.close()
        self.disconnected.cancel()

    async def replace_processes(self) -> None:
        """Kills this host's shards, and starts new processes once their memory is free."""
        self.disconnect()
        self._local.kill()
        await asyncio.wait(self._exits, timeout=self._timeout)
        self._local.respawn()

    async def _receive(self, index: int) -> pb.Result:
        name, stream = self.clients[index].name, self._streams[index]
        with receiving_errors(name):
            result = await stream.recv_message()
        if result is None:
            raise ConnectionLost(name)
        if result.fault:
            raise unpack_fault(result.fault)
        return result

    async def _run_monitored(self, work: Awaitable[T], heartbeat_timeout: float) -> T:
        """Runs `work` under heartbeats. If a shard process has died, that is the fault raised."""
        try:
            return await run_with_watchdogs(
                work, *(self._monitor(client, heartbeat_timeout) for client in self.clients)
            )
        except Fault as fault:
            # One shard's death breaks connections and collectives on all of them, so this
            # fault may be only a symptom. Give the exit status time to arrive.
            seconds = _EXIT_WAIT_SECONDS if isinstance(fault, ConnectionLost) else 0.1
            await asyncio.wait(self._exits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            raise self._find_dead_shard() or fault from None

    async def _monitor(self, client: ShardClient, heartbeat_timeout: float) -> NoReturn:
        while True:
            try:
                async with asyncio.timeout(heartbeat_timeout):
                    await client.heartbeat()
            except TimeoutError:
                problem = (
                    f"{client.name} gave no answer for {heartbeat_timeout:g} s while {client.phase}"
                )
                raise _hung_fault(problem) from None
            if time.monotonic() > self._result_deadline:
                raise _hung_fault(f"A step was more than {heartbeat_timeout:g} s late")
            await asyncio.sleep(self._timeout / _HEARTBEATS_PER_TIMEOUT)

    async def _watch_exits(self) -> NoReturn:
        """Nothing reads an idle shard's stream, and the next request must not share the blame."""
        await asyncio.wait(self._exits, return_when=asyncio.FIRST_COMPLETED)
        raise cast(Fault, self._find_dead_shard())

    def _find_dead_shard(self) -> Fault | None:
        for client, exited in zip(self.clients, self._exits, strict=False):
            if exited.done():
                exit = exited.result()
                peak = exit.peak_memory * len(self._exits)
                return exit_diagnosis.explain_exit(
                    client.name, client.phase, exit, peak, memory_limit()
                )
        return None


def _hung_fault(problem: str) -> Fault:
    return Fault(
        "shard-hung",
        problem,
        "check the device, and the network between hosts; on a slow machine, raise --shard-timeout",
    )
