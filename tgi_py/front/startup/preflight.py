"""Everything that comes before a shard loads: resolves the model, and starts its download."""

import time
from contextlib import AsyncExitStack

from tgi_py.front.startup.download import ModelDownload
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.startup.resolve import resolve
from tgi_py.settings import Settings


async def preflight(
    settings: Settings, num_shards: int = 1, num_local_shards: int = 1
) -> tuple[ResolvedModel, ModelDownload]:
    """Raises every fault at once, before any weights are fetched. Close the download when done."""
    start_time = time.monotonic()
    async with AsyncExitStack() as on_failure:
        exits = await on_failure.enter_async_context(AsyncExitStack())
        model = await resolve(settings, exits, num_shards, num_local_shards)
        draft = model.draft.storage if model.draft else None
        download = ModelDownload(model.storage, exits, sliced=num_shards > 1, draft=draft)
        if model.spec is None:  # transformers reads these from the checkpoint's folder
            download.fetch.manifest.extras = model.files
        download.seconds["check"] = time.monotonic() - start_time
        await download.begin()
        on_failure.pop_all()
    return model, download
