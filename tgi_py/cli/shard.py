"""`tgi-py shard`: runs this host's shards for a server on another host (multi-node)."""

import asyncio
import signal
from contextlib import suppress

import uvloop

from tgi_py.front.shards.hosts import credentials
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.shards.relay import Relay
from tgi_py.settings import Settings
from tgi_py.telemetry import logs, tracing


def run(settings: Settings) -> None:
    """Returns after SIGTERM. Raises `Fault`."""
    logs.never_block()
    credentials(settings)
    tracing.configure(settings, f"host {settings.rank}")
    with LocalShards(settings) as shards, suppress(TimeoutError):
        uvloop.run(_relay(settings, shards))


async def _relay(settings: Settings, shards: LocalShards) -> None:
    relay, loop = Relay(settings, shards), asyncio.get_running_loop()

    def on_sigterm() -> None:
        """Keeps the shards up while the server drains, since all hosts get SIGTERM together.

        A second signal exits at once.
        """
        grace = settings.graceful_termination_timeout if relay.joined else 0
        deadline.reschedule(loop.time() + (0 if deadline.when() else grace))

    async with asyncio.timeout(None) as deadline:
        loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        # Its own task: grpclib cancels the task of a broken call, which would confuse the timeout.
        await asyncio.create_task(relay.run(should_run=lambda: deadline.when() is None))
