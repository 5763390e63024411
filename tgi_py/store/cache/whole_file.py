"""The fallback for a Hub file that ranged reads fail on: huggingface_hub fetches it whole."""

import asyncio
import logging
import os
import shutil
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from tgi_py.errors import Fault, rebuild_fault
from tgi_py.store.cache.partial import PartialBlob
from tgi_py.store.cache.snapshot import CacheSnapshot, check_disk, unwritable
from tgi_py.store.cache.stamps import VerificationStamps, backdate
from tgi_py.store.errors import HashMismatch, ReadFailed
from tgi_py.store.files import RepoFile
from tgi_py.store.hashing import check_hash
from tgi_py.store.progress import ProgressCounter
from tgi_py.store.sources.disk import Disk
from tgi_py.store.sources.hub_library import LibraryError, LibraryFetcher

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class WholeFileFallback:
    """Puts a file in the cache by way of huggingface_hub, verified like any other."""

    def __init__(
        self, fetcher: LibraryFetcher, snapshot: CacheSnapshot, stamps: VerificationStamps
    ) -> None:
        self._fetcher = fetcher
        self._snapshot = snapshot
        self._stamps = stamps

    def may_survive(self, fault: Fault) -> bool:
        """Whether it is worth trying: the transfer failed, and the Hub did not say no."""
        return isinstance(fault, ReadFailed | HashMismatch) and not self._snapshot.obstacle

    async def fetch(self, file: RepoFile, fault: Fault) -> None:
        """Waits for the blob's lock, and fetches the file unless its last holder has."""
        lock = FileLock(self._snapshot.lock(file), thread_local=False, mode=0o664)
        try:
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=0)
                except Timeout:
                    await asyncio.sleep(_POLL_SECONDS)
            if not self._stamps.passed(self._snapshot.blob(file), file.blob):
                await self.fetch_locked(file, fault)
        except OSError as error:
            raise unwritable(self._snapshot.root, error) from None
        finally:
            lock.release(force=True)

    async def fetch_locked(self, file: RepoFile, fault: Fault) -> None:
        """For the holder of the blob's lock. If this fails too, `fault` is raised, extended."""
        blob = self._snapshot.blob(file)
        scratch = blob.with_name(f"{blob.name}.tgi-py-whole.incomplete")
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)  # of a killed process
        check_disk(self._snapshot, file.size)
        log.warning("%s, so huggingface_hub fetches that file whole", fault.problem)
        try:
            path = await self._fetcher.fetch(file.name, scratch)
            await check_hash(Disk(), replace(file, key=str(path)), "", ProgressCounter("", 0))
            await asyncio.to_thread(self._publish, file, path, blob)
        except (LibraryError, HashMismatch) as error:
            reason = error if isinstance(error, LibraryError) else "its copy fails the hash"
            problem = f"{fault.problem}, and huggingface_hub failed too ({reason})"
            raise rebuild_fault(fault.code, problem, fault.remedy) from None
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    def _publish(self, file: RepoFile, path: Path, blob: Path) -> None:
        with path.open("rb") as opened:
            os.fsync(opened.fileno())
        # The parts go first: a shard that read from them must see that they were not kept.
        PartialBlob(blob, file.size).discard()
        file_stat = backdate(path)
        blob.unlink(missing_ok=True)  # it may be a link, and stamps go by the real path
        self._stamps.remember(blob, file_stat, file.blob)
        path.replace(blob)
