"""The gRPC server: the public service, health checks, reflection, and error statuses."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from grpclib.const import Status
from grpclib.events import RecvRequest, SendInitialMetadata, SendTrailingMetadata, listen
from grpclib.exceptions import GRPCError
from grpclib.health.check import ServiceCheck
from grpclib.health.service import Health
from grpclib.protocol import H2Protocol
from grpclib.reflection.service import ServerReflection
from grpclib.server import Server, Stream

from tgi_py.errors import RequestError
from tgi_py.front.api import request_id
from tgi_py.front.api.budgets import BodyBudget, ConnectionBudget
from tgi_py.front.api.errors import TooLarge, client_message
from tgi_py.front.api.grpc.service import TextGeneration
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.keys import Caller
from tgi_py.front.api.limits import MAX_KEYLESS_BYTES
from tgi_py.front.api.listen import BACKLOG, FLUSH_SECONDS

_STATUSES = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    408: Status.DEADLINE_EXCEEDED,
    413: Status.RESOURCE_EXHAUSTED,
    422: Status.INVALID_ARGUMENT,
    424: Status.FAILED_PRECONDITION,
    429: Status.RESOURCE_EXHAUSTED,
    503: Status.UNAVAILABLE,
}
_HEALTH_TTL_SECONDS = 0.25  # how long a health check's result is cached
_MAX_ERROR_LENGTH = 1000  # gRPC sends an error's text in a header
_FRAME_HEADER_BYTES = 5  # which an idle stream waits for


class _Connection(H2Protocol):
    """A gRPC connection that counts against the same budget as HTTP's."""

    budget: ConnectionBudget
    busy_streams: set[object]  # of all connections

    @property
    def is_idle(self) -> bool:
        """A stream that needs no key, such as a health watch, does not hold a connection."""
        return not self.busy_streams.intersection(self.processor.streams.values())

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if not self.budget.add(self, transport):
            transport.close()

    def data_received(self, data: bytes) -> None:
        self.budget.mark_used(self)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.budget.remove(self)
        super().connection_lost(exc)


class _Server(Server):
    """grpclib's server, which has no cap on connections of its own."""

    def __init__(self, services: Any, budget: ConnectionBudget, busy: set[object]) -> None:
        super().__init__(services)
        self._budget, self._busy = budget, busy

    def _protocol_factory(self) -> H2Protocol:
        plain = super()._protocol_factory()
        connection = _Connection(plain.handler, plain.config, plain.h2_config)
        connection.budget, connection.busy_streams = self._budget, self._busy
        return connection


@asynccontextmanager
async def serving(handler: RequestHandler, sock: socket.socket) -> AsyncIterator[None]:
    """Serves on `sock` during the block. On exit, running RPCs get a moment to finish."""
    engine = handler.engine
    running: set[asyncio.Task[Any]] = set()
    busy_streams: set[object] = set()

    async def healthy() -> bool:
        return engine.healthy

    async def on_request(event: RecvRequest) -> None:
        method, authorization = event.method_func, str(event.metadata.get("authorization", ""))
        request_id.assign(str(event.metadata.get(request_id.HEADER, "")))

        async def handle(stream: Stream[Any, Any]) -> None:
            if event.method_name.startswith("/tgi.") and (task := asyncio.current_task()):
                running.add(task)
                task.add_done_callback(running.discard)
            is_authorized = Caller(engine.settings, authorization).is_authorized
            if is_authorized and event.method_name.startswith("/tgi."):
                busy_streams.add(stream._stream)
            bodies = handler.bodies if is_authorized else handler.keyless_bodies
            max_bytes = engine.payload_limit
            _limit_messages(
                stream, max_bytes if is_authorized else min(max_bytes, MAX_KEYLESS_BYTES), bodies
            )
            try:
                await method(stream)
            except RequestError as error:
                status = _STATUSES.get(error.status, Status.INTERNAL)
                raise GRPCError(status, client_message(error)[:_MAX_ERROR_LENGTH]) from None
            finally:
                bodies.release(stream)
                busy_streams.discard(stream._stream)

        event.method_func = handle

    service = TextGeneration(handler)
    health = Health({service: [ServiceCheck(healthy, check_ttl=_HEALTH_TTL_SECONDS)]})
    server = _Server(ServerReflection.extend([service, health]), handler.connections, busy_streams)
    listen(server, RecvRequest, on_request)
    listen(server, SendInitialMetadata, _add_request_id)
    listen(server, SendTrailingMetadata, _add_request_id)  # an early error sends only trailers
    await server.start(sock=sock, backlog=BACKLOG)
    try:
        yield
    finally:
        if running:
            await asyncio.wait(running, timeout=FLUSH_SECONDS)
        server.close()


async def _add_request_id(event: SendInitialMetadata | SendTrailingMetadata) -> None:
    if assigned := request_id.current():
        event.metadata[request_id.HEADER] = assigned


def _limit_messages(stream: Stream[Any, Any], max_bytes: int, bodies: BodyBudget) -> None:
    """Enforces --payload-limit. grpclib has no limit, and buffers any length that is declared."""
    transport = stream._stream
    receive = transport.recv_data

    async def receive_bounded(size: int) -> bytes:
        if size > max_bytes:
            raise TooLarge(f"The request must have at most {max_bytes} bytes (--payload-limit)")
        if size > _FRAME_HEADER_BYTES:
            bodies.hold(stream, size)
        return await receive(size)

    transport.recv_data = receive_bounded  # type: ignore[method-assign]
