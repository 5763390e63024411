"""A resolved model or adapter: its listing, where to read it, and the copies in the cache."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import join
from typing import TYPE_CHECKING, Any, Self, cast

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.store.cache.atomic import write_atomically
from tgi_py.store.cache.snapshot import CacheSnapshot
from tgi_py.store.cache.stamps import VerificationStamps, backdate
from tgi_py.store.cache.trees import encode_tree
from tgi_py.store.documents import parse_json
from tgi_py.store.errors import FileMissing
from tgi_py.store.files import (
    Hasher,
    ListableSource,
    Listing,
    RepoFile,
    Source,
    format_bytes,
    is_safe_name,
    join_names,
)
from tgi_py.store.formats.sniff import sniff, wrong_hash
from tgi_py.store.sources.disk import Disk
from tgi_py.store.sources.ranged_reads import read_range

if TYPE_CHECKING:
    from tgi_py.store.cache.whole_file import WholeFileFallback

log = logging.getLogger(__name__)

MAX_SMALL_BYTES = 256 << 20

FallbackOpener = Callable[[RepoFile], AbstractAsyncContextManager[tuple[Source, RepoFile]]]


@dataclass
class Repo:
    """An opened model or adapter. It reads and verifies small files, through the cache."""

    settings: Settings
    listing: Listing
    source: Source
    snapshot: CacheSnapshot | None = None  # None for a folder, which is read where it is
    revision: str = "main"
    # Set for a mirror: opens the Hub's copy of a file that turns out to be damaged.
    fallback: FallbackOpener | None = None
    whole_file: "WholeFileFallback | None" = None  # set for the Hub, if there is a cache
    small: dict[str, bytes] = field(default_factory=dict)  # each file that was read whole

    def __post_init__(self) -> None:
        self.stamps = VerificationStamps(self.settings)
        self._fetched: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.source.close()

    def __contains__(self, name: str) -> bool:
        return name in self.listing.files

    def where(self, file: RepoFile) -> str:
        return self.source.where(file.key)

    def missing(self, *names: str) -> Fault:
        """The fault that reports these files as missing."""
        return FileMissing(f"{self.listing.title} lacks {join_names(names)}", self.listing.remedy)

    async def look_up(self, name: str) -> RepoFile | None:
        """Finds a file, even one that is not listed: in a subfolder or an unlistable bucket."""
        listing = self.listing
        unknown = name not in listing.files and ("/" in name or not listing.listed)
        if unknown and listing.folder is not None and is_safe_name(name):
            file = await cast(ListableSource, self.source).stat(join(listing.folder, name))
            if file:
                listing.files[name] = replace(file, name=name)
        return listing.files.get(name)

    def trusted_copy(self, file: RepoFile) -> Path | None:
        """A copy in the cache that has passed its check and not changed since."""
        copies = self.snapshot.copies(file) if self.snapshot else []
        return next((path for path in copies if self.stamps.passed(path, file.blob)), None)

    def nearest(self, file: RepoFile) -> tuple[Source, RepoFile]:
        """Where to read a file: a verified copy in the cache, or else the source."""
        copy = self.trusted_copy(file)
        return (Disk(), replace(file, key=str(copy))) if copy else (self.source, file)

    async def read_range(self, file: RepoFile, start: int, end: int) -> bytes:
        """Part of a file, from `nearest`. If that fails, the whole file may be fetched instead."""
        try:
            return bytes(await read_range(*self.nearest(file), start, end))
        except Fault as fault:
            await self._fetch_whole(file, fault)
        return bytes(await read_range(*self.nearest(file), start, end))

    async def _fetch_whole(self, file: RepoFile, fault: Fault) -> None:
        """Puts a verified copy in the cache by other means, or raises the fault."""
        if not (self.whole_file and self.whole_file.may_survive(fault)):
            raise fault
        await self.whole_file.fetch(file, fault)

    async def read_json(self, name: str) -> dict[str, Any]:
        data = await self.read(name)
        return parse_json(data, self.where(self.listing.files[name]))

    async def read(self, name: str) -> bytes:
        """Reads and verifies a whole small file, and keeps it in `small`."""
        if name not in self.small:
            file = self.listing.files.get(name)
            if file is None:
                raise self.missing(name)
            if file.size > MAX_SMALL_BYTES:
                raise Fault(
                    "file-too-large",
                    f"{self.where(file)} has {format_bytes(file.size)}, "
                    "too much for a file of its kind",
                    self.listing.remedy,
                )
            cached = await asyncio.to_thread(self._read_cached, file)
            if cached is None:
                self._fetched.add(name)
            self.small[name] = await self._read_source(file) if cached is None else cached
        return self.small[name]

    def _read_cached(self, file: RepoFile) -> bytes | None:
        for path in self.snapshot.copies(file) if self.snapshot else []:
            with suppress(OSError):
                data = path.read_bytes() if path.stat().st_size == file.size else None
                if data is not None and self._is_intact(file, data, path):
                    return data
                if file.digest:
                    log.warning("%s in the cache is damaged, and is fetched again", path)
        return None

    def _is_intact(self, file: RepoFile, data: bytes, path: Path) -> bool:
        return _hashed(file, data).matches if file.digest else self.stamps.passed(path, file.blob)

    async def _read_source(self, file: RepoFile) -> bytes:
        try:
            return self._verified(file, bytes(await read_range(self.source, file, 0, file.size)))
        except Fault as fault:
            await self._fetch_whole(file, fault)
        return self._verified(file, bytes(await read_range(*self.nearest(file), 0, file.size)))

    def _verified(self, file: RepoFile, data: bytes) -> bytes:
        hasher, where = _hashed(file, data), self.where(file)
        if not hasher.matches and file.digest and self._is_edited(file, data):
            log.warning("%s differs from the Hub's, and is used as it was edited", where)
            return data
        sniff(file, data, where, self.listing.remedy)
        if not hasher.matches and file.digest:
            raise wrong_hash(where, hasher.hexdigest, file, self.listing.remedy)
        return data

    def _is_edited(self, file: RepoFile, data: bytes) -> bool:
        """Whether a hash mismatch looks like a hand edit of a local JSON file.

        Damage does not leave valid JSON behind, except for the body of an error reply.
        """
        if self.snapshot is None and file.name.endswith(".json"):
            with suppress(Fault):
                return set(parse_json(data, "")) - {"error"} != set()
        return False

    def write_to_cache(self) -> None:
        """Writes the listing and the small files to the cache, if it is writable. Blocks."""
        snapshot = self.snapshot
        if snapshot is None or self.settings.no_cache:
            return
        with suppress(OSError):
            if not snapshot.tree.exists():
                write_atomically(snapshot.tree, self._encode_tree())
            for name, data in self.small.items():
                file = self.listing.files[name]
                path = snapshot.blob(file)
                if name in self._fetched:
                    write_atomically(path, data)
                    self.stamps.remember(path, backdate(path), file.blob)
                snapshot.link(file)

    def make_current(self) -> None:
        """Makes this version the one that a start without the network finds. Blocks.

        Call it once the weights are in the cache.
        """
        assert self.snapshot
        # Files with no hash, in a subfolder or an unlistable bucket, can change within a snapshot.
        if not all(file.digest for file in self.listing.files.values()):
            with suppress(OSError):
                if self.snapshot.tree.read_bytes() != (tree := self._encode_tree()):
                    write_atomically(self.snapshot.tree, tree)
        self.snapshot.write_ref(self.revision)

    def _encode_tree(self) -> bytes:
        known = self.listing.absent | self.listing.files
        return encode_tree(file for file in known.values() if file.blob)


def _hashed(file: RepoFile, data: bytes) -> Hasher:
    hasher = Hasher(file)
    hasher.update(data)
    return hasher
