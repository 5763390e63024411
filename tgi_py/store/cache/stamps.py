"""Remembers which files have been verified, so that a warm start hashes nothing."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tgi_py.settings import Settings
from tgi_py.store.cache.atomic import write_atomically
from tgi_py.store.cache.roots import cache_roots

_STAMP_FOLDER = "tgi-py-verified-v1"


class VerificationStamps:
    """Records the size and mtime of each verified file, so that it is not hashed again."""

    def __init__(self, settings: Settings) -> None:
        self._may_write = not settings.no_cache
        self._roots = cache_roots(settings)
        self._distrusted: set[str] = set()

    def distrust(self, path: Path) -> None:
        """Ignores the stamp of a file that is known to have changed, until it is verified again."""
        self._distrusted.add(os.path.realpath(path))

    def passed(self, path: Path, blob: str) -> bool:
        """Whether the file was verified as this blob, and has not changed since."""
        if self._distrusted and os.path.realpath(path) in self._distrusted:
            return False
        for stamp in self._stamp_paths(path):
            with suppress(OSError):
                if stamp.read_bytes() == _stamp(path.stat(), blob):
                    return True
        return False

    def remember(self, path: Path, file_stat: os.stat_result, blob: str) -> None:
        """Records that the file was verified when it had this size and mtime."""
        self._distrusted.discard(os.path.realpath(path))
        for stamp in self._stamp_paths(path, for_writing=True) if self._may_write else ():
            with suppress(OSError):
                write_atomically(stamp, _stamp(file_stat, blob))
                return

    def _stamp_paths(self, path: Path, *, for_writing: bool = False) -> Iterator[Path]:
        real = os.path.realpath(path)
        for root in self._roots[:1] if for_writing else self._roots:
            # Relative, since a cache may be filled under one path and mounted under another.
            relative = real.removeprefix(os.path.realpath(root) + os.sep)
            # Under `.locks`, which other tools that scan the cache ignore.
            yield root / ".locks" / _STAMP_FOLDER / hashlib.sha1(os.fsencode(relative)).hexdigest()
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"{_STAMP_FOLDER}-{os.getuid()}")
            if not os.path.lexists(folder) or folder.lstat().st_uid == os.getuid():
                yield folder / hashlib.sha1(os.fsencode(real)).hexdigest()


def backdate(path: Path) -> os.stat_result:
    """Sets the mtime back to a whole second, and returns the new stat.

    Image layers and archives keep only whole seconds, and the stamp must still match there.
    """
    with suppress(OSError):
        second = int(path.stat().st_mtime) - 1
        os.utime(path, (second, second))
    return path.stat()


def _stamp(file_stat: os.stat_result, blob: str) -> bytes:
    return f"{file_stat.st_size} {file_stat.st_mtime_ns} {blob}".encode()
