"""A blob on its way: a sparse file, and a journal of the parts that have landed in it.

The journal lets a download resume, and lets shards read each part as soon as it is there.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from tgi_py.store.cache.snapshot import write_whole
from tgi_py.store.sources.ranged_reads import PART_BYTES

_LINE = re.compile(rb"^(\d{1,9}) ([0-9a-f]{8})$", re.MULTILINE)


def data_path(blob: Path) -> Path:
    """huggingface_hub would append to a file called `<blob>.incomplete`."""
    return blob.with_name(f"{blob.name}.tgi-py.incomplete")


def journal_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.tgi-py-parts.incomplete")


def _heading(size: int) -> bytes:
    return b"tgi-py parts v1 size=%d part=%d\n" % (size, PART_BYTES)


def landed_parts(blob: Path, size: int) -> dict[int, int]:
    """Each part's number, with its CRC-32."""
    with suppress(OSError):
        text = journal_path(blob).read_bytes()
        if text.startswith(_heading(size)):
            return {int(part): int(crc, 16) for part, crc in _LINE.findall(text)}
    return {}


class Partial:
    """Needs the blob's lock. Every method blocks, and opens the files anew."""

    def __init__(self, blob: Path, size: int) -> None:
        self._blob = blob
        self._size = size
        self.path = data_path(blob)

    def resume(self) -> set[int]:
        """The parts that are really there: after a power cut the journal may be ahead."""
        self.path.touch()
        claimed = landed_parts(self._blob, self._size)
        sound = {part: crc for part, crc in claimed.items() if crc32(self.read(part)) == crc}
        lines = b"".join(b"%d %08x\n" % item for item in sound.items())
        write_whole(journal_path(self._blob), _heading(self._size) + lines)
        os.truncate(self.path, self._size)
        return {part for part in sound if part * PART_BYTES < self._size}

    def read(self, part: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(part * PART_BYTES)
            return file.read(PART_BYTES)

    def write(self, part: int, data: bytearray) -> None:
        with self.path.open("r+b") as file:
            file.seek(part * PART_BYTES)
            file.write(data)
        with journal_path(self._blob).open("ab") as journal:
            journal.write(b"%d %08x\n" % (part, crc32(data)))

    def flush(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def publish(self) -> None:
        self.path.replace(self._blob)
        journal_path(self._blob).unlink(missing_ok=True)

    def discard(self) -> None:
        journal_path(self._blob).unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)
