"""Downloads a model in the background, while the shards load the bytes that have arrived."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from tgi_py.errors import Fault, FileChanged
from tgi_py.front.startup.model import ModelStorage
from tgi_py.store.fetch import CheckpointFetch
from tgi_py.store.files import format_bytes
from tgi_py.store.identity import WeightIdentities, check_objects_unchanged
from tgi_py.store.manifest import WeightFile
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system.tasks import cancel_and_wait, gather_or_cancel

log = logging.getLogger(__name__)


class ModelDownload:
    """The downloads of a model's weights, and of its draft model's if it has one."""

    def __init__(
        self,
        storage: ModelStorage,
        exits: AsyncExitStack,
        *,
        sliced: bool = False,
        draft: ModelStorage | None = None,
    ) -> None:
        """Unwinding `exits` stops the downloads. With `sliced`, a shard reads only its slices."""
        self.seconds: dict[str, float] = {}  # by phase of the start-up
        self._exits = exits
        self._downloads = [_CheckpointDownload(storage, sliced)]
        if draft:
            self._downloads.append(_CheckpointDownload(draft, sliced=False))
        for download in self._downloads:
            exits.push_async_callback(download.close)

    @property
    def fetch(self) -> CheckpointFetch:
        """That of the model itself."""
        return self._downloads[0].fetch

    @property
    def checkpoint(self) -> bytes:
        """The encoded manifest, which `weights.checkpoint.open_checkpoint` takes."""
        return self.fetch.manifest.encode()

    @property
    def draft_checkpoint(self) -> bytes:
        """Likewise for the draft model, or empty."""
        return self._downloads[1].fetch.manifest.encode() if self._downloads[1:] else b""

    async def begin(self, *, must_keep: bool = False) -> None:
        """Starts the downloads. With `must_keep`, a cache that cannot hold them is a fault."""
        for download in self._downloads:
            await download.begin(must_keep)

    async def wait(self) -> None:
        """Returns when the weights are downloaded and verified, or raises why they cannot be.

        Await it alongside the shards' load, which would wait for ever on a failed download.
        """
        await gather_or_cancel(download.wait() for download in self._downloads)

    async def wait_mirrored(self) -> None:
        """Returns when the mirror has the files that it lacked."""
        for download in self._downloads:
            await download.wait_mirrored()

    async def verify_again(self) -> None:
        """Before a restart: checks and fetches as a start does, for the same listing of files.

        `checkpoint` then describes the same weights as at first. Raises `Fault` if it cannot.
        """
        for download in self._downloads:
            await download.verify_again()

    async def check_unchanged(self) -> None:
        """Raises `Fault` if a file has changed since it was verified, as during a shard's load."""
        for download in self._downloads:
            if changed := await download.changed_files():
                problem = f"{changed[0]} changed while it was being read"
                raise FileChanged(problem, "start again once nothing is writing to it")

    def log_ready(self, **seconds: float) -> None:
        """Logs the time of each phase, with those that only the caller knows. Phases overlap."""
        phases = self.seconds | self.fetch.seconds | seconds
        texts = {phase: f"{phase} {duration:.1f} s" for phase, duration in phases.items()}
        if duration := phases.get("download"):
            texts["download"] += f" ({format_bytes(self.fetch.meter.total / duration)}/s)"
        total = time.time() - psutil.Process().create_time()
        log.info("Ready in %.1f s%s", total, f": {', '.join(texts.values())}" if texts else "")

    async def close(self) -> None:
        await self._exits.aclose()


class _CheckpointDownload:
    """The download of one checkpoint into the cache, and from there into the mirror."""

    def __init__(self, storage: ModelStorage, sliced: bool) -> None:
        self.fetch = CheckpointFetch(storage.weights_repo, storage.weights, sliced=sliced)
        self._storage = storage
        self._tasks: list[asyncio.Task[None]] = []  # the download, then the upload to the mirror
        self._identities: WeightIdentities | None = None  # from when the download ended

    async def begin(self, must_keep: bool) -> None:
        await self._begin_fetch(must_keep)
        for repo in (self._storage.repo, self._storage.adapter_repo):
            if repo and repo is not self.fetch.repo:
                await asyncio.to_thread(repo.write_to_cache)
        self._tasks.append(asyncio.create_task(self._finish_fetch()))
        self._tasks.append(asyncio.create_task(self._fill_mirror()))

    async def wait(self) -> None:
        await asyncio.shield(self._tasks[0])

    async def wait_mirrored(self) -> None:
        await self._tasks[1]

    async def changed_files(self) -> list[Path]:
        assert self._identities
        return await asyncio.to_thread(self._identities.changed)

    async def verify_again(self) -> None:
        storage, manifest = self._storage, self.fetch.manifest
        changed = await self.changed_files()
        for repo in (storage.weights_repo, *(storage.tables or ())[:1]):
            for path in changed:
                repo.stamps.distrust(path)
            if repo.snapshot:  # the cache's folders may be gone, so this cached property must go
                vars(repo.snapshot).pop("obstacle", None)
        self.fetch.release()
        self.fetch = CheckpointFetch(storage.weights_repo, storage.weights, sliced=manifest.sliced)
        self.fetch.manifest.extras = manifest.extras
        await self._begin_fetch(must_keep=False)
        await check_objects_unchanged(storage.weights_repo, self.fetch.manifest)
        await self._finish_fetch()

    async def close(self) -> None:
        await cancel_and_wait(self._tasks)
        self.fetch.release()

    async def _begin_fetch(self, must_keep: bool) -> None:
        tables = await _fetch_tables(*self._storage.tables) if self._storage.tables else []
        await self.fetch.begin(must_keep=must_keep)
        self.fetch.manifest.files += tables

    async def _finish_fetch(self) -> None:
        await self.fetch.finish()
        for weight_file in self.fetch.manifest.files:
            weight_file.downloading = False  # or a shard would wait for a file that was deleted
        self._identities = await asyncio.to_thread(WeightIdentities, self.fetch.manifest)

    async def _fill_mirror(self) -> None:
        await self.wait()
        storage, mirror = self._storage, self._storage.mirror
        if mirror and mirror.lacking and storage.weights_repo is storage.repo:
            await mirror.fill(storage.repo, list(storage.weights.files))


async def _fetch_tables(repo: Repo, weights: WeightIndex) -> list[WeightFile]:
    """Puts an adapter's file on a disk, since a shard streams from only one source."""
    if repo.snapshot and repo.settings.no_cache:
        raise Fault(
            "bad-adapter-flags",
            f"The embedding or LM head of {repo.listing.title} must be read from a disk",
            "leave out --no-cache, or give the adapter as a folder",
        )
    fetch = CheckpointFetch(repo, weights)
    await fetch.begin(must_keep=True)
    await fetch.finish()
    return fetch.manifest.files
