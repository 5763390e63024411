"""A shard's readers that stream from S3 or the Hub straight into memory. Every call blocks."""

import asyncio
import threading
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tgi_py.errors import Fault
from tgi_py.store.files import Hasher, HubAddress, RepoFile, S3Address, Source
from tgi_py.store.formats.sniff import wrong_hash
from tgi_py.store.sources.ranged_reads import CONNECTIONS, read_range, read_range_into, split_range
from tgi_py.system.tasks import cancel_and_wait, gather_or_cancel

T = TypeVar("T")

PART_BYTES = 4 << 20
_MAX_PARTS_IN_FLIGHT = 12
_MIN_REQUEST_BYTES = 1 << 20


class RemoteConnection:
    """A connection to a source, on its own event loop thread, with a cache of recent parts.

    All the files of a checkpoint share it.
    """

    def __init__(self, address: HubAddress | S3Address, window_bytes: int) -> None:
        self.window_parts = window_bytes // PART_BYTES
        self.recent: dict[tuple[str, int], bytearray] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stream", daemon=True)
        self._thread.start()
        self.source = self.submit(_connect(address)).result()

    def submit(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs a coroutine on the connection's loop."""
        if self._loop.is_closed():
            job.close()
            raise Fault(
                "weights-not-kept",
                "The model's weights went straight to memory, and cannot be read again",
                "start with a writable cache and without --no-cache",
            )
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def cache_part(self, key: str, part: int, data: bytearray) -> None:
        """Caches a part, and evicts the oldest once the window is full."""
        self.recent[key, part] = data
        if len(self.recent) > self.window_parts:
            del self.recent[next(iter(self.recent))]

    def close(self) -> None:
        self.recent.clear()
        self.submit(self._disconnect()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _disconnect(self) -> None:
        await cancel_and_wait(
            [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
        )
        await self.source.close()


async def _connect(address: HubAddress | S3Address) -> Source:
    if isinstance(address, S3Address):
        from tgi_py.store.sources.s3 import Bucket

        return await Bucket.open(address.bucket)
    from tgi_py.store.sources.hub import Hub

    return Hub(address.token)


class RangeReader:
    """Fetches exactly the bytes requested, over several connections. It verifies no hash."""

    def __init__(self, connection: RemoteConnection, file: RepoFile) -> None:
        self._connection = connection
        self._file = file

    def read_into(self, start: int, out: memoryview) -> None:
        source, step = self._connection.source, max(_MIN_REQUEST_BYTES, -(-len(out) // CONNECTIONS))
        pieces = split_range(0, len(out), step)
        jobs = (read_range_into(source, self._file, start + a, out[a:b]) for a, b in pieces)
        self._connection.submit(gather_or_cancel(jobs)).result()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


class SequentialReader(RangeReader):
    """Streams the file once from start to end, ahead of the loader, and hashes it on the way.

    A range outside the window, whether far ahead or already evicted, is fetched separately.
    """

    def __init__(self, connection: RemoteConnection, file: RepoFile) -> None:
        super().__init__(connection, file)
        self._unrequested = deque(split_range(0, file.size, PART_BYTES))
        self._in_flight: deque[Future[bytearray]] = deque()
        self._next_part = 0
        self._hasher = Hasher(file)

    def read_into(self, start: int, out: memoryview) -> None:
        connection = self._connection
        while len(out):
            part, skip = divmod(start, PART_BYTES)
            while self._next_part <= part < self._next_part + connection.window_parts:
                self._advance()
            data = connection.recent.get((self._file.key, part))
            if data is None:
                return super().read_into(start, out)
            piece = memoryview(data)[skip : skip + len(out)]
            out[: len(piece)] = piece
            start, out = start + len(piece), out[len(piece) :]
        return None

    def _advance(self) -> None:
        connection, file = self._connection, self._file
        while self._unrequested and len(self._in_flight) < _MAX_PARTS_IN_FLIGHT:
            job = read_range(connection.source, file, *self._unrequested.popleft())
            self._in_flight.append(connection.submit(job))
        data = self._in_flight.popleft().result()
        if file.digest:
            self._hasher.update(data)
        connection.cache_part(file.key, self._next_part, data)
        self._next_part += 1

    def finish(self) -> None:
        if not self._file.digest:
            return
        while self._unrequested or self._in_flight:
            self._advance()
        if not self._hasher.matches:
            where = self._connection.source.where(self._file.key)
            raise wrong_hash(where, self._hasher.hexdigest, self._file, "upload that file again")

    def close(self) -> None:
        self._in_flight.clear()
        self._next_part = self._file.size  # past every part
