"""Gets a checkpoint's files to where a shard can read them."""

import asyncio
import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tgi_py.errors import Fault
from tgi_py.store.cache.partial import data_path
from tgi_py.store.cache.snapshot import CacheSnapshot
from tgi_py.store.files import RepoFile, format_bytes
from tgi_py.store.manifest import CheckpointManifest, WeightFile
from tgi_py.store.progress import ProgressCounter, show_progress
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import CONNECTIONS, gather_faults
from tgi_py.store.verify import check_hash, check_path, is_zip
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system.tasks import gather_or_cancel

if TYPE_CHECKING:
    from tgi_py.store.cache.download import Download

log = logging.getLogger(__name__)


class CheckpointFetch:
    """`begin`, hand `manifest` to the shards, then `finish` while they load."""

    def __init__(self, repo: Repo, weights: WeightIndex, *, sliced: bool = False) -> None:
        self.repo = repo
        self._downloads: list[Download] = []
        self.manifest = CheckpointManifest(
            files=[WeightFile(file=file, tensors=held) for file, held in weights.files.items()],
            sliced=sliced,
        )
        self.meter = ProgressCounter(f"Downloading {repo.listing.title}", 0)
        self.seconds: dict[str, float] = {}

    async def begin(self, *, must_keep: bool = False) -> None:
        """Checks the copies at hand, and claims the downloads of the rest."""
        repo, snapshot = self.repo, self.repo.snapshot
        await self._settle()
        wanted = [placed for placed in self.manifest.files if placed.path is None]
        if snapshot and wanted:
            obstacle = None if repo.settings.no_cache else snapshot.obstacle
            if obstacle and must_keep:
                raise obstacle
            if obstacle:
                log.warning("%s, so the weights go straight to memory", obstacle.problem)
            if obstacle or repo.settings.no_cache:
                self.manifest.address = repo.source.address
            else:
                check_disk(snapshot, [placed.file for placed in wanted])
                await self._claim(snapshot, wanted)
        await asyncio.to_thread(repo.write_to_cache)

    async def _settle(self) -> None:
        began, repo = time.monotonic(), self.repo
        meter = ProgressCounter(
            "Checking hashes", sum(placed.file.size for placed in self.manifest.files)
        )
        async with show_progress(meter, repo.settings):
            await gather_faults(self._find_copy(placed, meter) for placed in self.manifest.files)
        if meter.done:
            self.seconds["hash"] = time.monotonic() - began

    async def _find_copy(self, placed: WeightFile, meter: ProgressCounter) -> None:
        repo, snapshot, file = self.repo, self.repo.snapshot, placed.file
        zipped = is_zip(placed.tensors)
        for path in snapshot.copies(file) if snapshot else [Path(file.key)]:
            if (snapshot or file.digest or zipped) and not repo.stamps.passed(path, file.blob):
                if snapshot and not file.digest:
                    self._drop(snapshot, file, path)  # changed since it came, with no hash to ask
                    continue
                try:
                    facts = await check_path(repo, file, path, zipped, meter)
                except Fault as fault:
                    if snapshot is None:
                        raise
                    log.warning("%s, so that file is fetched again", fault.problem)
                    self._drop(snapshot, file, path)
                    continue
                repo.stamps.remember(path, facts, file.blob)
            placed.path = str(path)
            return

    def _drop(self, snapshot: CacheSnapshot, file: RepoFile, path: Path) -> None:
        """A shard takes a blob that exists for one that has passed."""
        if path == snapshot.blob(file) and not self.repo.settings.no_cache:
            with suppress(OSError):
                if not self.repo.stamps.passed(path, file.blob):
                    path.unlink()

    async def _claim(self, snapshot: CacheSnapshot, wanted: list[WeightFile]) -> None:
        from tgi_py.store.cache.download import Download

        by_blob = {placed.file.blob: placed for placed in wanted}
        self.meter.total = sum(placed.file.size for placed in by_blob.values())
        if snapshot.root != snapshot.configured_root:
            log.warning(
                "%s is read-only, so new files go to %s", snapshot.configured_root, snapshot.root
            )
        log.info("%s (%s) to %s", self.meter.title, format_bytes(self.meter.total), snapshot.root)
        self._downloads = [
            Download(self.repo, snapshot, placed.file, is_zip(placed.tensors), self.meter)
            for placed in by_blob.values()
        ]
        for placed in wanted:
            placed.path, placed.arriving = str(snapshot.blob(placed.file)), True
        try:
            await gather_faults(download.claim() for download in self._downloads)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        for download in self._downloads:
            download.release()

    async def finish(self) -> None:
        """Returns once every file that the front answers for has passed its hash."""
        repo, began = self.repo, time.monotonic()
        if self._downloads:
            turns = asyncio.Semaphore(CONNECTIONS)
            async with show_progress(self.meter, repo.settings):
                await gather_or_cancel(download.run(turns) for download in self._downloads)
            self.seconds["download"] = time.monotonic() - began
        streamed = [placed.file for placed in self.manifest.files if placed.path is None]
        if self.manifest.sliced and (hashed := [file for file in streamed if file.digest]):
            meter = ProgressCounter("Checking hashes", sum(file.size for file in hashed))
            async with show_progress(meter, repo.settings):
                for file in hashed:
                    await check_hash(repo.source, file, repo.listing.remedy, meter)
            self.seconds["hash"] = time.monotonic() - began
        if repo.snapshot and not repo.settings.no_cache and not streamed:
            for placed in self.manifest.files:
                if placed.path == str(repo.snapshot.blob(placed.file)):
                    repo.snapshot.link(placed.file)
            repo.snapshot.write_ref(repo.revision)


async def fetch_checkpoint(repo: Repo, weights: WeightIndex) -> bytes:
    """For `weights.checkpoint.open_checkpoint`, once nothing is left to wait for."""
    fetch = CheckpointFetch(repo, weights)
    await fetch.begin()
    await fetch.finish()
    return fetch.manifest.encode()


def check_disk(snapshot: CacheSnapshot, files: list[RepoFile]) -> None:
    need = sum(file.size for file in files)
    for file in files:
        with suppress(OSError):
            need -= data_path(snapshot.blob(file)).stat().st_blocks * 512
    free = shutil.disk_usage(snapshot.anchor).free
    if need > free:
        raise Fault(
            "disk-too-small",
            f"The download needs {format_bytes(need)}, "
            f"and {snapshot.root} has {format_bytes(free)} free",
            "free some, pass --huggingface-hub-cache with a folder on a larger disk, or pass "
            "--no-cache to load straight into memory",
        )
