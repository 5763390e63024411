"""Tells whether weights are the same as those that were loaded before."""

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


def content_key(manifest: CheckpointManifest) -> list[object] | None:
    """A value that changes whenever the checkpoint's bytes do, found without reading them.

    It has each file's hash or ETag, or else its path and identity. None if a file has neither.
    """
    key: list[object] = []
    for each in manifest.files:
        if each.file.blob:
            key.append(each.file.blob)
        elif each.path and (identity := _identity(each.path)):
            key.append((os.fsencode(os.path.realpath(each.path)), identity))
        else:
            return None
        key.append(sorted(each.tensors))  # an adapter's tables may take the place of some
    return key


def cached_copies(manifest: CheckpointManifest) -> set[str]:
    """The identities of the files that are known by a hash or ETag, and are on a disk already.

    Such a copy may be trusted on its stamp alone, so its bytes may not be what its hash says.
    """
    return {
        f"{each.file.blob} {_identity(each.path)}"
        for each in manifest.files
        if each.file.blob and each.path and not each.downloading
    }


def _identity(path: str) -> _Identity | None:
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
