"""A blob that is being downloaded: a sparse file, and a journal of the parts written to it.

The journal lets a download resume, and lets shards read each part as soon as it is there.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from tgi_py.store.cache.atomic import write_atomically
from tgi_py.store.sources.ranged_reads import PART_BYTES

_LINE = re.compile(rb"^(\d{1,9}) ([0-9a-f]{8})$", re.MULTILINE)


def data_path(blob: Path) -> Path:
    """The sparse file. It is not `<blob>.incomplete`, which huggingface_hub would append to."""
    return blob.with_name(f"{blob.name}.tgi-py.incomplete")


def journal_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.tgi-py-parts.incomplete")


def _journal_header(size: int) -> bytes:
    return b"tgi-py parts v1 size=%d part=%d\n" % (size, PART_BYTES)


def downloaded_parts(blob: Path, size: int) -> dict[int, int]:
    """Reads the journal: the CRC-32 of each part that was written, by part number."""
    with suppress(OSError):
        text = journal_path(blob).read_bytes()
        if text.startswith(_journal_header(size)):
            return {int(part): int(crc, 16) for part, crc in _LINE.findall(text)}
    return {}


class PartialBlob:
    """Writes a blob's sparse file and journal.

    The caller must hold the blob's lock. Every method blocks, and opens the files anew.
    """

    def __init__(self, blob: Path, size: int) -> None:
        self._blob = blob
        self._size = size
        self.path = data_path(blob)

    def resume(self) -> set[int]:
        """Returns the parts that pass their CRC: after a power cut, the journal may list more."""
        self.path.touch()
        journaled = downloaded_parts(self._blob, self._size)
        intact = {part: crc for part, crc in journaled.items() if crc32(self.read(part)) == crc}
        lines = b"".join(b"%d %08x\n" % item for item in intact.items())
        write_atomically(journal_path(self._blob), _journal_header(self._size) + lines)
        os.truncate(self.path, self._size)
        return {part for part in intact if part * PART_BYTES < self._size}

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
        """Gives the finished file the blob's name, which tells readers that it is verified."""
        self.path.replace(self._blob)
        journal_path(self._blob).unlink(missing_ok=True)

    def discard(self) -> None:
        journal_path(self._blob).unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)
