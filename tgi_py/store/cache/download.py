"""Downloads one large file into the cache, in parallel parts that survive a restart."""

import asyncio
import logging
from contextlib import suppress

from filelock import FileLock, Timeout

from tgi_py.errors import Fault
from tgi_py.store.cache.partial import PartialBlob, downloaded_parts
from tgi_py.store.cache.snapshot import CacheSnapshot, unwritable
from tgi_py.store.cache.stamps import backdate
from tgi_py.store.files import Hasher, RepoFile, Source
from tgi_py.store.formats.sniff import wrong_hash
from tgi_py.store.progress import ProgressCounter
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import PART_BYTES, read_range, split_range
from tgi_py.store.verify import check_path, check_zip
from tgi_py.system.tasks import gather_or_cancel
from tgi_py.telemetry import tracing

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 0.25


class Download:
    """The download of one blob.

    Of several processes that need it, one takes its file lock and downloads, and the others wait.
    """

    def __init__(
        self,
        repo: Repo,
        snapshot: CacheSnapshot,
        file: RepoFile,
        zipped: bool,
        progress: ProgressCounter,
    ) -> None:
        self.file = file
        self.path = snapshot.blob(file)
        self._repo = repo
        self._snapshot = snapshot
        self._zipped = zipped
        self._progress = progress
        self._partial = PartialBlob(self.path, file.size)
        self._lock = FileLock(snapshot.lock(file), thread_local=False, mode=0o664)
        self._done_parts: set[int] = set()
        self._reported_bytes = 0

    async def try_lock(self) -> bool:
        """Takes the lock if it is free, and resumes from the parts that are already on disk."""
        try:
            self._lock.acquire(timeout=0)
            if not self.path.exists():
                self._done_parts = await asyncio.to_thread(self._partial.resume)
                self._report_progress(len(self._done_parts))
        except Timeout:
            return False
        except OSError as error:
            raise unwritable(self._snapshot.root, error) from None
        return True

    def release(self) -> None:
        self._lock.release(force=True)

    async def run(self, semaphore: asyncio.Semaphore) -> None:
        """Returns once the blob is verified and in the cache. `semaphore` limits connections."""
        try:
            if not self._lock.is_locked:
                log.info("Another process is downloading %s; following it", self.file.name)
            while not self._lock.is_locked and not await self.try_lock():
                self._report_progress(len(downloaded_parts(self.path, self.file.size)))
                await asyncio.sleep(_POLL_SECONDS)
            if not await self._already_downloaded():
                await self._fetch_with_fallback(semaphore)
            self._report_progress(len(split_range(0, self.file.size)))
            self._snapshot.link(self.file)
        except OSError as error:
            raise unwritable(self._snapshot.root, error) from None
        finally:
            self.release()

    async def _already_downloaded(self) -> bool:
        """Whether another process has finished the blob. A damaged one is deleted."""
        if not self.path.exists():
            return False
        if self._repo.stamps.passed(self.path, self.file.blob):
            return True
        with suppress(Fault):
            file_stat = await check_path(
                self._repo, self.file, self.path, self._zipped, ProgressCounter("", 0)
            )
            self._repo.stamps.remember(self.path, file_stat, self.file.blob)
            return True
        self.path.unlink()
        self._done_parts = await asyncio.to_thread(self._partial.resume)
        return False

    async def _fetch_with_fallback(self, semaphore: asyncio.Semaphore) -> None:
        repo = self._repo
        with tracing.span("download", {"file.name": self.file.name, "file.size": self.file.size}):
            try:
                await self._fetch(repo.source, self.file, semaphore)
            except Fault as fault:
                if repo.whole_file and repo.whole_file.may_survive(fault):
                    await repo.whole_file.fetch_locked(self.file, fault)
                    return
                if repo.fallback is None or not self.file.digest:
                    raise
                log.warning("%s, so that file comes from the Hub", fault.problem)
                self._done_parts = await asyncio.to_thread(self._partial.resume)
                async with repo.fallback(self.file) as (source, file):
                    await self._fetch(source, file, semaphore)

    async def _fetch(self, source: Source, file: RepoFile, semaphore: asyncio.Semaphore) -> None:
        ranges, hasher = split_range(0, file.size), Hasher(file)
        part_arrived, complete = asyncio.Event(), asyncio.Event()
        if self._done_parts:
            log.info(
                "Resuming %s with %d of %d parts", file.name, len(self._done_parts), len(ranges)
            )

        async def fetch(part: int) -> None:
            async with semaphore:
                data = await read_range(source, file, *ranges[part])
                await asyncio.to_thread(self._partial.write, part, data)
            self._done_parts.add(part)
            self._report_progress(len(self._done_parts))
            part_arrived.set()
            if len(self._done_parts) == len(ranges):
                complete.set()

        async def hash_in_order() -> None:
            for part in range(len(ranges) if file.digest else 0):
                while part not in self._done_parts:
                    await part_arrived.wait()
                    part_arrived.clear()
                await asyncio.to_thread(lambda n: hasher.update(self._partial.read(n)), part)

        async def flush_periodically() -> None:
            """Syncs the file to disk as parts arrive, and once more at the end.

            A published blob is trusted by its size and mtime alone, so it must survive a power cut.
            """
            while len(self._done_parts) < len(ranges):
                await asyncio.to_thread(self._partial.flush)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FLUSH_SECONDS):
                        await complete.wait()
            await asyncio.to_thread(self._partial.flush)

        fetches = [fetch(part) for part in range(len(ranges)) if part not in self._done_parts]
        await gather_or_cancel([*fetches, hash_in_order(), flush_periodically()])
        where, remedy = source.where(file.key), self._repo.listing.remedy
        try:
            if file.digest and not hasher.matches:
                raise wrong_hash(
                    where, hasher.hexdigest, file, f"try again; if it recurs, {remedy}"
                )
            if self._zipped and not file.digest:
                await check_zip(self._partial.path, where, remedy)
        except Fault:
            self._partial.discard()
            raise
        self._repo.stamps.remember(self.path, backdate(self._partial.path), file.blob)
        self._partial.publish()

    def _report_progress(self, num_parts: int) -> None:
        done = min(num_parts * PART_BYTES, self.file.size)
        self._progress.done += done - self._reported_bytes
        self._reported_bytes = done
