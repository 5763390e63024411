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
from tgi_py.store.cache.snapshot import Shelf
from tgi_py.store.files import File, amount
from tgi_py.store.manifest import Handover, Placed
from tgi_py.store.progress import Meter, shown
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import CONNECTIONS, every
from tgi_py.store.verify import check_hash, check_path, is_zip
from tgi_py.store.weight_files import Weights
from tgi_py.system.tasks import together

if TYPE_CHECKING:
    from tgi_py.store.cache.download import Download

log = logging.getLogger(__name__)


class Fetch:
    """`begin`, hand `handover` to the shards, then `finish` while they load."""

    def __init__(self, repo: Repo, weights: Weights, *, sliced: bool = False) -> None:
        self.repo = repo
        self._downloads: list[Download] = []
        self.handover = Handover(
            files=[Placed(file=file, tensors=held) for file, held in weights.files.items()],
            sliced=sliced,
        )
        self.meter = Meter(f"Downloading {repo.listing.title}", 0)
        self.seconds: dict[str, float] = {}

    async def begin(self, *, must_keep: bool = False) -> None:
        """Checks the copies at hand, and claims the downloads of the rest."""
        repo, shelf = self.repo, self.repo.shelf
        await self._settle()
        wanted = [placed for placed in self.handover.files if placed.path is None]
        if shelf and wanted:
            obstacle = None if repo.settings.no_cache else shelf.obstacle
            if obstacle and must_keep:
                raise obstacle
            if obstacle:
                log.warning("%s, so the weights go straight to memory", obstacle.found)
            if obstacle or repo.settings.no_cache:
                self.handover.address = repo.origin.address
            else:
                check_disk(shelf, [placed.file for placed in wanted])
                await self._claim(shelf, wanted)
        await asyncio.to_thread(repo.shelve)

    async def _settle(self) -> None:
        began, repo = time.monotonic(), self.repo
        meter = Meter("Checking hashes", sum(placed.file.size for placed in self.handover.files))
        async with shown(meter, repo.settings):
            await every(self._find_copy(placed, meter) for placed in self.handover.files)
        if meter.done:
            self.seconds["hash"] = time.monotonic() - began

    async def _find_copy(self, placed: Placed, meter: Meter) -> None:
        repo, shelf, file = self.repo, self.repo.shelf, placed.file
        zipped = is_zip(placed.tensors)
        for path in shelf.copies(file) if shelf else [Path(file.key)]:
            if (shelf or file.digest or zipped) and not repo.stamps.passed(path, file.blob):
                if shelf and not file.digest:
                    self._drop(shelf, file, path)  # changed since it came, with no hash to ask
                    continue
                try:
                    facts = await check_path(repo, file, path, zipped, meter)
                except Fault as fault:
                    if shelf is None:
                        raise
                    log.warning("%s, so that file is fetched again", fault.found)
                    self._drop(shelf, file, path)
                    continue
                repo.stamps.remember(path, facts, file.blob)
            placed.path = str(path)
            return

    def _drop(self, shelf: Shelf, file: File, path: Path) -> None:
        """A shard takes a blob that exists for one that has passed."""
        if path == shelf.blob(file) and not self.repo.settings.no_cache:
            with suppress(OSError):
                if not self.repo.stamps.passed(path, file.blob):
                    path.unlink()

    async def _claim(self, shelf: Shelf, wanted: list[Placed]) -> None:
        from tgi_py.store.cache.download import Download

        by_blob = {placed.file.blob: placed for placed in wanted}
        self.meter.total = sum(placed.file.size for placed in by_blob.values())
        if shelf.root != shelf.configured_root:
            log.warning("%s is read-only, so new files go to %s", shelf.configured_root, shelf.root)
        log.info("%s (%s) to %s", self.meter.title, amount(self.meter.total), shelf.root)
        self._downloads = [
            Download(self.repo, shelf, placed.file, is_zip(placed.tensors), self.meter)
            for placed in by_blob.values()
        ]
        for placed in wanted:
            placed.path, placed.arriving = str(shelf.blob(placed.file)), True
        try:
            await every(download.claim() for download in self._downloads)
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
            async with shown(self.meter, repo.settings):
                await together(download.run(turns) for download in self._downloads)
            self.seconds["download"] = time.monotonic() - began
        streamed = [placed.file for placed in self.handover.files if placed.path is None]
        if self.handover.sliced and (hashed := [file for file in streamed if file.digest]):
            meter = Meter("Checking hashes", sum(file.size for file in hashed))
            async with shown(meter, repo.settings):
                for file in hashed:
                    await check_hash(repo.origin, file, repo.listing.remedy, meter)
            self.seconds["hash"] = time.monotonic() - began
        if repo.shelf and not repo.settings.no_cache and not streamed:
            for placed in self.handover.files:
                if placed.path == str(repo.shelf.blob(placed.file)):
                    repo.shelf.link(placed.file)
            repo.shelf.point(repo.revision)


async def fetch_whole(repo: Repo, weights: Weights) -> bytes:
    """For `weights.checkpoint.open_checkpoint`, once nothing is left to wait for."""
    fetch = Fetch(repo, weights)
    await fetch.begin()
    await fetch.finish()
    return fetch.handover.encode()


def check_disk(shelf: Shelf, files: list[File]) -> None:
    need = sum(file.size for file in files)
    for file in files:
        with suppress(OSError):
            need -= data_path(shelf.blob(file)).stat().st_blocks * 512
    free = shutil.disk_usage(shelf.anchor).free
    if need > free:
        raise Fault(
            "disk-too-small",
            f"The download needs {amount(need)}, and {shelf.root} has {amount(free)} free",
            "free some, pass --huggingface-hub-cache with a folder on a larger disk, or pass "
            "--no-cache to load straight into memory",
        )
