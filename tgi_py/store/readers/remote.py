"""How a shard reads from S3 or the Hub straight into memory. Its methods block."""

import asyncio
import threading
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tgi_py.errors import Fault
from tgi_py.store.files import Hasher, HubAddress, RepoFile, S3Address, Source
from tgi_py.store.formats.sniff import wrong_hash
from tgi_py.store.sources.ranged_reads import CONNECTIONS, fill, read_range, split_range
from tgi_py.system.tasks import cancel_and_wait, gather_or_cancel

T = TypeVar("T")

PART_BYTES = 4 << 20
_PARTS_AHEAD = 12
_SMALLEST_PIECE = 1 << 20


class RemoteConnection:
    """The connection, on a loop of its own, and the parts lately read from any of its files."""

    def __init__(self, address: HubAddress | S3Address, window_bytes: int) -> None:
        self.window_parts = window_bytes // PART_BYTES
        self.recent: dict[tuple[str, int], bytearray] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stream", daemon=True)
        self._thread.start()
        self.source = self.start(_connect(address)).result()

    def start(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            job.close()
            raise Fault(
                "weights-not-kept",
                "The model's weights went straight to memory, and cannot be read again",
                "start with a writable cache and without --no-cache",
            )
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def keep(self, key: str, part: int, data: bytearray) -> None:
        self.recent[key, part] = data
        if len(self.recent) > self.window_parts:
            del self.recent[next(iter(self.recent))]

    def close(self) -> None:
        self.recent.clear()
        self.start(self._hang_up()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _hang_up(self) -> None:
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
    """Asks for exactly the bytes wanted, over several connections."""

    def __init__(self, stream: RemoteConnection, file: RepoFile) -> None:
        self._stream = stream
        self._file = file

    def read_into(self, start: int, out: memoryview) -> None:
        origin, step = self._stream.source, max(_SMALLEST_PIECE, -(-len(out) // CONNECTIONS))
        pieces = split_range(0, len(out), step)
        jobs = (fill(origin, self._file, start + a, out[a:b]) for a, b in pieces)
        self._stream.start(gather_or_cancel(jobs)).result()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


class SequentialReader(RangeReader):
    """Runs through the file once, ahead of the loader, and hashes it on the way.

    A range outside the window, far ahead or long past, is asked for apart.
    """

    def __init__(self, stream: RemoteConnection, file: RepoFile) -> None:
        super().__init__(stream, file)
        self._unasked = deque(split_range(0, file.size, PART_BYTES))
        self._ahead: deque[Future[bytearray]] = deque()
        self._next = 0
        self._hasher = Hasher(file)

    def read_into(self, start: int, out: memoryview) -> None:
        stream = self._stream
        while len(out):
            part, skip = divmod(start, PART_BYTES)
            while self._next <= part < self._next + stream.window_parts:
                self._advance()
            data = stream.recent.get((self._file.key, part))
            if data is None:
                return super().read_into(start, out)
            piece = memoryview(data)[skip : skip + len(out)]
            out[: len(piece)] = piece
            start, out = start + len(piece), out[len(piece) :]
        return None

    def _advance(self) -> None:
        stream, file = self._stream, self._file
        while self._unasked and len(self._ahead) < _PARTS_AHEAD:
            job = read_range(stream.source, file, *self._unasked.popleft())
            self._ahead.append(stream.start(job))
        data = self._ahead.popleft().result()
        if file.digest:
            self._hasher.update(data)
        stream.keep(file.key, self._next, data)
        self._next += 1

    def finish(self) -> None:
        if not self._file.digest:
            return
        while self._unasked or self._ahead:
            self._advance()
        if not self._hasher.passed:
            where = self._stream.source.where(self._file.key)
            raise wrong_hash(where, self._hasher.found, self._file, "upload that file again")

    def close(self) -> None:
        self._ahead.clear()
        self._next = self._file.size  # past every part
