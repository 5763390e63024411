"""Makes a checkpoint's files readable by the shards: from a disk, a download or a stream."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tgi_py.errors import Fault
from tgi_py.store.cache.snapshot import CacheSnapshot, bytes_left, check_disk
from tgi_py.store.files import RepoFile, format_bytes
from tgi_py.store.gather import gather_faults
from tgi_py.store.hashing import check_hash
from tgi_py.store.manifest import CheckpointManifest, WeightFile
from tgi_py.store.progress import ProgressCounter, show_progress
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import CONNECTIONS
from tgi_py.store.verify import check_path, is_zip
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system.tasks import gather_or_cancel

if TYPE_CHECKING:
    from tgi_py.store.cache.download import Download

log = logging.getLogger(__name__)


class CheckpointFetch:
    """Fetches one checkpoint while the shards load it.

    Call `begin`, send `manifest` to the shards, then await `finish`. With `sliced`, each
    tensor-parallel shard reads only its own slices.
    """

    def __init__(self, repo: Repo, weights: WeightIndex, *, sliced: bool = False) -> None:
        self.repo = repo
        self._downloads: list[Download] = []
        self.manifest = CheckpointManifest(
            files=[
                WeightFile(file=file, tensors=tensors) for file, tensors in weights.files.items()
            ],
            sliced=sliced,
        )
        self.meter = ProgressCounter(f"Downloading {repo.listing.title}", 0)
        self.seconds: dict[str, float] = {}

    async def begin(self, *, must_keep: bool = False) -> None:
        """Verifies the local copies, and prepares a download or a stream for each other file.

        With `must_keep`, an unwritable cache is a fault, and not a reason to stream.
        """
        repo, snapshot = self.repo, self.repo.snapshot
        await self._verify_local_copies()
        missing = [weight_file for weight_file in self.manifest.files if weight_file.path is None]
        if snapshot and missing:
            obstacle = None if repo.settings.no_cache else snapshot.obstacle
            if obstacle and must_keep:
                raise obstacle
            if obstacle:
                log.warning("%s, so the weights go straight to memory", obstacle.problem)
            if obstacle or repo.settings.no_cache:
                self.manifest.address = repo.source.address
            else:
                check_disk(snapshot, bytes_left(snapshot, [each.file for each in missing]))
                await self._prepare_downloads(snapshot, missing)
        await asyncio.to_thread(repo.write_to_cache)

    async def _verify_local_copies(self) -> None:
        start, repo = time.monotonic(), self.repo
        progress = ProgressCounter(
            "Checking hashes", sum(weight_file.file.size for weight_file in self.manifest.files)
        )
        async with show_progress(progress, repo.settings):
            await gather_faults(
                self._find_copy(weight_file, progress) for weight_file in self.manifest.files
            )
        if progress.done:
            self.seconds["hash"] = time.monotonic() - start

    async def _find_copy(self, weight_file: WeightFile, progress: ProgressCounter) -> None:
        """Sets the file's `path` to the first local copy that passes its check, if any."""
        repo, snapshot, file = self.repo, self.repo.snapshot, weight_file.file
        zipped = is_zip(weight_file.tensors)
        for path in snapshot.copies(file) if snapshot else [Path(file.key)]:
            if (snapshot or file.digest or zipped) and not repo.stamps.passed(path, file.blob):
                if snapshot and not file.digest:
                    # It has changed since its download, and there is no hash to check it by.
                    self._delete_bad_blob(snapshot, file, path)
                    continue
                try:
                    file_stat = await check_path(repo, file, path, zipped, progress)
                except Fault as fault:
                    if snapshot is None:
                        raise
                    log.warning("%s, so that file is fetched again", fault.problem)
                    self._delete_bad_blob(snapshot, file, path)
                    continue
                repo.stamps.remember(path, file_stat, file.blob)
            weight_file.path = str(path)
            return

    def _delete_bad_blob(self, snapshot: CacheSnapshot, file: RepoFile, path: Path) -> None:
        """Deletes a bad blob, since a shard assumes that a blob that exists is verified."""
        if path == snapshot.blob(file) and not self.repo.settings.no_cache:
            with suppress(OSError):
                if not self.repo.stamps.passed(path, file.blob):
                    path.unlink()

    async def _prepare_downloads(self, snapshot: CacheSnapshot, missing: list[WeightFile]) -> None:
        from tgi_py.store.cache.download import Download

        by_blob = {weight_file.file.blob: weight_file for weight_file in missing}
        self.meter.total = sum(weight_file.file.size for weight_file in by_blob.values())
        if snapshot.root != snapshot.configured_root:
            log.warning(
                "%s is read-only, so new files go to %s", snapshot.configured_root, snapshot.root
            )
        log.info("%s (%s) to %s", self.meter.title, format_bytes(self.meter.total), snapshot.root)
        self._downloads = [
            Download(self.repo, snapshot, weight_file.file, is_zip(weight_file.tensors), self.meter)
            for weight_file in by_blob.values()
        ]
        for weight_file in missing:
            weight_file.path, weight_file.downloading = str(snapshot.blob(weight_file.file)), True
        try:
            await gather_faults(download.try_lock() for download in self._downloads)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Releases the downloads' file locks."""
        for download in self._downloads:
            download.release()

    async def finish(self) -> None:
        """Runs the downloads, and returns once their hashes have passed.

        A lone shard hashes what it streams. Shards that stream slices cannot, so that is done here.
        """
        repo, start = self.repo, time.monotonic()
        if self._downloads:
            semaphore = asyncio.Semaphore(CONNECTIONS)
            async with show_progress(self.meter, repo.settings):
                await gather_or_cancel(download.run(semaphore) for download in self._downloads)
            self.seconds["download"] = time.monotonic() - start
        streamed = [
            weight_file.file for weight_file in self.manifest.files if weight_file.path is None
        ]
        if self.manifest.sliced and (hashed := [file for file in streamed if file.digest]):
            progress = ProgressCounter("Checking hashes", sum(file.size for file in hashed))
            async with show_progress(progress, repo.settings):
                for file in hashed:
                    await check_hash(repo.source, file, repo.listing.remedy, progress)
            self.seconds["hash"] = time.monotonic() - start
        if repo.snapshot and not repo.settings.no_cache and not streamed:
            for weight_file in self.manifest.files:
                if weight_file.path == str(repo.snapshot.blob(weight_file.file)):
                    repo.snapshot.link(weight_file.file)
            repo.make_current()


async def fetch_checkpoint(repo: Repo, weights: WeightIndex) -> bytes:
    """Fetches everything, and returns the manifest for `weights.checkpoint.open_checkpoint`."""
    fetch = CheckpointFetch(repo, weights)
    await fetch.begin()
    await fetch.finish()
    return fetch.manifest.encode()
