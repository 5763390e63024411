"""Another host's side of a group: it stands between the front and this host's shards."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.server import Stream
from msgspec.structs import replace

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.front.shards.client import ConnectionLost, receiving_errors
from tgi_py.front.shards.group import ShardGroup
from tgi_py.front.shards.hosts import credentials, guarded_server, join_port
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.shards.progress_log import ProgressLog
from tgi_py.front.startup.preflight import preflight
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.grpc_errors import pack_fault, sending_errors
from tgi_py.protocol.packing import join_adapter, pack, unpack_load
from tgi_py.protocol.shard_grpc import GroupStub, ShardBase
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.settings import Settings
from tgi_py.system.network import own_address
from tgi_py.system.tasks import run_with_watchdogs
from tgi_py.telemetry import tracing

_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Relay(ShardBase):
    """Serves this host's shards as one. It fetches the weights for them, into its own cache."""

    def __init__(self, settings: Settings, local: LocalShards) -> None:
        self.joined = False
        self._settings = settings
        self._local = local
        self._group = ShardGroup(local, settings.shard_timeout)

    async def run(self, stays: Callable[[], bool]) -> None:
        """Joins the front, and again with new shards each time it is dismissed or cut off."""
        settings = self._settings
        log.info("Joining the server at %s:%d", settings.master_addr, settings.master_port)
        while stays():
            with suppress(ConnectionLost, OSError):  # a time-out is one too
                await self._join()
            if self.joined and stays():
                log.warning("Parted from the server; joining again with new shards")
                self.joined = False
                await self._group.replace_processes()
                self._group = ShardGroup(self._local, settings.shard_timeout)
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    async def Load(self, stream: Stream[pb.LoadRequest, pb.LoadEvent]) -> None:
        async for request in stream:
            await stream.send_message(
                pb.LoadEvent(progress=pack(LoadProgress("loading the model")))
            )
            with sending_errors("loading"), tracing.span("host", parent=request.traceparent):
                try:
                    capabilities = await self._load(request.packed)
                except Fault as fault:
                    raise self._own(fault) from None
            await stream.send_message(pb.LoadEvent(capabilities=pack(capabilities)))

    async def Step(self, stream: Stream[pb.Plan, pb.Result]) -> None:
        group = self._group

        async def forward() -> NoReturn:
            async for plan in stream:
                await group.send(plan)
            raise ConnectionLost("The server")

        try:
            await group.serve(forward, answers=False)
        except Fault as fault:
            await stream.send_message(pb.Result(fault=pack_fault(self._own(fault))))
        async for _ in stream:  # until the front has heard, and hangs up
            pass

    async def CompileGrammar(self, stream: Stream[pb.Grammar, pb.Nothing]) -> None:
        raise GRPCError(Status.UNIMPLEMENTED, "grammars live on rank 0")

    async def LoadAdapter(self, stream: Stream[pb.Adapter, pb.AdapterSize]) -> None:
        slot, payload = await join_adapter(stream)
        with sending_errors("loading an adapter"):
            used = await self._group.load_adapter(slot, payload)
        await stream.send_message(pb.AdapterSize(used=used))

    async def EvictAdapter(self, stream: Stream[pb.Adapter, pb.Nothing]) -> None:
        async for request in stream:
            with sending_errors("evicting an adapter"):
                await self._group.evict_adapter(request.slot)
            await stream.send_message(pb.Nothing())

    async def Heartbeat(self, stream: Stream[pb.Nothing, pb.Nothing]) -> None:
        async for nothing in stream:
            await stream.send_message(nothing)

    def _own(self, fault: Fault) -> Fault:
        """Logs a fault here, and words it for the front's log."""
        log.error("%s", fault)
        return Fault(fault.code, f"On host {self._settings.rank}: {fault.problem}", fault.remedy)

    async def _join(self) -> None:
        """Returns when the front dismisses this host."""
        settings = self._settings
        address = await asyncio.to_thread(own_address, settings.master_addr)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        host = pb.Host(
            version=__version__,
            rank=settings.rank,
            shards=len(self._local.processes),
            port=listener.getsockname()[1],
        )
        server = guarded_server(self, settings)
        await server.start(sock=listener)
        channel = Channel(settings.master_addr, join_port(settings))
        with closing(server), closing(channel), receiving_errors("The server"):
            call = GroupStub(channel).Join.open(metadata=credentials(settings))
            async with asyncio.timeout(settings.shard_timeout) as silence, call as stream:
                await stream.send_message(host, end=True)
                async for _ in stream:
                    self.joined = True
                    silence.reschedule(asyncio.get_running_loop().time() + settings.shard_timeout)

    async def _load(self, packed: bytes) -> Capabilities:
        own, load = self._settings, unpack_load(packed)
        settings = replace(
            load.settings,
            huggingface_hub_cache=own.huggingface_hub_cache,
            weights_cache_override=own.weights_cache_override,
            tokenizer_config_path=None,
        )
        here = len(self._local.processes)
        model = await preflight(settings, shards=load.world_size, local_shards=here)
        try:
            load = replace(load, settings=model.settings, checkpoint=model.checkpoint)
            capabilities = await run_with_watchdogs(
                self._group.load(load, ProgressLog()), model.wait()
            )
            await model.wait()
            return capabilities
        finally:
            await model.close()
