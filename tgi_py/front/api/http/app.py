"""The aiohttp application: the routes, with authentication, CORS and JSON errors around them."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from tgi_py.errors import RequestError
from tgi_py.front.api import request_id
from tgi_py.front.api.errors import NotFound, WrongMethod
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import cors, openapi, platforms, responses, status
from tgi_py.front.api.http.connection import Connection
from tgi_py.front.api.http.messages import (
    ANTHROPIC_VERSION,
    REQUEST_HANDLER,
    body_budget_of,
    caller_of,
    error_response,
)
from tgi_py.front.api.http.route import Access, Route
from tgi_py.front.api.http.routes import GROUPS
from tgi_py.front.api.limits import MAX_KEYLESS_BYTES
from tgi_py.front.api.listen import BACKLOG, FLUSH_SECONDS
from tgi_py.front.api.responses.store import ResponseStore
from tgi_py.system.offload import keyless


@asynccontextmanager
async def serving(request_handler: RequestHandler, sock: socket.socket) -> AsyncIterator[None]:
    """Serves on `sock` during the block."""
    settings = request_handler.engine.settings
    app = web.Application(
        middlewares=[_handle_errors], client_max_size=request_handler.engine.payload_limit
    )
    app[REQUEST_HANDLER] = request_handler
    app[responses.STORE] = ResponseStore(settings.response_store_size)
    app[status.STARTED] = asyncio.Event()
    app.on_response_prepare.extend([_add_request_id, cors.add_headers])
    app.add_routes(web.route(route.method, route.path, _with_auth(route)) for route in _routes())
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=FLUSH_SECONDS)
    await runner.setup()
    http_server = cast(web.Server, runner.server)
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(http_server, request_handler.connections), sock=sock, backlog=BACKLOG
    )
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()


def _routes() -> Iterator[Route]:
    routes = [route for group in GROUPS.values() for route in group]
    routes.append(Route("GET /api-doc/openapi.json", openapi.serve_document, access=Access.OPEN))
    if path := os.environ.get("AIP_PREDICT_ROUTE"):
        routes.append(Route(f"POST /{path.lstrip('/')}", platforms.vertex))
    if path := os.environ.get("AIP_HEALTH_ROUTE"):
        routes.append(Route(f"GET /{path.lstrip('/')}", status.health, access=Access.OPEN))
    # If one of Vertex AI's paths is also a built-in route, Vertex AI's wins.
    yield from {route.line: route for route in routes}.values()


def _with_auth(route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        if route.access is Access.ADMIN:
            caller_of(request).require_admin()
        elif route.access is Access.KEY:
            caller_of(request).require_key()
        keyless.set(route.access is Access.OPEN and not caller_of(request).is_authorized)
        if keyless.get() and request.client_max_size > MAX_KEYLESS_BYTES and request.body_exists:
            request = request.clone(client_max_size=MAX_KEYLESS_BYTES)
        try:
            return await route.handler(request)
        finally:
            body_budget_of(request).release(request.protocol)

    return handle


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if assigned := request_id.current():
        response.headers[request_id.HEADER] = assigned
        if ANTHROPIC_VERSION in request.headers:
            response.headers["request-id"] = assigned  # where Anthropic's SDKs look for it


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answers CORS preflights, turns errors into JSON, and pauses the header timeout."""
    connection = cast(Connection, request.protocol)
    connection.request_began()
    request_id.assign(request.headers.get(request_id.HEADER, ""))
    try:
        return web.Response(status=204) if cors.is_preflight(request) else await handler(request)
    except RequestError as error:
        response = error_response(request, error)
    except web.HTTPNotFound:
        response = error_response(request, NotFound("There is no such route: /docs lists them"))
    except web.HTTPMethodNotAllowed as error:
        response = error_response(
            request, WrongMethod(f"This route takes {error.headers['Allow']}")
        )
        response.headers["Allow"] = error.headers["Allow"]
    finally:
        connection.request_ended()
    if not request.content.is_eof():  # the unread body would trigger the header timeout
        response.force_close()
    return response
