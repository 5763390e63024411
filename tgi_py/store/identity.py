"""Tells whether the weights on a disk are still those that a server first loaded."""

import os
from pathlib import Path

from tgi_py.errors import Fault
from tgi_py.store.manifest import CheckpointManifest

# Size, mtime and ctime. A copy can keep a file's mtime, but no write can keep its ctime.
_Identity = tuple[int, int, int]


class WeightIdentities:
    """The identity of each file of a checkpoint at one moment. Every call blocks on the disk."""

    def __init__(self, manifest: CheckpointManifest) -> None:
        self._files = {each.path: each.file for each in manifest.files if each.path}
        self._identities = {path: _identity(path) for path in self._files}

    def changed(self) -> list[Path]:
        """The files that have been written, replaced or deleted since.

        Raises `Fault` if one has neither a hash to check it by, nor a source to fetch it from.
        """
        paths = [path for path, known in self._identities.items() if _identity(path) != known]
        for path in paths:
            if not self._files[path].blob:
                raise Fault(
                    "weights-changed",
                    f"{path} has changed since the server loaded it, and has no hash to show that "
                    "it holds the same weights",
                    "start the server again, to serve what is there now",
                )
        return list(map(Path, paths))


def _identity(path: str) -> _Identity | None:
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
