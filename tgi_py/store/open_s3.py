"""Opens an S3 prefix as a `Repo`. aioboto3 is imported only when a bucket is first used."""

import asyncio
import difflib
import hashlib
import importlib
import re
from contextlib import suppress
from posixpath import basename, dirname, join
from typing import TYPE_CHECKING

from tgi_py.errors import Fault, first_fault
from tgi_py.settings import Settings
from tgi_py.store.cache.snapshot import CacheSnapshot
from tgi_py.store.errors import S3AccessDenied, S3NoCredentials, S3WrongPrefix
from tgi_py.store.files import Children, Listing, join_names
from tgi_py.store.location import S3Prefix
from tgi_py.store.names import ADAPTER_CONFIG, CONFIG
from tgi_py.store.repo import Repo
from tgi_py.store.sources.layout import flat_listing, gguf_listing, read_layout
from tgi_py.system.tasks import gather_or_cancel

if TYPE_CHECKING:
    from tgi_py.store.sources.s3 import Bucket


class S3ClientPool:
    """Keeps one S3 client per bucket open, since creating a client blocks the event loop."""

    def __init__(self) -> None:
        self._open: dict[str, Bucket] = {}
        self._opening = asyncio.Lock()

    async def get(self, name: str) -> "Bucket":
        """Returns a `Bucket` on the shared client. Closing it leaves the client open."""
        async with self._opening:
            if name not in self._open:
                self._open[name] = await open_bucket(name)
        return self._open[name].borrowed()

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()


def s3_cache_name(location: S3Prefix) -> str:
    """The cache folder for a prefix.

    It differs from any Hub repository's, so that a bucket cannot pose as one.
    """
    words = re.sub(r"[^A-Za-z0-9]+", "-", basename(location.prefix))[-60:].strip("-") or "root"
    return f"models--s3--{words}-{hashlib.sha1(str(location).encode()).hexdigest()[:12]}"


async def open_bucket(name: str) -> "Bucket":
    # Importing aioboto3 takes long enough to stall running streams.
    s3 = await asyncio.to_thread(importlib.import_module, "tgi_py.store.sources.s3")
    bucket: Bucket = await s3.Bucket.open(name)
    return bucket


async def open_s3(
    location: S3Prefix,
    settings: Settings,
    revision: str | None,
    buckets: S3ClientPool | None = None,
) -> Repo:
    """Lists a prefix. A flat folder has no commit, so a hash of its ETags names the snapshot."""
    bucket = await (buckets.get if buckets else open_bucket)(location.bucket)
    try:
        listing = await _list_s3(bucket, location, revision)
    except BaseException:
        await bucket.close()
        raise
    blobs = "".join(sorted(file.blob for file in listing.files.values()))
    commit = listing.commit or hashlib.sha1(blobs.encode()).hexdigest()
    snapshot = CacheSnapshot(settings, s3_cache_name(location), commit)
    return Repo(settings, listing, bucket, snapshot, revision or "main")


async def _list_s3(bucket: "Bucket", location: S3Prefix, revision: str | None) -> Listing:
    """Lists the first prefix that has files, or explains why none has."""
    prefixes, denial = (location.prefix, *location.others), None
    # A file is tried first only by its name, since a bucket may allow reading but not listing.
    is_named = location.prefix.lower().endswith(".gguf")
    if is_named and (listing := await gguf_listing(bucket, location.prefix)):
        return listing
    for prefix in prefixes:
        try:
            listing = await read_layout(bucket, prefix, revision)
        except Fault as fault:
            if not isinstance(first_fault(fault), S3AccessDenied | S3NoCredentials):
                raise
            listing, denial = await _probe_unlistable(bucket, prefix), denial or fault
        if listing:
            return listing
    if denial:
        raise denial
    if location.prefix and await bucket.stat(location.prefix):
        raise S3WrongPrefix(
            f"{location} is a file ({bucket.context})",
            f"pass its prefix, {S3Prefix(location.bucket, dirname(location.prefix))}",
        )
    raise S3WrongPrefix(
        f"Bucket {bucket.name!r} has nothing under {' or '.join(f'{p}/' for p in prefixes)} "
        f"({bucket.context}){await _suggest_prefixes(bucket, prefixes)}",
        "check the id against `aws s3 ls`; prefixes are case-sensitive",
    )


async def _probe_unlistable(bucket: "Bucket", prefix: str) -> Listing | None:
    """Looks for a config file by name, since a bucket may allow reading but not listing."""
    configs = await gather_or_cancel(
        bucket.stat(join(prefix, name)) for name in (CONFIG, ADAPTER_CONFIG)
    )
    files = {file.name: file for file in configs if file}
    if not files:
        return None
    listing = await flat_listing(bucket, prefix, Children(files, set(), {}))
    listing.listed = False
    return listing


async def _suggest_prefixes(bucket: "Bucket", prefixes: tuple[str, ...]) -> str:
    """Suggests similar prefixes, from the deepest existing folder of each one that was tried."""
    close, existing = set[str](), set[str]()
    for prefix in prefixes:
        with suppress(Fault):
            while prefix and not any(children := await bucket.children(dirname(prefix))):
                prefix = dirname(prefix)
            if prefix:
                names = difflib.get_close_matches(basename(prefix), children.folders, cutoff=0.6)
                close |= {join(dirname(prefix), name, "") for name in names}
                existing |= {join(dirname(prefix), name, "") for name in children.folders}
    if close:
        return f"; near misses: {join_names(close)}"
    return f"; it holds {join_names(existing)}" if existing else ""
