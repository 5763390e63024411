"""One commit of a repository in the cache: its blobs, symlinks, tree record and ref."""

import fcntl
import os
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.store.cache.atomic import temporary_path, write_atomically
from tgi_py.store.cache.partial import data_path
from tgi_py.store.cache.roots import cache_roots, configured_roots, nearest_existing
from tgi_py.store.files import RepoFile, format_bytes, is_safe_name


def folder_name(repo_id: str) -> str:
    return "--".join(("models", *repo_id.split("/")))


def unwritable(root: Path, error: OSError) -> Fault:
    return Fault(
        "cache-unwritable",
        f"User {os.getuid()} cannot write to the cache {root} ({error.strerror or error})",
        "pass --huggingface-hub-cache with a writable folder on a disk with room",
    )


class CacheSnapshot:
    """One commit of one repository, across all cache folders, in huggingface_hub's layout."""

    def __init__(self, settings: Settings, name: str, commit: str) -> None:
        self._roots = cache_roots(settings)
        self._name = name
        self._commit = commit
        self.root = self._roots[0]
        self.configured_root = configured_roots(settings)[0]
        self.folder = self.root / name
        self.snapshot = self.folder / "snapshots" / commit

    def blob(self, file: RepoFile) -> Path:
        return self.folder / "blobs" / file.blob

    def lock(self, file: RepoFile) -> Path:
        """The blob's lock file, which huggingface_hub takes too."""
        return self.root / ".locks" / self._name / f"{file.blob}.lock"

    def copies(self, file: RepoFile) -> list[Path]:
        """The paths in any cache that should hold this file. They have not been verified."""
        candidates = [Path("blobs", file.blob)]
        if file.digest:
            candidates.append(Path("snapshots", self._commit, file.name))
        paths = (root / self._name / candidate for root in self._roots for candidate in candidates)
        distinct = {os.path.realpath(path): path for path in reversed(list(paths))}
        return [path for path in reversed(distinct.values()) if os.path.isfile(path)]

    @property
    def anchor(self) -> Path:
        """The repository's folder, or else its nearest ancestor that exists."""
        return nearest_existing(self.folder)

    @cached_property
    def obstacle(self) -> Fault | None:
        """The fault that prevents downloading here, if any.

        It tries a write and a lock, since permission bits do not tell the whole truth.
        """
        try:
            for folder in (self.folder / "blobs", self.root / ".locks" / self._name):
                probe = temporary_path(folder / "probe")
                write_atomically(probe, b"")
                try:
                    with probe.open("r+b") as opened:
                        fcntl.flock(opened, fcntl.LOCK_EX)
                finally:
                    probe.unlink()
        except OSError as error:
            return unwritable(self.root, error)
        return None

    def link(self, file: RepoFile) -> None:
        """Symlinks a file's name to its blob. Where that fails, the tree record maps the two."""
        path, blob = self.snapshot / file.name, self.blob(file)
        with suppress(OSError):
            if blob.exists() and not (path.exists() and path.samefile(blob)):
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary = temporary_path(path)
                temporary.symlink_to(os.path.relpath(blob, path.parent))
                temporary.replace(path)

    @property
    def tree(self) -> Path:
        return self.folder / "trees" / f"{self._commit}.json"

    def write_ref(self, revision: str) -> None:
        """Points a branch or tag at this commit.

        Call it last, so that the previous commit stays usable offline until this one is complete.
        """
        if is_safe_name(revision) and not self._commit.startswith(revision):
            ref = self.folder / "refs" / revision
            with suppress(OSError):
                if not ref.exists() or ref.read_bytes() != self._commit.encode():
                    write_atomically(ref, self._commit.encode())


def bytes_left(snapshot: CacheSnapshot, files: list[RepoFile]) -> int:
    """The room that these files still need, beyond what unfinished downloads of them take."""
    needed = sum(file.size for file in files)
    for file in files:
        with suppress(OSError):
            needed -= data_path(snapshot.blob(file)).stat().st_blocks * 512
    return needed


def check_disk(snapshot: CacheSnapshot, needed: int) -> None:
    """Raises a `Fault` if the cache's disk has less room than `needed` bytes."""
    free = shutil.disk_usage(snapshot.anchor).free
    if needed > free:
        raise Fault(
            "disk-too-small",
            f"The download needs {format_bytes(needed)}, "
            f"and {snapshot.root} has {format_bytes(free)} free",
            "free some, pass --huggingface-hub-cache with a folder on a larger disk, or pass "
            "--no-cache to load straight into memory",
        )
