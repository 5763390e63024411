"""`tgi-py download`: fills the cache. It asks nothing of the device or of memory."""

import asyncio
import logging
from contextlib import AsyncExitStack

from tgi_py.errors import Fault
from tgi_py.front.startup.preflight import ModelDownload
from tgi_py.front.startup.resolve import resolve_model
from tgi_py.front.startup.resolve_adapters import resolve_adapters
from tgi_py.settings import Settings
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.files import format_bytes

log = logging.getLogger(__name__)


def download(settings: Settings) -> None:
    if settings.no_cache:
        raise Fault(
            "flags-conflict", "A download with --no-cache would keep nothing", "leave that flag out"
        )
    # Not uvloop, whose fresh buffer for each read costs twice the CPU time here.
    asyncio.run(_download(settings))


async def _download(settings: Settings) -> None:
    async with AsyncExitStack() as exits:
        found = await resolve_model(settings, exits)
        adapters = await resolve_adapters(found, exits)
        model = ModelDownload(found, AsyncExitStack())
        exits.push_async_callback(model.close)
        await model.begin(must_keep=True)
        await model.wait()
        await model.mirrored()
        for adapter in adapters:
            await fetch_checkpoint(adapter.repo, adapter.weights)
        assert found.repo
        snapshot = found.repo.snapshot
        where = snapshot.snapshot if snapshot else found.repo.listing.title
        log.info(
            "%s (%s) is whole, in %s",
            model.settings.model_id,
            format_bytes(model.weights.size),
            where,
        )
        model.ready()
