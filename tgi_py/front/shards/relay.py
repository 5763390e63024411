"""Multi-host tensor parallelism: the proxy between the front and another host's shards."""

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

from tgi_py import __version__, specs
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
from tgi_py.store.files import RepoFile
from tgi_py.store.identity import WeightIdentities
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.system.network import own_address
from tgi_py.system.tasks import run_with_watchdogs
from tgi_py.telemetry import logs, tracing

_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Relay(ShardBase):
    """A gRPC service that presents this host's shards to the front as if they were one shard.

    It downloads the weights for them, into this host's own cache.
    """

    def __init__(self, settings: Settings, local: LocalShards) -> None:
        self.joined = False
        self._settings = settings
        self._local = local
        # The front's weight files at the last load, and this host's for them.
        self._loaded: tuple[list[RepoFile], WeightIdentities] | None = None
        self._group = ShardGroup(local, settings.shard_timeout)

    async def run(self, should_run: Callable[[], bool]) -> None:
        """Joins the front, and rejoins with new shard processes whenever the connection ends."""
        settings = self._settings
        log.info("Joining the server at %s:%d", settings.master_addr, settings.master_port)
        while should_run():
            with suppress(ConnectionLost, OSError):  # TimeoutError is an OSError
                await self._join()
            if self.joined and should_run():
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
                    raise self._report(fault) from None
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
            await stream.send_message(pb.Result(fault=pack_fault(self._report(fault))))
        async for _ in stream:  # keep the stream open until the front has read that and closed it
            pass

    async def CompileGrammar(self, stream: Stream[pb.Grammar, pb.GrammarSize]) -> None:
        raise GRPCError(Status.UNIMPLEMENTED, "grammars live on rank 0")

    async def EvictGrammar(self, stream: Stream[pb.Grammar, pb.Nothing]) -> None:
        raise GRPCError(Status.UNIMPLEMENTED, "grammars live on rank 0")

    async def EncodeImage(self, stream: Stream[pb.Image, pb.Nothing]) -> None:
        raise GRPCError(Status.UNIMPLEMENTED, "the vision tower lives on rank 0")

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

    async def Heartbeat(self, stream: Stream[pb.Nothing, pb.Pulse]) -> None:
        async for _ in stream:
            await stream.send_message(pb.Pulse(dropped_log_lines=logs.take_num_dropped()))

    def _report(self, fault: Fault) -> Fault:
        """Logs a fault on this host, and returns it with the host's rank for the front's log."""
        log.error("%s", fault)
        return Fault(fault.code, f"On host {self._settings.rank}: {fault.problem}", fault.remedy)

    async def _join(self) -> None:
        """Registers with the front and serves it, until the front ends the call or goes silent."""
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
            async with asyncio.timeout(settings.shard_timeout) as deadline, call as stream:
                await stream.send_message(host, end=True)
                async for _ in stream:
                    self.joined = True
                    deadline.reschedule(asyncio.get_running_loop().time() + settings.shard_timeout)

    async def _load(self, packed: bytes) -> Capabilities:
        """Downloads the front's model on this host, and loads it into the local shards."""
        host_settings, load = self._settings, unpack_load(packed)
        settings = replace(
            load.settings,
            huggingface_hub_cache=host_settings.huggingface_hub_cache,
            weights_cache_override=host_settings.weights_cache_override,
            tokenizer_config_path=None,
            chat_template=None,
            # Drafters run on rank 0, which is on the server's host.
            draft_model=None,
            mtp=False,
        )
        front_files = [each.file for each in CheckpointManifest.decode(load.checkpoint).files]
        before = None
        if self._loaded and self._loaded[0] == front_files:  # the server is restarting us
            before = self._loaded[1]
            # This raises `Fault` for a changed file that `preflight` could not check by a hash.
            await asyncio.to_thread(before.changed)
        model, download = await preflight(settings, load.world_size, len(self._local.processes))
        try:
            if before:
                before.check_same_objects(download.fetch.manifest)
            load = replace(load, settings=model.settings, checkpoint=download.checkpoint)
            if load.spec:  # every rank runs the front's spec, so this host's copy must match it
                match = specs.match_tensors(load.spec, model.storage.weights.shapes)
                match.raise_faults()
                load = replace(load, spec=match.spec)
            capabilities = await run_with_watchdogs(
                self._group.load(load, ProgressLog()), download.wait()
            )
            await download.wait()
            self._loaded = (
                front_files,
                await asyncio.to_thread(WeightIdentities, download.fetch.manifest),
            )
            return capabilities
        finally:
            await download.close()
