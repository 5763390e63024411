"""From a location to a `Repo`. What a network cannot give, a full cache may."""

import asyncio
import difflib
import hashlib
import importlib
import logging
import os
import re
from contextlib import suppress
from posixpath import basename, dirname, join
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from tgi_py.errors import Fault, Faults
from tgi_py.settings import Settings
from tgi_py.store.cache.snapshot import CacheSnapshot, cache_roots, folder_name, is_offline
from tgi_py.store.errors import (
    FolderNotFound,
    HubFault,
    Offline,
    S3AccessDenied,
    S3NoCredentials,
    S3Unreachable,
    S3WrongPrefix,
)
from tgi_py.store.files import Children, Listing, join_names
from tgi_py.store.location import HubRepo, LocalFolder, Location, S3Prefix
from tgi_py.store.names import ADAPTER_CONFIG, CONFIG
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import Disk
from tgi_py.store.sources.layout import flat, read_layout
from tgi_py.store.sources.ranged_reads import stall_seconds
from tgi_py.system.tasks import gather_or_cancel

if TYPE_CHECKING:
    from tgi_py.store.sources.s3 import Bucket

log = logging.getLogger(__name__)

HUB_SECONDS = 30.0
HUB_SECONDS_IF_CACHED = 5.0


class CallerToken(NamedTuple):
    """The sender of a request, whose own token the Hub must accept."""

    token: str | None

    def __repr__(self) -> str:
        return "Caller(...)"


class S3ClientPool:
    """Keeps S3 clients open between repositories, since making one holds up the event loop."""

    def __init__(self) -> None:
        self._open: dict[str, Bucket] = {}
        self._opening = asyncio.Lock()

    async def lend(self, name: str) -> "Bucket":
        async with self._opening:
            if name not in self._open:
                self._open[name] = await open_bucket(name)
        return self._open[name].borrowed()

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()


async def open_repo(
    location: Location,
    settings: Settings,
    revision: str | None = None,
    caller: CallerToken | None = None,
    buckets: S3ClientPool | None = None,
) -> Repo:
    if isinstance(location, LocalFolder):
        return await _open_folder(location, settings, revision)
    name = folder_name(location.repo_id) if isinstance(location, HubRepo) else _s3_name(location)
    try:
        if isinstance(location, HubRepo):
            return await _open_hub(location.repo_id, settings, revision or "main", caller)
        return await open_s3(location, settings, revision, buckets)
    except Fault as fault:
        offline = isinstance(fault.first, Offline)
        # A cached adapter may be private, and only the Hub can say whether it is this caller's.
        unchecked = caller is not None and isinstance(fault.first, HubFault)
        if unchecked or not isinstance(fault.first, Offline | S3Unreachable | HubFault):
            raise
        try:
            repo = await _open_cached(name, settings, revision)
        except Fault as lack:
            raise Faults([lack] if offline else [fault, lack]) from None
        if repo is None:
            raise
        if not offline:
            log.warning("%s, so the cached copy is used", fault.problem)
        mend = "HF_HUB_OFFLINE unset" if offline else f"access to {location}"
        repo.listing.remedy = f"start once with {mend}, which fetches only what is wanting"
        return repo


async def _open_folder(location: LocalFolder, settings: Settings, revision: str | None) -> Repo:
    disk, path = Disk(), str(location.path)
    if listing := await read_layout(disk, path, revision):
        return Repo(settings, listing, disk)
    if os.path.isfile(path):
        found, remedy = "is a file", f"pass its folder, {dirname(path)}"
    elif os.path.isdir(path):
        found, remedy = "is empty", "check that the volume is mounted there and the copy finished"
    else:
        near = _near(basename(path), (await disk.children(dirname(path))).folders)
        found = f"does not exist{near}"
        remedy = (
            "check the path (in a container, its mount), or write a Hub id as org/name, "
            "with any branch in --revision"
        )
    raise FolderNotFound(f"{path} {found}", remedy)


def _near(name: str, names: set[str]) -> str:
    close = difflib.get_close_matches(name, names, cutoff=0.6)
    return f" (near misses: {join_names(close)})" if close else ""


