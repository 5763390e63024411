"""All that comes before a shard loads: resolve the model, check it, and start fetching it."""

import asyncio
import json
import logging
import time
from contextlib import AsyncExitStack

import psutil

from tgi_py.errors import Faults
from tgi_py.front.startup.memory_check import check_fit
from tgi_py.front.startup.resolve import Resolution, resolve_model
from tgi_py.settings import Settings
from tgi_py.store.fetch import CheckpointFetch
from tgi_py.store.files import format_bytes
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)


class ModelDownload:
    """A model that has passed its checks, and whose weights may still be arriving."""

    def __init__(self, found: Resolution, exits: AsyncExitStack, *, sliced: bool = False) -> None:
        if found.faults:
            raise Faults(found.faults)
        assert found.repo and found.weights_repo and found.weights
        self.settings = found.settings
        self.commit = found.repo.listing.commit
        self.pipeline_tag = found.repo.listing.pipeline_tag
        self.config = json.dumps(found.config).encode()
        self.files = found.files
        self.weights = found.weights
        self.fetch = CheckpointFetch(found.weights_repo, found.weights, sliced=sliced)
        self.seconds: dict[str, float] = {}
        self._repo = found.repo
        self._adapter_repo = found.adapter_repo
        self._mirror = found.mirror if found.weights_repo is found.repo else None
        self._exits = exits
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def checkpoint(self) -> bytes:
        """For `weights.checkpoint.open_checkpoint`."""
        return self.fetch.manifest.encode()

    async def begin(self, *, must_keep: bool = False) -> None:
        self._exits.callback(self.fetch.release)
        await self.fetch.begin(must_keep=must_keep)
        for repo in (self._repo, self._adapter_repo):
            if repo and repo is not self.fetch.repo:
                await asyncio.to_thread(repo.write_to_cache)
        self._tasks.append(asyncio.create_task(self.fetch.finish()))
        self._tasks.append(asyncio.create_task(self._fill_mirror()))

    async def wait(self) -> None:
        """Await this beside the shards' load: they wait for ever for a download that failed."""
        await asyncio.shield(self._tasks[0])

    async def mirrored(self) -> None:
        await self._tasks[1]

    async def _fill_mirror(self) -> None:
        await self.wait()
        if self._mirror and self._mirror.lacking:
            await self._mirror.fill(self._repo, list(self.weights.files))

    def ready(self, **seconds: float) -> None:
        """Logs the phase times, with those that only the caller knows. Phases overlap."""
        phases = self.seconds | self.fetch.seconds | seconds
        words = {phase: f"{phase} {taken:.1f} s" for phase, taken in phases.items()}
        if taken := phases.get("download"):
            words["download"] += f" ({format_bytes(self.fetch.meter.total / taken)}/s)"
        total = time.time() - psutil.Process().create_time()
        log.info("Ready in %.1f s%s", total, f": {', '.join(words.values())}" if words else "")

    async def close(self) -> None:
        await cancel_and_wait(self._tasks)
        await self._exits.aclose()


async def preflight(settings: Settings, shards: int = 1, local_shards: int = 1) -> ModelDownload:
    """Raises every fault at once, before a byte of the weights is fetched."""
    began = time.monotonic()
    async with AsyncExitStack() as guard:
        exits = await guard.enter_async_context(AsyncExitStack())
        found = await resolve_model(settings, exits)
        fit = await asyncio.to_thread(check_fit, found, shards, local_shards)
        model = ModelDownload(found, exits, sliced=shards > 1)
        if fit.spec is None:
            model.fetch.manifest.extras = found.files
        model.seconds["check"] = time.monotonic() - began
        await model.begin()
        guard.pop_all()
    return model
