"""A shard's readers for a file on disk, complete or still downloading. Every call blocks."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from tgi_py.errors import Fault, FileChanged
from tgi_py.store.cache.partial import data_path, downloaded_parts
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.sources.ranged_reads import PART_BYTES

_POLL_SECONDS = 0.01
_MAX_ATTEMPTS = 3  # a network mount fails a read now and then
# One thread fills fresh memory far more slowly than an SSD or the page cache can deliver.
_THREADS, _PIECE_BYTES = 8, 8 << 20


class BlockingReader(Protocol):
    """Reads byte ranges of one weight file."""

    def read_into(self, start: int, out: memoryview) -> None:
        """Fills `out` with the bytes from offset `start`."""

    def finish(self) -> None:
        """Returns once what was read is known to be correct. Raises `Fault` if it is not."""

    def close(self) -> None: ...


class FileReader:
    """Reads a complete file with `pread`.

    It avoids mmap, since mapped pages count as the process's memory and some mounts cannot map.
    """

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._descriptor: int | None = None
        self._mtime = 0
        self._opening = threading.Lock()

    def read_into(self, start: int, out: memoryview) -> None:
        if len(out) <= _PIECE_BYTES:
            self._read_piece(start, out)
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            pieces = [
                pool.submit(self._read_piece, start + offset, out[offset : offset + _PIECE_BYTES])
                for offset in range(0, len(out), _PIECE_BYTES)
            ]
        for piece in pieces:
            piece.result()

    def _read_piece(self, start: int, out: memoryview) -> None:
        failures = 0
        while len(out):
            try:
                count = os.preadv(self._open(), [out], start)
            except OSError as error:
                failures += 1
                if failures == _MAX_ATTEMPTS:
                    raise unreadable(self._path, error) from None
                time.sleep(failures / 4)
                continue
            if count == 0:
                raise self._changed()
            start, out = start + count, out[count:]

    def _open(self) -> int:
        with self._opening:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDONLY)
                self._mtime = os.fstat(self._descriptor).st_mtime_ns
            return self._descriptor

    def finish(self) -> None:
        if self._descriptor is not None:
            file_stat = os.fstat(self._descriptor)
            if (file_stat.st_size, file_stat.st_mtime_ns) != (self._size, self._mtime):
                raise self._changed()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _changed(self) -> Fault:
        return FileChanged(
            f"{self._path} changed while it was being read",
            "start again once nothing is writing to it",
        )


class DownloadingReader(FileReader):
    """Reads a blob while the front downloads it, waiting for each part that it needs.

    The blob gets its final name only once its hash has passed, so `finish` waits for that name.
    """

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, size)
        self._done_parts: set[int] = set()
        self._complete = False

    def read_into(self, start: int, out: memoryview) -> None:
        needed = range(start // PART_BYTES, -(-(start + len(out)) // PART_BYTES))
        while not (self._complete or self._done_parts.issuperset(needed) or self._poll(needed)):
            time.sleep(_POLL_SECONDS)
        super().read_into(start, out)

    def finish(self) -> None:
        while not self._complete:
            self._poll(range(0))
            time.sleep(0 if self._complete else _POLL_SECONDS)

    def _poll(self, needed: range) -> bool:
        """Checks the download's progress, and returns whether these parts can be read now."""
        done_parts = set(downloaded_parts(self._path, self._size))
        # The old name first, so that a rename between the two calls cannot hide the file.
        partial, complete = _stat(data_path(self._path)), _stat(self._path)
        if self._descriptor is not None:
            opened = os.fstat(self._descriptor)
            current = complete or partial
            if not (current and os.path.samestat(current, opened)):
                raise self._changed()
        if complete:
            self._complete = True
        elif done_parts.issuperset(needed) and needed:
            try:
                if self._descriptor is None:
                    self._descriptor = os.open(data_path(self._path), os.O_RDONLY)
            except FileNotFoundError:
                return False
            self._done_parts = done_parts
        return self._complete or self._done_parts.issuperset(needed)


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