async def _open_cached(name: str, settings: Settings, revision: str | None) -> Repo | None:
    disk, faults = Disk(), []
    for root in cache_roots(settings):
        try:
            if listing := await read_layout(disk, str(root / name), revision):
                await _borrow(listing, CacheSnapshot(settings, name, listing.commit or ""), disk)
                return Repo(settings, listing, disk)
        except Fault as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    return None


async def _borrow(listing: Listing, snapshot: CacheSnapshot, disk: Disk) -> None:
    """What one cache lacks, another may hold."""
    for name, file in list(listing.absent.items()):
        for path in snapshot.copies(file)[:1]:
            if copy := await disk.stat(str(path)):
                listing.files[name] = replace(
                    copy, name=name, blob=file.blob, true_size=file.size or None
                )
                del listing.absent[name]


async def _open_hub(
    repo_id: str, settings: Settings, revision: str, caller: CallerToken | None
) -> Repo:
    name, roots = folder_name(repo_id), cache_roots(settings)
    if is_offline():
        raise Offline(
            f"HF_HUB_OFFLINE is set, and {repo_id} is not in the cache "
            f"({join_names(map(str, roots))})",
            f"unset it, or run `tgi-py download --model-id {repo_id}` where the Hub is in reach",
        )
    from tgi_py.store.sources import hub

    cached = caller is None and any(os.path.isdir(root / name / "refs") for root in roots)
    seconds = HUB_SECONDS_IF_CACHED if cached else max(HUB_SECONDS, stall_seconds())
    token = caller.token if caller else await asyncio.to_thread(hub.operator_token)
    listing = await asyncio.to_thread(hub.list_repo, repo_id, revision, token, seconds)
    snapshot = CacheSnapshot(settings, name, listing.commit or "")
    return Repo(settings, listing, hub.Hub(token), snapshot, revision)


def _s3_name(location: S3Prefix) -> str:
    """Apart from the Hub's folders, so that no bucket can pose as one of its repositories."""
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
    bucket = await (buckets.lend if buckets else open_bucket)(location.bucket)
    try:
        listing = await _list_s3(bucket, location, revision)
    except BaseException:
        await bucket.close()
        raise
    blobs = "".join(sorted(file.blob for file in listing.files.values()))
    commit = listing.commit or hashlib.sha1(blobs.encode()).hexdigest()
    snapshot = CacheSnapshot(settings, _s3_name(location), commit)
    return Repo(settings, listing, bucket, snapshot, revision or "main")


async def _list_s3(bucket: "Bucket", location: S3Prefix, revision: str | None) -> Listing:
    prefixes, denial = (location.prefix, *location.others), None
    for prefix in prefixes:
        try:
            listing = await read_layout(bucket, prefix, revision)
        except Fault as fault:
            if not isinstance(fault.first, S3AccessDenied | S3NoCredentials):
                raise
            listing, denial = await _probe(bucket, prefix), denial or fault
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
        f"({bucket.context}){await _near_prefixes(bucket, prefixes)}",
        "check the id against `aws s3 ls`; prefixes are case-sensitive",
    )


async def _probe(bucket: "Bucket", prefix: str) -> Listing | None:
    """A bucket may allow reading but not listing."""
    found = await gather_or_cancel(
        bucket.stat(join(prefix, name)) for name in (CONFIG, ADAPTER_CONFIG)
    )
    files = {file.name: file for file in found if file}
    if not files:
        return None
    listing = await flat(bucket, prefix, Children(files, set(), {}))
    listing.listed = False
    return listing


async def _near_prefixes(bucket: "Bucket", prefixes: tuple[str, ...]) -> str:
    """Looks in the deepest folder of each prefix that exists."""
    close, held = set[str](), set[str]()
    for prefix in prefixes:
        with suppress(Fault):
            while prefix and not any(here := await bucket.children(dirname(prefix))):
                prefix = dirname(prefix)
            if prefix:
                names = difflib.get_close_matches(basename(prefix), here.folders, cutoff=0.6)
                close |= {join(dirname(prefix), name, "") for name in names}
                held |= {join(dirname(prefix), name, "") for name in here.folders}
    if close:
        return f"; near misses: {join_names(close)}"
    return f"; it holds {join_names(held)}" if held else ""
