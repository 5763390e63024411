"""The calls of proto/shard.proto's `Shard`, in the types of `core`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from grpclib.client import Channel, Stream
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from tgi_py.errors import Fault
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.grpc_errors import received_error
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.packing import pack, unpack_capabilities, unpack_progress
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.shard_grpc import ShardStub
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.telemetry import tracing

StepStream = Stream[pb.Plan, pb.Result]

_PIECE_BYTES = 128 << 10


class ConnectionLost(Fault):
    def __init__(self, peer: str) -> None:
        super().__init__(
            "shard-unreachable",
            f"{peer} closed its connection or cannot be reached",
            "read its log, and check the network if it is on another host",
        )


@contextmanager
def receiving_errors(peer: str) -> Iterator[None]:
    """Turns whatever a call can raise into the peer's own error, or `ConnectionLost`."""
    try:
        yield
    except GRPCError as error:
        raise received_error(error) or ConnectionLost(peer) from None
    except (OSError, StreamTerminatedError, ProtocolError, H2Error):
        raise ConnectionLost(peer) from None


class ShardClient:
    """One shard process, or a whole other host with `shards` of them."""

    def __init__(
        self,
        name: str,
        dial: Callable[[], Channel],
        shards: int = 1,
        metadata: dict[str, str] | None = None,
    ) -> None:
        self.name = name
        self.shards = shards
        self.phase = "starting"
        self._channels = dial(), dial()  # so that no plan queues behind an adapter's bytes
        self._stub, self._bulk = map(ShardStub, self._channels)
        self._metadata = metadata or {}

    async def load(self, load: LoadRequest, report: Callable[[LoadProgress], None]) -> Capabilities:
        request = pb.LoadRequest(packed=pack(load), traceparent=tracing.current().traceparent)
        with receiving_errors(self.name):
            async with self._stub.Load.open(metadata=self._metadata) as stream:
                await stream.send_message(request, end=True)
                async for event in stream:
                    if event.HasField("capabilities"):
                        self.phase = "serving"
                        return unpack_capabilities(event.capabilities)
                    progress = unpack_progress(event.progress)
                    self.phase = progress.phase
                    report(progress)
        raise ConnectionLost(self.name)

    @asynccontextmanager
    async def steps(self) -> AsyncIterator[StepStream]:
        """The stream has no good end: leave it by an exception, or by cancellation."""
        with receiving_errors(self.name):
            async with self._stub.Step.open(metadata=self._metadata) as stream:
                await stream.send_request()
                yield stream

    async def compile_grammar(self, grammar: Grammar) -> None:
        with receiving_errors(self.name):
            request = pb.Grammar(packed=pack(grammar))
            await self._stub.CompileGrammar(request, metadata=self._metadata)

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        with receiving_errors(self.name):
            async with self._bulk.LoadAdapter.open(metadata=self._metadata) as stream:
                for start in range(0, len(payload), _PIECE_BYTES):
                    piece = payload[start : start + _PIECE_BYTES]
                    await stream.send_message(pb.Adapter(slot=slot, piece=piece))
                    await asyncio.sleep(0)  # a send that need not wait does not yield
                await stream.end()
                size = await stream.recv_message()
        assert size  # a call that fails raises as it closes
        return size.used

    async def evict_adapter(self, slot: int) -> None:
        with receiving_errors(self.name):
            await self._stub.EvictAdapter(pb.Adapter(slot=slot), metadata=self._metadata)

    async def heartbeat(self) -> None:
        with receiving_errors(self.name):
            await self._stub.Heartbeat(pb.Nothing(), metadata=self._metadata)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
