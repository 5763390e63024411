"""The cache, in the Hub's own layout. Everything is written under another name, then renamed."""

import fcntl
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.store.files import RepoFile, is_safe_name

_STAMPS = "tgi-py-verified-v1"


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().upper() in ("1", "ON", "YES", "TRUE")


def is_offline() -> bool:
    return is_on("HF_HUB_OFFLINE") or is_on("TRANSFORMERS_OFFLINE")


def _configured_roots(settings: Settings) -> list[Path]:
    names = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
    named = [settings.huggingface_hub_cache, *map(os.environ.get, names)]
    if os.environ.get("HF_HOME") or not any(named):
        home = os.environ.get("HF_HOME") or _default_home()
        # TGI's images set HF_HOME=/data, and their older releases kept models in /data itself.
        named += [f"{home}/hub", home]
    return [_absolute(root) for root in named if root]


def _default_home() -> str:
    return f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))


def cache_roots(settings: Settings) -> list[Path]:
    """All are read; the first is written. The user's own cache stands in for a read-only one."""
    roots, spare = _configured_roots(settings), _absolute(f"{_default_home()}/hub")
    if not os.access(_existing(roots[0]), os.W_OK) and os.access(_existing(spare), os.W_OK):
        roots.insert(0, spare)
    return list(dict.fromkeys(roots))


def folder_name(repo_id: str) -> str:
    return "--".join(("models", *repo_id.split("/")))


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _draft(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def unwritable(root: Path, error: OSError) -> Fault:
    return Fault(
        "cache-unwritable",
        f"User {os.getuid()} cannot write to the cache {root} ({error.strerror or error})",
        "pass --huggingface-hub-cache with a writable folder on a disk with room",
    )


class Stamps:
    """Remembers which files have passed their check, by size and mtime."""

    def __init__(self, settings: Settings) -> None:
        self._keeps = not settings.no_cache
        self._roots = cache_roots(settings)

    def passed(self, path: Path, blob: str) -> bool:
        for stamp in self._places(path):
            with suppress(OSError):
                if stamp.read_bytes() == _stamp(path.stat(), blob):
                    return True
        return False

    def remember(self, path: Path, facts: os.stat_result, blob: str) -> None:
        for stamp in self._places(path, written=True) if self._keeps else ():
            with suppress(OSError):
                write_whole(stamp, _stamp(facts, blob))
                return

    def _places(self, path: Path, *, written: bool = False) -> Iterator[Path]:
        real = os.path.realpath(path)
        for root in self._roots[:1] if written else self._roots:
            # Relative, since a cache may be filled under one path and mounted under another.
            inside = real.removeprefix(os.path.realpath(root) + os.sep)
            # Other tools pass over `.locks`.
            yield root / ".locks" / _STAMPS / hashlib.sha1(os.fsencode(inside)).hexdigest()
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"{_STAMPS}-{os.getuid()}")
            if not os.path.lexists(folder) or folder.lstat().st_uid == os.getuid():
                yield folder / hashlib.sha1(os.fsencode(real)).hexdigest()


def age(path: Path) -> os.stat_result:
    """Sets the mtime back to a whole second: all that an image layer or an archive keeps."""
    with suppress(OSError):
        second = int(path.stat().st_mtime) - 1
        os.utime(path, (second, second))
    return path.stat()


def _stamp(facts: os.stat_result, blob: str) -> bytes:
    return f"{facts.st_size} {facts.st_mtime_ns} {blob}".encode()


class CacheSnapshot:
    """One commit of one repository, in the caches."""

    def __init__(self, settings: Settings, name: str, commit: str) -> None:
        self._roots = cache_roots(settings)
        self._name = name
        self._commit = commit
        self.root = self._roots[0]
        self.configured_root = _configured_roots(settings)[0]
        self.folder = self.root / name
        self.snapshot = self.folder / "snapshots" / commit

    def blob(self, file: RepoFile) -> Path:
        return self.folder / "blobs" / file.blob

    def lock(self, file: RepoFile) -> Path:
        """The one that huggingface_hub takes too."""
        return self.root / ".locks" / self._name / f"{file.blob}.lock"

    def copies(self, file: RepoFile) -> list[Path]:
        """What claims to be this file. None of it is trusted yet."""
        places = [Path("blobs", file.blob)]
        if file.digest:
            places.append(Path("snapshots", self._commit, file.name))
        paths = (root / self._name / place for root in self._roots for place in places)
        distinct = {os.path.realpath(path): path for path in reversed(list(paths))}
        return [path for path in reversed(distinct.values()) if os.path.isfile(path)]

    @property
    def anchor(self) -> Path:
        """The folder, or as much of its path as exists."""
        return _existing(self.folder)

    @cached_property
    def obstacle(self) -> Fault | None:
        """Why nothing can be downloaded here. Modes can lie, so it tries."""
        try:
            for folder in (self.folder / "blobs", self.root / ".locks" / self._name):
                probe = _draft(folder / "probe")
                write_whole(probe, b"")
                try:
                    with probe.open("r+b") as opened:
                        fcntl.flock(opened, fcntl.LOCK_EX)
                finally:
                    probe.unlink()
        except OSError as error:
            return unwritable(self.root, error)
        return None

    def link(self, file: RepoFile) -> None:
        """Names a blob in the snapshot. Where links cannot be made, the tree names it."""
        path, blob = self.snapshot / file.name, self.blob(file)
        with suppress(OSError):
            if blob.exists() and not (path.exists() and path.samefile(blob)):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = _draft(path)
                draft.symlink_to(os.path.relpath(blob, path.parent))
                draft.replace(path)

    @property
    def tree(self) -> Path:
        return self.folder / "trees" / f"{self._commit}.json"

    def write_ref(self, revision: str) -> None:
        """Last of all, so that the commit before stays usable offline until this one is whole."""
        if is_safe_name(revision) and not self._commit.startswith(revision):
            ref = self.folder / "refs" / revision
            with suppress(OSError):
                if not ref.exists() or ref.read_bytes() != self._commit.encode():
                    write_whole(ref, self._commit.encode())
