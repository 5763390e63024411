"""Serves an engine over HTTP and gRPC until it has drained."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack

from tgi_py.front.api import listen
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import app
from tgi_py.front.api.pooling.tasks import ROUTES
from tgi_py.front.api.request_log import RequestLog
from tgi_py.front.engine.engine import Engine
from tgi_py.settings import Settings
from tgi_py.specs.pooling import TaskKind

log = logging.getLogger(__name__)


async def serve(engine: Engine, settings: Settings, listeners: listen.Listeners) -> None:
    """Returns once the engine has drained or failed. Raises `Fault`.

    The ports stay open during a drain, so that health probes are still answered.
    """
    async with AsyncExitStack() as stack:
        request_log = None
        if url := os.environ.get("REQUEST_LOGGER_URL"):
            request_log = RequestLog(url, engine.info.model_id)
            stack.push_async_callback(request_log.close)
        handler = RequestHandler(engine, request_log)
        if listeners.grpc:
            from tgi_py.front.api.grpc import server as rpc

            sock = listen.start_listening(listeners.grpc, "--grpc-port")
            await stack.enter_async_context(rpc.serving(handler, sock))
        await stack.enter_async_context(
            app.serving(handler, listen.start_listening(listeners.http))
        )
        _drain_on_signals(engine)
        _announce(engine, settings, listeners)
        await engine.wait_closed()


def _drain_on_signals(engine: Engine) -> None:
    signalled = False

    def drain() -> None:
        nonlocal signalled
        engine.drain(0 if signalled else None)  # a second signal does not wait
        signalled = True

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, drain)


def _announce(engine: Engine, settings: Settings, listeners: listen.Listeners) -> None:
    """Logs the addresses, and a curl command that suits the model."""
    url = f"http://{listen.address(listeners.http)}"
    task = engine.info.task
    chats = task.generates and bool(engine.text.template.names)
    if chats:
        log.info("%s", engine.text.chat_format.notation.describe())
    log.info("Connected")  # scripts written for TGI wait for this line
    if listeners.grpc:
        log.info("gRPC is at %s", listen.address(listeners.grpc))
    log.info("Serving %s at %s (open it in a browser, or see /docs)", engine.info.model_id, url)
    if chats and task.kind is TaskKind.GENERATE:
        path = "/v1/chat/completions"
        body = '{"messages":[{"role":"user","content":"Why is the sky blue?"}],"stream":true}'
    else:
        path, body = ROUTES[task.kind].path, ROUTES[task.kind].example
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    log.info("curl -N %s%s -H 'Content-Type: application/json'%s -d '%s'", url, path, key, body)
