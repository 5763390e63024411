"""A batch's output file, which is also the journal from which an interrupted run resumes.

Each record is appended as soon as it is known, and the file is put in the input's order at the
end. The index of records is a temporary SQLite database, so memory does not grow with the file.
"""

import fcntl
import os
import shutil
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from tgi_py.errors import Fault
from tgi_py.library.batch.input_file import ID_PREFIX, InputLine
from tgi_py.library.batch.records import BatchRecord

_RECORD_START = f'{{"id":"{ID_PREFIX}'.encode()
# `line` is null for an earlier run's answer until a line of this input claims it.
_SCHEMA = """
    CREATE TABLE records (line INTEGER UNIQUE, id, custom_id, start, size);
    CREATE INDEX by_custom_id ON records (custom_id);
    CREATE TABLE first_uses (custom_id PRIMARY KEY, line);
"""


class OutputFile:
    """The records of a batch, earlier runs' included. Get one from `open_output`.

    Its methods may be called from one thread at a time.
    """

    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection) -> None:
        self._path = path
        self._file = file
        self._index = index
        self._index.executescript(_SCHEMA)
        self._end = 0  # of the last whole record
        self._read_earlier_run()

    def first_use(self, line: InputLine) -> int:
        """The number of the first line that has this line's `custom_id`."""
        key = _key(line.custom_id)
        self._index.execute("INSERT OR IGNORE INTO first_uses VALUES (?, ?)", (key, line.number))
        found = self._index.execute("SELECT line FROM first_uses WHERE custom_id = ?", (key,))
        return int(found.fetchone()[0])

    def claim_answer(self, line: InputLine) -> bool:
        """Whether an earlier run answered this request. Raises `Fault` if it answered another."""
        query = "SELECT rowid, id FROM records WHERE custom_id = ?"
        found = self._index.execute(query, (_key(line.custom_id),)).fetchone()
        if found and found[1] != line.id:
            raise self._answers_another(line)
        if found:
            claim = "UPDATE records SET line = ? WHERE rowid = ?"
            self._index.execute(claim, (line.number, found[0]))
        return bool(found)

    def check_unanswered(self, line: InputLine) -> None:
        """Raises `Fault` if this malformed line's `custom_id` has an answer that no line claimed.

        The file would otherwise hold both an answer and an error for it.
        """
        query = "SELECT 1 FROM records WHERE custom_id = ? AND line IS NULL"
        if self._index.execute(query, (_key(line.custom_id),)).fetchone():
            raise self._answers_another(line)

    def count_earlier_answers(self) -> int:
        """Those whose lines have left the input count too, since they stay in the file."""
        return int(self._index.execute("SELECT count(custom_id) FROM records").fetchone()[0])

    def append(self, line: InputLine, record: bytes) -> None:
        """The record survives a kill as soon as this returns."""
        self._file.truncate(self._end)  # drops the half record that a killed run may have left
        self._file.write(record)
        self._file.flush()
        self._add(line.number, line.id, None, len(record))

    def sort(self) -> None:
        """Rewrites the file in the input's order, without the errors of earlier runs."""
        sorted_path = self._path.with_name(f".{self._path.name}.sorting")
        places = "SELECT start, size FROM records ORDER BY line NULLS LAST, start"
        try:
            with sorted_path.open("wb") as out:
                for start, size in self._index.execute(places):
                    out.write(os.pread(self._file.fileno(), size, start))
                out.flush()
                os.fsync(out.fileno())
            shutil.copymode(self._path, sorted_path)
            sorted_path.replace(self._path)
        finally:
            sorted_path.unlink(missing_ok=True)

    def _answers_another(self, line: InputLine) -> Fault:
        return Fault(
            "batch-output",
            f"{self._path} answers the custom_id {line.custom_id!r:.80} for another model, or "
            f"with other flags, or for a request that differs from line {line.number}",
            "name a new output file, or delete that record to have it answered again",
        )

    def _read_earlier_run(self) -> None:
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                record = msgspec.json.decode(text.removeprefix(BOM_UTF8), type=BatchRecord)
            except (msgspec.DecodeError, UnicodeDecodeError):
                record = None
            if record and not text.endswith(b"\n"):  # an editor dropped the last newline
                self._file.write(b"\n")
                self._file.flush()
                text += b"\n"
            if record and not record.error:
                self._add(None, record.id, _key(record.custom_id), len(text))
            elif record or not text.strip():
                self._end += len(text)  # a failed request is tried again
            elif not _is_half_record(text):
                raise Fault(
                    "batch-output",
                    f"Line {number} of {self._path} was not written by `tgi-py batch`",
                    "name a new output file, since this one would be overwritten",
                )

    def _add(self, line: int | None, record_id: str, custom_id: str | None, size: int) -> None:
        row = line, record_id, custom_id, self._end, size
        self._index.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)
        self._end += size


def _key(custom_id: str | int | None) -> str:
    return repr(custom_id)  # keeps 1 and "1" apart


def _is_half_record(text: bytes) -> bool:
    """Whether it is what a kill leaves at the end of the file. A power cut can add NULs."""
    start = text.rstrip(b"\0")[: len(_RECORD_START)]
    return not text.endswith(b"\n") and _RECORD_START.startswith(start)


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    """Locks and reads the file. A failure to write it, in the block too, becomes a `Fault`."""
    try:
        if path.exists() and not path.is_file():
            raise _unwritable(path, "it is not a regular file")
        with ExitStack() as stack:
            file = stack.enter_context(path.open("a+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            index = stack.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
            yield OutputFile(path.resolve(), file, index)
    except BlockingIOError:
        problem = f"Another `tgi-py batch` is writing to {path}"
        raise Fault("batch-output", problem, "wait for it, or name another file") from None
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    except sqlite3.OperationalError as error:
        raise _unwritable(path, f"its index in the temporary folder failed: {error}") from None


def _unwritable(path: Path, reason: str | None) -> Fault:
    return Fault(
        "batch-output",
        f"{path} cannot be written ({reason})",
        "name a file in a writable folder with room; the same command then resumes",
    )
