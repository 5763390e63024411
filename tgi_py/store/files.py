"""The words of this package: a file, a listing of files, and where their bytes come from."""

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
    name: str  # within the model
    size: int  # as found
    key: str  # a path, an S3 key or a URL
    blob: str = ""  # its name in a cache: the Hub's hash, else one made from the ETag
    version: str = ""  # the ETag or mtime that it had when it was listed
    true_size: int | None = None  # where a record says what the size should be

    @property
    def digest(self) -> str | None:
        return self.blob if DIGEST.fullmatch(self.blob) else None


@dataclass(kw_only=True)
class Listing:
    title: str  # where it is, for messages
    layout: str
    files: dict[str, RepoFile]
    remedy: str  # how a damaged or missing file is mended here
    absent: dict[str, RepoFile] = field(default_factory=dict)  # recorded, but not there
    folder: str | None = None  # where a tree keeps the files under their own names
    listed: bool = True  # False where each name has to be asked for
    commit: str | None = None
    pipeline_tag: str | None = None


class HubAddress(Struct, frozen=True, tag=True):
    token: str | None


class S3Address(Struct, frozen=True, tag=True):
    bucket: str


class TransientError(Exception):
    """A read failed in a way that another try may mend."""


class Source(Protocol):
    """Somewhere to read from. Nothing is ever written to it."""

    @property
    def address(self) -> HubAddress | S3Address | None:
        """What another process needs to read from it too. None for a disk."""

    def where(self, key: str) -> str: ...

    def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """One try, which may stop short. Raises `TransientError` or `Fault`."""

    async def close(self) -> None: ...


class Children(NamedTuple):
    files: dict[str, RepoFile]
    folders: set[str]
    dangling: dict[str, str]  # links that lead nowhere, with their targets


class ListableSource(Source, Protocol):
    """An origin with folders: a disk or a bucket."""

    async def children(self, folder: str) -> Children:
        """Empty where there is no such folder."""

    async def stat(self, key: str) -> RepoFile | None: ...


class Hasher:
    """The Hub's two hashes: git's SHA-1 for small files, plain SHA-256 for large ones."""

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
    def found(self) -> str:
        return self._hash.hexdigest()

    @property
    def passed(self) -> bool:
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


def join_names(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(name[:200] for name in ordered[:most]) + rest
