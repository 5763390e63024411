"""The front's gRPC client for the `Shard` service of proto/shard.proto."""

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
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.packing import pack, unpack_capabilities, unpack_progress
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.shard_grpc import ShardStub
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.telemetry import logs, tracing

StepStream = Stream[pb.Plan, pb.Result]

_PIECE_BYTES = 128 << 10  # of an adapter or an image, in one message
_MAX_OPEN_COMPILES = 64  # a connection has 100 streams, and a heartbeat must always get one


class ConnectionLost(Fault):
    """A peer's connection broke or could not be made, and the peer gave no reason."""

    def __init__(self, peer: str) -> None:
        super().__init__(
            "shard-unreachable",
            f"{peer} closed its connection or cannot be reached",
            "read its log, and check the network if it is on another host",
        )


@contextmanager
def receiving_errors(peer: str) -> Iterator[None]:
    """Turns whatever a gRPC call raises into the peer's own error, or into `ConnectionLost`."""
    try:
        yield
    except GRPCError as error:
        raise received_error(error) or ConnectionLost(peer) from None
    except (OSError, StreamTerminatedError, ProtocolError, H2Error):
        raise ConnectionLost(peer) from None


class ShardClient:
    """A connection to one shard process, or to another host that relays to `num_shards`.

    It converts between the structs of `tgi_py.protocol` and gRPC messages.
    """

    def __init__(
        self,
        name: str,
        connect: Callable[[], Channel],
        num_shards: int = 1,
        metadata: dict[str, str] | None = None,
    ) -> None:
        self.name = name
        self.num_shards = num_shards
        self.phase = "starting"  # what it is doing, for the message if it dies or hangs
        # Adapters and images have a connection of their own, so no plan queues behind their bytes.
        self._channels = connect(), connect()
        self._stub, self._bulk_stub = map(ShardStub, self._channels)
        self._metadata = metadata or {}
        self._compiles = asyncio.Semaphore(_MAX_OPEN_COMPILES)

    async def load(
        self, load: LoadRequest, on_progress: Callable[[LoadProgress], None]
    ) -> Capabilities:
        request = pb.LoadRequest(packed=pack(load), traceparent=tracing.current().traceparent)
        with receiving_errors(self.name):
            # Connects now, since a cleaner of temporary files may remove the socket's path.
            await self._bulk_stub.Heartbeat(pb.Nothing(), metadata=self._metadata)
            async with self._stub.Load.open(metadata=self._metadata) as stream:
                await stream.send_message(request, end=True)
                async for event in stream:
                    if event.HasField("capabilities"):
                        self.phase = "serving"
                        return unpack_capabilities(event.capabilities)
                    progress = unpack_progress(event.progress)
                    self.phase = progress.phase
                    on_progress(progress)
        raise ConnectionLost(self.name)

    @asynccontextmanager
    async def steps(self) -> AsyncIterator[StepStream]:
        """Opens the step stream. It never ends normally: leave by an exception or cancellation."""
        with receiving_errors(self.name):
            async with self._stub.Step.open(metadata=self._metadata) as stream:
                await stream.send_request()
                yield stream

    async def compile_grammar(self, id: int, grammar: Grammar) -> int:
        """Returns a bound on the bytes that it takes. Cancelling it stops the shard's work."""
        async with self._compiles:
            with receiving_errors(self.name):
                request = pb.Grammar(packed=pack(grammar), id=id)
                size = await self._stub.CompileGrammar(request, metadata=self._metadata)
        return size.at_most

    async def evict_grammar(self, id: int) -> None:
        with receiving_errors(self.name):
            await self._stub.EvictGrammar(pb.Grammar(id=id), metadata=self._metadata)

    async def load_adapter(self, slot: int, payload: bytes) -> int:
        """Sends an adapter into an adapter slot, and returns the bytes that it uses there."""
        with receiving_errors(self.name):
            async with self._bulk_stub.LoadAdapter.open(metadata=self._metadata) as stream:
                for start in range(0, len(payload), _PIECE_BYTES):
                    piece = payload[start : start + _PIECE_BYTES]
                    await stream.send_message(pb.Adapter(slot=slot, piece=piece))
                    await asyncio.sleep(0)  # a send with buffer room does not yield to the loop
                await stream.end()
                size = await stream.recv_message()
        assert size  # a failed call has already raised, on leaving the `async with`
        return size.used

    async def evict_adapter(self, slot: int) -> None:
        with receiving_errors(self.name):
            await self._stub.EvictAdapter(pb.Adapter(slot=slot), metadata=self._metadata)

    async def encode_image(self, image: EncodeImage) -> None:
        """Returns once the image is in the shard's cache. Cancelling it stops the tower."""
        packed = pack(image)
        with receiving_errors(self.name):
            async with self._bulk_stub.EncodeImage.open(metadata=self._metadata) as stream:
                for start in range(0, len(packed), _PIECE_BYTES):
                    await stream.send_message(pb.Image(piece=packed[start : start + _PIECE_BYTES]))
                    await asyncio.sleep(0)
                del packed
                await stream.end()
                await stream.recv_message()

    async def heartbeat(self) -> None:
        with receiving_errors(self.name):
            pulse = await self._stub.Heartbeat(pb.Nothing(), metadata=self._metadata)
        logs.count_dropped(pulse.dropped_log_lines)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
