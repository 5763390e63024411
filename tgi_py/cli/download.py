"""`tgi-py download`: fills the cache. It checks neither the device nor the memory."""

import asyncio
import logging
from contextlib import AsyncExitStack

from tgi_py.errors import Fault
from tgi_py.front.startup.discover import discover
from tgi_py.front.startup.download import ModelDownload
from tgi_py.front.startup.draft import discover_draft
from tgi_py.front.startup.resolve_adapters import resolve_adapters
from tgi_py.settings import Settings
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.files import format_bytes

log = logging.getLogger(__name__)


def download(settings: Settings) -> None:
    """Downloads the model, draft model and adapters that the flags name, and fills the mirror."""
    if settings.no_cache:
        raise Fault(
            "flags-conflict", "A download with --no-cache would keep nothing", "leave that flag out"
        )
    # Not uvloop, whose fresh buffer for each read costs twice the CPU time here.
    asyncio.run(_download(settings))


async def _download(settings: Settings) -> None:
    async with AsyncExitStack() as exits:
        discovery = await discover(settings, exits)
        adapters = await resolve_adapters(discovery, exits)
        draft = await discover_draft(discovery, exits)
        storage = discovery.storage()
        transfer = ModelDownload(
            storage, AsyncExitStack(), draft=draft.storage() if draft else None
        )
        exits.push_async_callback(transfer.close)
        await transfer.begin(must_keep=True)
        await transfer.wait()
        await transfer.wait_mirrored()
        for adapter in adapters:
            await fetch_checkpoint(adapter.repo, adapter.weights)
        snapshot = storage.repo.snapshot
        where = snapshot.snapshot if snapshot else storage.repo.listing.title
        size = format_bytes(storage.weights.size)
        log.info("%s (%s) is whole, in %s", discovery.settings.model_id, size, where)
        transfer.log_ready()
