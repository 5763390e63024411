"""How a shard reads a file on a disk, whole or still arriving. Everything here blocks."""

import os
import time
from pathlib import Path
from typing import Protocol

from tgi_py.errors import Fault, FileChanged
from tgi_py.store.cache.partial import data_path, landed_parts
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.sources.ranged_reads import PART_BYTES

_POLL_SECONDS = 0.01
_TRIES = 3  # a network mount fails a read now and then


class Reader(Protocol):
    def read_into(self, start: int, out: memoryview) -> None: ...

    def finish(self) -> None:
        """Returns once what was read is known to be the true file."""

    def close(self) -> None: ...


class FileReader:
    """Uses `pread`: mapped pages count as the process's memory, and some mounts cannot map."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._descriptor: int | None = None
        self._mtime = 0

    def read_into(self, start: int, out: memoryview) -> None:
        failures = 0
        while len(out):
            try:
                count = os.preadv(self._open(), [out], start)
            except OSError as error:
                failures += 1
                if failures == _TRIES:
                    raise unreadable(self._path, error) from None
                time.sleep(failures / 4)
                continue
            if count == 0:
                raise self._changed()
            start, out = start + count, out[count:]

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
            self._mtime = os.fstat(self._descriptor).st_mtime_ns
        return self._descriptor

    def finish(self) -> None:
        if self._descriptor is not None:
            facts = os.fstat(self._descriptor)
            if (facts.st_size, facts.st_mtime_ns) != (self._size, self._mtime):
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
    """Follows a download. The blob gets its name only once its hash has passed."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, size)
        self._landed: set[int] = set()
        self._whole = False

    def read_into(self, start: int, out: memoryview) -> None:
        needed = range(start // PART_BYTES, -(-(start + len(out)) // PART_BYTES))
        while not (self._whole or self._landed.issuperset(needed) or self._look(needed)):
            time.sleep(_POLL_SECONDS)
        super().read_into(start, out)

    def finish(self) -> None:
        while not self._whole:
            self._look(range(0))
            time.sleep(0 if self._whole else _POLL_SECONDS)

    def _look(self, needed: range) -> bool:
        """Whether these parts can be read now."""
        landed = set(landed_parts(self._path, self._size))
        # In the order of the rename, so that a file cannot slip between the two looks.
        partial, whole = _stat(data_path(self._path)), _stat(self._path)
        if self._descriptor is not None:
            ours = os.fstat(self._descriptor)
            if not any(facts and os.path.samestat(facts, ours) for facts in (partial, whole)):
                raise self._changed()
        if whole:
            self._whole = True
        elif landed.issuperset(needed) and needed:
            try:
                if self._descriptor is None:
                    self._descriptor = os.open(data_path(self._path), os.O_RDONLY)
            except FileNotFoundError:
                return False
            self._landed = landed
        return self._whole or self._landed.issuperset(needed)


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
