"""The package's basic types: a file, a listing of files, and a source to read them from."""

import hashlib
import re
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec import Struct

DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
BLOB = re.compile(rf"{DIGEST.pattern}|etag-[0-9a-f]{{40}}")
MAX_FILE_BYTES = 1 << 40


class RepoFile(Struct, frozen=True, kw_only=True):
    """One file of a model or adapter, as its source lists it."""

    name: str  # relative to the model's folder
    size: int  # as the source reports it
    key: str  # a path, an S3 key or a URL
    blob: str = ""  # its name in the cache: the Hub's hash, or else a hash of the ETag
    version: str = ""  # the ETag or mtime that it had when it was listed
    true_size: int | None = None  # what a tree record says the size should be

    @property
    def digest(self) -> str | None:
        """The Hub's hash of the content, if it is known."""
        return self.blob if DIGEST.fullmatch(self.blob) else None


@dataclass(kw_only=True)
class Listing:
    """The files of one version of a model or adapter."""

    title: str  # where it is, for messages
    layout: str  # how the files are arranged, for messages
    files: dict[str, RepoFile]
    remedy: str  # how the user can fix a damaged or missing file here
    absent: dict[str, RepoFile] = field(default_factory=dict)  # recorded, but not there
    folder: str | None = None  # the disk or bucket folder that has the files by name
    listed: bool = True  # False if the bucket forbids listing, so each name must be looked up
    named_file: str | None = None  # set if the id named this GGUF file, and not its folder
    commit: str | None = None
    pipeline_tag: str | None = None


class HubAddress(Struct, frozen=True, tag=True):
    """What another process needs to read from the Hub."""

    token: str | None


class S3Address(Struct, frozen=True, tag=True):
    """What another process needs to read from a bucket."""

    bucket: str


class TransientError(Exception):
    """A failed read that is worth retrying."""


class Throttled(Exception):
    """A read that the source asks to have repeated later. It does not count as a failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Source(Protocol):
    """A place to read files from: the Hub, a bucket or a disk."""

    @property
    def address(self) -> HubAddress | S3Address | None:
        """What another process needs to read from it too. None for a disk."""

    def where(self, key: str) -> str:
        """The full path or URL of a key, for messages."""

    def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """Makes one attempt, which may end early. Raises `TransientError`, `Throttled`, `Fault`."""

    async def close(self) -> None: ...


class Children(NamedTuple):
    """The direct contents of one folder."""

    files: dict[str, RepoFile]
    folders: set[str]
    dangling: dict[str, str]  # broken symlinks, with their targets


class ListableSource(Source, Protocol):
    """A source that has folders: a disk or a bucket."""

    async def children(self, folder: str) -> Children:
        """Lists a folder. A missing folder is empty."""

    async def stat(self, key: str) -> RepoFile | None: ...


class Hasher:
    """Checks a file's content against the Hub's hash.

    That is git's SHA-1 for a small file, and plain SHA-256 for one in Git LFS.
    """

    def __init__(self, file: RepoFile) -> None:
        self._digest = file.digest
        git_prefix = b"blob %d\0" % file.size
        self._hash = hashlib.sha1(git_prefix) if len(file.blob) == 40 else hashlib.sha256()
        # In a SHA-256 repository a small file's hash has git's prefix too.
        small = len(file.blob) == 64 and file.size < 10 << 20
        self._hashes = [self._hash, hashlib.sha256(git_prefix)] if small else [self._hash]

    def update(self, data: bytes | bytearray | memoryview) -> None:
        for each in self._hashes:
            each.update(data)

    @property
    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    @property
    def matches(self) -> bool:
        return any(each.hexdigest() == self._digest for each in self._hashes)


def is_safe_name(name: str) -> bool:
    """Whether a name from a listing or an index stays inside the folder that it is joined to."""
    if len(name) > 1024 or not name.isprintable() or "\\" in name:
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) < 250 for part in name.split("/"))


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def join_names(names: Iterable[str], limit: int = 8) -> str:
    """Sorts and joins names for a message, and counts those past the limit."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(name[:200] for name in ordered[:limit]) + rest
