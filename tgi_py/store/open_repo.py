"""Opens a location as a `Repo`, and falls back to the cache when the network fails."""

import asyncio
import difflib
import logging
import os
from pathlib import Path
from posixpath import basename, dirname
from typing import NamedTuple

from msgspec.structs import replace

from tgi_py.errors import Fault, Faults, first_fault
from tgi_py.settings import Settings
from tgi_py.store.cache.roots import cache_roots, is_offline
from tgi_py.store.cache.snapshot import CacheSnapshot, folder_name
from tgi_py.store.errors import FolderNotFound, HubFault, Offline, S3Unreachable
from tgi_py.store.files import Listing, is_safe_name, join_names
from tgi_py.store.location import HubRepo, LocalFolder, Location
from tgi_py.store.open_s3 import S3ClientPool, open_s3, s3_cache_name
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import Disk
from tgi_py.store.sources.layout import gguf_listing, read_layout
from tgi_py.store.sources.ranged_reads import stall_seconds

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 30.0
HUB_TIMEOUT_SECONDS_IF_CACHED = 5.0


class CallerToken(NamedTuple):
    """The Hub token that came with a request, to be used instead of the server's own."""

    token: str | None

    def __repr__(self) -> str:
        return "CallerToken(...)"


async def open_repo(
    location: Location,
    settings: Settings,
    revision: str | None = None,
    caller: CallerToken | None = None,
    buckets: S3ClientPool | None = None,
) -> Repo:
    """Lists the files at a location. `caller` is set when a request named it, not the operator."""
    if isinstance(location, LocalFolder):
        return await _open_folder(location, settings, revision)
    name = (
        folder_name(location.repo_id) if isinstance(location, HubRepo) else s3_cache_name(location)
    )
    try:
        if isinstance(location, HubRepo):
            return await _open_hub(location.repo_id, settings, revision or "main", caller)
        return await open_s3(location, settings, revision, buckets)
    except Fault as fault:
        offline = isinstance(first_fault(fault), Offline)
        # A cached adapter may be private, and only the Hub can say whether it is this caller's.
        token_unchecked = caller is not None and isinstance(first_fault(fault), HubFault)
        if token_unchecked or not isinstance(
            first_fault(fault), Offline | S3Unreachable | HubFault
        ):
            raise
        try:
            repo = await _open_cached(name, settings, revision)
        except Fault as cache_fault:
            raise Faults([cache_fault] if offline else [fault, cache_fault]) from None
        if repo is None:
            raise
        if not offline:
            log.warning("%s, so the cached copy is used", fault.problem)
        condition = "HF_HUB_OFFLINE unset" if offline else f"access to {location}"
        repo.listing.remedy = f"start once with {condition}, which fetches only what is wanting"
        return repo


async def _open_folder(location: LocalFolder, settings: Settings, revision: str | None) -> Repo:
    disk, path = Disk(), str(location.path)
    if listing := await read_layout(disk, path, revision) or await gguf_listing(disk, path):
        return Repo(settings, listing, disk)
    if os.path.isfile(path):
        problem, remedy = "is a file", f"pass its folder, {dirname(path)}"
    elif os.path.isdir(path):
        problem, remedy = "is empty", "check that the volume is mounted there and the copy finished"
    else:
        hint = _suggest_names(basename(path), (await disk.children(dirname(path))).folders)
        problem = f"does not exist{hint}"
        remedy = (
            "check the path (in a container, its mount), or write a Hub id as org/name, "
            "with any branch in --revision"
        )
    raise FolderNotFound(f"{path} {problem}", remedy)


def _suggest_names(name: str, names: set[str]) -> str:
    close = difflib.get_close_matches(name, names, cutoff=0.6)
    return f" (near misses: {join_names(close)})" if close else ""


async def _open_cached(name: str, settings: Settings, revision: str | None) -> Repo | None:
    """Opens the first cached copy of the repository, if there is one."""
    disk, faults = Disk(), []
    for root in cache_roots(settings):
        try:
            if listing := await read_layout(disk, str(root / name), revision):
                snapshot = CacheSnapshot(settings, name, listing.commit or "")
                await _fill_from_other_caches(listing, snapshot, disk)
                return Repo(settings, listing, disk)
        except Fault as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    return None


async def _fill_from_other_caches(listing: Listing, snapshot: CacheSnapshot, disk: Disk) -> None:
    """Resolves the listing's absent files to copies in any of the cache folders."""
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
    from tgi_py.store.cache.whole_file import WholeFileFallback
    from tgi_py.store.sources import hub, hub_errors, hub_library, hub_listing

    cached = caller is None and any(_has_revision(root / name, revision) for root in roots)
    timeout = HUB_TIMEOUT_SECONDS_IF_CACHED if cached else max(HUB_TIMEOUT_SECONDS, stall_seconds())
    patience = hub_errors.REQUEST_PATIENCE_SECONDS if caller else hub_errors.START_PATIENCE_SECONDS
    token = caller.token if caller else await asyncio.to_thread(hub.operator_token)
    listing = await hub_listing.list_repo(
        repo_id, revision, token, timeout, 0 if cached else patience
    )
    commit = listing.commit or ""
    snapshot = CacheSnapshot(settings, name, commit)
    repo = Repo(settings, listing, hub.Hub(token, patience), snapshot, revision)
    if not settings.no_cache:
        fetcher = hub_library.LibraryFetcher(hub.endpoint(), repo_id, commit, token)
        repo.whole_file = WholeFileFallback(fetcher, snapshot, repo.stamps)
    return repo


def _has_revision(folder: Path, revision: str) -> bool:
    """Whether a cache seems able to serve this revision, so that the Hub is not worth a wait."""
    if not is_safe_name(revision):
        return False
    if os.path.isfile(folder / "refs" / revision):
        return True
    is_pinned = os.path.isdir(folder / "snapshots" / revision)
    return is_pinned and not any(folder.glob("blobs/*.incomplete"))
