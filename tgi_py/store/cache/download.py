"""Brings one large file into the cache: in parallel parts, resumably, and once however many ask."""

import asyncio
import logging
from contextlib import suppress

from filelock import FileLock, Timeout

from tgi_py.errors import Fault
from tgi_py.store.cache.partial import Partial, landed_parts
from tgi_py.store.cache.snapshot import CacheSnapshot, age, unwritable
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
    def __init__(
        self,
        repo: Repo,
        snapshot: CacheSnapshot,
        file: RepoFile,
        zipped: bool,
        meter: ProgressCounter,
    ) -> None:
        self.file = file
        self.path = snapshot.blob(file)
        self._repo = repo
        self._shelf = snapshot
        self._zipped = zipped
        self._meter = meter
        self._partial = Partial(self.path, file.size)
        self._lock = FileLock(snapshot.lock(file), thread_local=False, mode=0o664)
        self._landed: set[int] = set()
        self._counted = 0

    async def claim(self) -> bool:
        """Takes the lock if it is free, and with it whatever an earlier download left."""
        try:
            self._lock.acquire(timeout=0)
            if not self.path.exists():
                self._landed = await asyncio.to_thread(self._partial.resume)
                self._count(len(self._landed))
        except Timeout:
            return False
        except OSError as error:
            raise unwritable(self._shelf.root, error) from None
        return True

    def release(self) -> None:
        self._lock.release(force=True)

    async def run(self, turns: asyncio.Semaphore) -> None:
        try:
            if not self._lock.is_locked:
                log.info("Another process is downloading %s; following it", self.file.name)
            while not self._lock.is_locked and not await self.claim():
                self._count(len(landed_parts(self.path, self.file.size)))
                await asyncio.sleep(_POLL_SECONDS)
            if not await self._is_there():
                await self._fetch_from_any(turns)
            self._count(self.file.size)
            self._shelf.link(self.file)
        except OSError as error:
            raise unwritable(self._shelf.root, error) from None
        finally:
            self.release()

    async def _is_there(self) -> bool:
        """Whether another process finished it meanwhile."""
        if not self.path.exists():
            return False
        if self._repo.stamps.passed(self.path, self.file.blob):
            return True
        with suppress(Fault):
            facts = await check_path(
                self._repo, self.file, self.path, self._zipped, ProgressCounter("", 0)
            )
            self._repo.stamps.remember(self.path, facts, self.file.blob)
            return True
        self.path.unlink()
        self._landed = await asyncio.to_thread(self._partial.resume)
        return False

    async def _fetch_from_any(self, turns: asyncio.Semaphore) -> None:
        repo = self._repo
        with tracing.span("download", {"file.name": self.file.name, "file.size": self.file.size}):
            try:
                await self._fetch(repo.source, self.file, turns)
            except Fault as fault:
                if repo.spare is None or not self.file.digest:
                    raise
                log.warning("%s, so that file comes from the Hub", fault.problem)
                self._landed = await asyncio.to_thread(self._partial.resume)
                async with repo.spare(self.file) as (origin, file):
                    await self._fetch(origin, file, turns)

    async def _fetch(self, origin: Source, file: RepoFile, turns: asyncio.Semaphore) -> None:
        ranges, hasher = split_range(0, file.size), Hasher(file)
        arrival, complete = asyncio.Event(), asyncio.Event()
        if self._landed:
            log.info("Resuming %s with %d of %d parts", file.name, len(self._landed), len(ranges))

        async def fetch(part: int) -> None:
            async with turns:
                data = await read_range(origin, file, *ranges[part])
                await asyncio.to_thread(self._partial.write, part, data)
            self._landed.add(part)
            self._count(len(self._landed))
            arrival.set()
            if len(self._landed) == len(ranges):
                complete.set()

        async def hash_in_order() -> None:
            for part in range(len(ranges) if file.digest else 0):
                while part not in self._landed:
                    await arrival.wait()
                    arrival.clear()
                await asyncio.to_thread(lambda n: hasher.update(self._partial.read(n)), part)

        async def flush_meanwhile() -> None:
            """A blob is trusted by size and mtime, so it must outlast a power cut."""
            while len(self._landed) < len(ranges):
                await asyncio.to_thread(self._partial.flush)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FLUSH_SECONDS):
                        await complete.wait()
            await asyncio.to_thread(self._partial.flush)

        wanted = [fetch(part) for part in range(len(ranges)) if part not in self._landed]
        await gather_or_cancel([*wanted, hash_in_order(), flush_meanwhile()])
        where, remedy = origin.where(file.key), self._repo.listing.remedy
        try:
            if file.digest and not hasher.passed:
                raise wrong_hash(where, hasher.found, file, f"try again; if it recurs, {remedy}")
            if self._zipped and not file.digest:
                await check_zip(self._partial.path, where, remedy)
        except Fault:
            self._partial.discard()
            raise
        self._repo.stamps.remember(self.path, age(self._partial.path), file.blob)
        self._partial.publish()

    def _count(self, landed: int) -> None:
        done = min(landed * PART_BYTES, self.file.size)
        self._meter.done += done - self._counted
        self._counted = done
