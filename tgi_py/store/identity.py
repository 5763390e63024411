"""Tells whether weights are the same as those that were loaded before."""

import os
from contextlib import aclosing, suppress
from itertools import compress
from pathlib import Path

from tgi_py.errors import Fault, FileChanged
from tgi_py.store.files import RepoFile, TransientError
from tgi_py.store.gather import gather_faults
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.store.repo import Repo

# Size, mtime and ctime. A copy can keep a file's mtime, but no write can keep its ctime.
_Identity = tuple[int, int, int]


class WeightIdentities:
    """The identity of each file of a checkpoint at one moment. It blocks on the disk."""

    def __init__(self, manifest: CheckpointManifest) -> None:
        self._files = {each.path: each.file for each in manifest.files if each.path}
        self._identities = {path: _identity(path) for path in self._files}
        self._objects = _unhashed_objects(manifest)

    def changed(self) -> list[Path]:
        """The files that have been written, replaced or deleted since.

        Raises `Fault` if one has neither a hash to check it by, nor a source to fetch it from.
        """
        paths = [path for path, known in self._identities.items() if _identity(path) != known]
        for path in paths:
            if not self._files[path].blob:
                raise _weights_changed(
                    f"{path} has changed since the server loaded it, and has no hash to show that "
                    "it holds the same weights"
                )
        return list(map(Path, paths))

    def check_same_objects(self, relisted: CheckpointManifest) -> None:
        """Raises `Fault` if a new listing has other S3 objects. No commit pins a flat prefix."""
        objects = _unhashed_objects(relisted)
        if self._objects and (new := objects.keys() - self._objects.keys()):
            name = min(objects[blob] for blob in new)
            raise _weights_changed(f"{name} has been replaced in S3 since the server loaded it")


async def check_objects_unchanged(repo: Repo, manifest: CheckpointManifest) -> None:
    """Raises `Fault` if S3 no longer has the listed version of an object that must be read again.

    Any other failure is left to the load or the download, which retry it.
    """

    async def is_changed(file: RepoFile) -> bool:
        # A conditional read, since the reply to a HEAD cannot tell a deletion from a denial.
        with suppress(Fault, TransientError):
            try:
                async with aclosing(repo.source.read(file, 0, 1)) as chunks:
                    await anext(chunks, None)
            except FileChanged:
                return True
        return False

    # A download from a mirror that has changed goes on from the Hub.
    files = [
        each.file
        for each in manifest.files
        if each.file.version and (each.path is None or (each.downloading and not repo.fallback))
    ]
    results = await gather_faults(map(is_changed, files))
    if changed := list(compress(files, results)):
        raise _weights_changed(
            f"{repo.where(changed[0])} has been replaced or deleted since the server loaded it, "
            "and no cache has a copy"
        )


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


def _unhashed_objects(manifest: CheckpointManifest) -> dict[str, str]:
    """The names of the files that are known only by an ETag, by their blobs."""
    files = (each.file for each in manifest.files)
    return {file.blob: file.name for file in files if file.blob and not file.digest}


def _weights_changed(problem: str) -> Fault:
    return Fault("weights-changed", problem, "start the server again, to serve what is there now")


def _identity(path: str) -> _Identity | None:
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
