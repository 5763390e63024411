"""`tgi-py serve`: starts the shards, the engine and the API server."""

import asyncio
import gc
import logging
import resource
import signal
from contextlib import suppress

from tgi_py import __version__
from tgi_py.front.api.listen import Listeners, bind
from tgi_py.front.shards.process import LocalShards
from tgi_py.settings import Settings
from tgi_py.telemetry import logs, tracing

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Returns once the server has been told to stop, and has drained. Raises `Fault`."""
    logs.never_block()
    listeners = bind(settings)
    log.info("tgi-py %s is starting %s", __version__, settings.model_id)
    _allow_many_connections()
    # A shard's import of torch is the slowest part of startup, so spawn the shards first and let
    # this process's imports overlap with it.
    with LocalShards(settings) as shards:
        import uvloop

        tracing.configure(settings)
        with suppress(asyncio.CancelledError):  # SIGTERM before the server was up
            uvloop.run(_run(settings, shards, listeners))


async def _run(settings: Settings, shards: LocalShards, listeners: Listeners) -> None:
    from tgi_py.front.api import server
    from tgi_py.front.engine.engine import Engine

    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with Engine.start(settings, shards) as engine:
        gc.freeze()  # a full collection would otherwise walk every module while streams wait
        await server.serve(engine, settings, listeners)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below what --max-concurrent-requests allows."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
