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
from grpclib.reflection.service import ServerReflection
from grpclib.server import Server, Stream

from tgi_py.errors import RequestError
from tgi_py.front.api import request_id
from tgi_py.front.api.errors import TooLarge, client_message
from tgi_py.front.api.grpc.service import TextGeneration
from tgi_py.front.api.handler import RequestHandler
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


@asynccontextmanager
async def serving(handler: RequestHandler, sock: socket.socket) -> AsyncIterator[None]:
    """Serves on `sock` during the block. On exit, running RPCs get a moment to finish."""
    engine = handler.engine
    running: set[asyncio.Task[Any]] = set()

    async def healthy() -> bool:
        return engine.healthy

    async def on_request(event: RecvRequest) -> None:
        method = event.method_func
        request_id.assign(str(event.metadata.get(request_id.HEADER, "")))

        async def handle(stream: Stream[Any, Any]) -> None:
            if event.method_name.startswith("/tgi.") and (task := asyncio.current_task()):
                running.add(task)
                task.add_done_callback(running.discard)
            _limit_messages(stream, engine.payload_limit)
            try:
                await method(stream)
            except RequestError as error:
                status = _STATUSES.get(error.status, Status.INTERNAL)
                raise GRPCError(status, client_message(error)[:_MAX_ERROR_LENGTH]) from None

        event.method_func = handle

    service = TextGeneration(handler)
    health = Health({service: [ServiceCheck(healthy, check_ttl=_HEALTH_TTL_SECONDS)]})
    server = Server(ServerReflection.extend([service, health]))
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


def _limit_messages(stream: Stream[Any, Any], max_bytes: int) -> None:
    """Enforces --payload-limit. grpclib has no limit, and buffers any length that is declared."""
    transport = stream._stream
    receive = transport.recv_data

    async def receive_bounded(size: int) -> bytes:
        if size > max_bytes:
            raise TooLarge(f"The request must have at most {max_bytes} bytes (--payload-limit)")
        return await receive(size)

    transport.recv_data = receive_bounded  # type: ignore[method-assign]
