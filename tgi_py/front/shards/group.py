"""One life of the shards, from their load until one of them dies, hangs or fails."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import NoReturn, TypeVar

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

_BEATS_PER_TIMEOUT = 10
_LOADING_PATIENCE = 4  # imports and compilers hold the GIL for long spells
_DYING_SECONDS = 5  # from a closed socket to the exit status, while memory is given back


class ShardGroup:
    """This host's shards, in rank order, and then the other hosts."""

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
        self._result_due = math.inf
        self.disconnected: asyncio.Future[None] = asyncio.Future()

    async def load(self, load: LoadRequest, report: Callable[[LoadProgress], None]) -> Capabilities:
        """`load.rank` is the first shard's, and only that one reports. Raises `Fault`."""
        loads, rank = [], load.rank
        for index, client in enumerate(self.clients):
            if index < len(self._exits):
                client.name = f"Shard {rank}"
            own = replace(load, rank=rank, local_rank=index, local_size=len(self._exits))
            loads.append(client.load(own, report if index == 0 else lambda _: None))
            rank += client.shards
        return (await self._watched(gather_or_cancel(loads), _LOADING_PATIENCE * self._timeout))[0]

    async def serve(self, work: Callable[[], Awaitable[NoReturn]], answers: bool) -> NoReturn:
        """Runs `work`, which may send, until a `Fault`. It may receive if rank 0 `answers`."""

        async def with_streams() -> NoReturn:
            async with AsyncExitStack() as stack:
                self._streams = [await stack.enter_async_context(c.steps()) for c in self.clients]
                silent = range(1 if answers else 0, len(self.clients))
                await run_with_watchdogs(work(), *map(self._receive, silent))

        await self._watched(with_streams(), self._timeout)

    async def send(self, plan: pb.Plan) -> None:
        for client, stream in zip(self.clients, self._streams, strict=True):
            with receiving_errors(client.name):
                await stream.send_message(plan)

    async def receive(self, extra_seconds: float) -> pb.Result:
        """The oldest result, which may take `extra_seconds` seconds more than the timeout."""
        self._result_due = time.monotonic() + self._timeout + extra_seconds
        result = await self._receive(0)
        self._result_due = math.inf
        return result

    async def load_adapter(self, slot: int, payload: bytes) -> int:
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
        """Ends this life, and starts the next one's processes once the memory is free."""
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

    async def _watched(self, work: Awaitable[T], patience: float) -> T:
        try:
            return await run_with_watchdogs(
                work, *(self._watch(client, patience) for client in self.clients)
            )
        except Fault as fault:
            # One death breaks every connection and collective, so look for it behind them.
            seconds = _DYING_SECONDS if isinstance(fault, ConnectionLost) else 0.1
            await asyncio.wait(self._exits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            raise self._find_death() or fault from None

    async def _watch(self, client: ShardClient, patience: float) -> NoReturn:
        while True:
            try:
                async with asyncio.timeout(patience):
                    await client.heartbeat()
            except TimeoutError:
                found = f"{client.name} gave no answer for {patience:g} s while {client.phase}"
                raise _hung(found) from None
            if time.monotonic() > self._result_due:
                raise _hung(f"A step was more than {patience:g} s late")
            await asyncio.sleep(self._timeout / _BEATS_PER_TIMEOUT)

    def _find_death(self) -> Fault | None:
        for client, exited in zip(self.clients, self._exits, strict=False):
            if exited.done():
                exit = exited.result()
                peak = exit.peak_memory * len(self._exits)
                return exit_diagnosis.explain(client.name, client.phase, exit, peak, memory_limit())
        return None


def _hung(found: str) -> Fault:
    return Fault(
        "shard-hung",
        found,
        "check the device, and the network between hosts; on a slow machine, raise --shard-timeout",
    )
