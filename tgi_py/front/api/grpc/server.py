"""Serves the public service with health and reflection, and gives errors their gRPC status."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from grpclib.const import Status
from grpclib.events import RecvRequest, listen
from grpclib.exceptions import GRPCError
from grpclib.health.check import ServiceCheck
from grpclib.health.service import Health
from grpclib.reflection.service import ServerReflection
from grpclib.server import Server, Stream

from tgi_py.errors import RequestError
from tgi_py.front.api.errors import TooLarge, wording
from tgi_py.front.api.grpc.service import TextGeneration
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.listen import BACKLOG, LAST_WRITES_SECONDS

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
_HEALTH_SECONDS = 0.25  # how stale an answer about health may be
_MESSAGE_CHARACTERS = 1000  # an error travels in a header


@asynccontextmanager
async def serving(calls: RequestHandler, sock: socket.socket) -> AsyncIterator[None]:
    engine = calls.engine
    running: set[asyncio.Task[Any]] = set()

    async def healthy() -> bool:
        return engine.healthy

    async def on_request(event: RecvRequest) -> None:
        method = event.method_func

        async def handle(stream: Stream[Any, Any]) -> None:
            if event.method_name.startswith("/tgi.") and (task := asyncio.current_task()):
                running.add(task)
                task.add_done_callback(running.discard)
            _limit_messages(stream, engine.settings.payload_limit)
            try:
                await method(stream)
            except RequestError as error:
                status = _STATUSES.get(error.status, Status.INTERNAL)
                raise GRPCError(status, wording(error)[:_MESSAGE_CHARACTERS]) from None

        event.method_func = handle

    service = TextGeneration(calls)
    health = Health({service: [ServiceCheck(healthy, check_ttl=_HEALTH_SECONDS)]})
    server = Server(ServerReflection.extend([service, health]))
    listen(server, RecvRequest, on_request)
    await server.start(sock=sock, backlog=BACKLOG)
    try:
        yield
    finally:
        if running:
            await asyncio.wait(running, timeout=LAST_WRITES_SECONDS)
        server.close()


def _limit_messages(stream: Stream[Any, Any], most: int) -> None:
    """grpclib has no such limit: it buffers whatever length a message claims to have."""
    transport = stream._stream
    receive = transport.recv_data

    async def receive_bounded(size: int) -> bytes:
        if size > most:
            raise TooLarge(f"The request must have at most {most} bytes (--payload-limit)")
        return await receive(size)

    transport.recv_data = receive_bounded  # type: ignore[method-assign]
