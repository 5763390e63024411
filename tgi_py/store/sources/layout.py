"""Finds a model's files in a folder or under a prefix, however they are laid out."""

import asyncio
import logging
from posixpath import basename, dirname, join

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.store.cache.trees import Record, decode_tree
from tgi_py.store.errors import LinksLost, RevisionNotFound, Unreadable
from tgi_py.store.files import (
    DIGEST,
    Children,
    ListableSource,
    Listing,
    RepoFile,
    is_safe_name,
    join_names,
)
from tgi_py.store.names import ADAPTER_CONFIG, CONFIG
from tgi_py.store.sources.disk import linked_blob
from tgi_py.store.sources.ranged_reads import read_range
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

TEMPLATES = "additional_chat_templates"
_MARKS = {CONFIG, ADAPTER_CONFIG}
_REPO_FOLDERS = {"snapshots", "blobs", "refs", "trees"}
_MAX_RECORD_BYTES = 64 << 20
_LINK_SIZES = (52, 53, 76, 77)  # of `../../blobs/<hash>` saved as text


async def read_layout(tree: ListableSource, folder: str, revision: str | None) -> Listing | None:
    """None where the folder holds nothing at all."""
    parent = dirname(folder)
    if basename(parent) == "snapshots" and basename(dirname(parent)).startswith("models--"):
        listing = await _snapshot(tree, dirname(parent), basename(folder))
        return _pinned(listing, revision) if listing.files or listing.absent else None
    if basename(folder) in _REPO_FOLDERS and basename(parent).startswith("models--"):
        folder = parent
    here = await tree.children(folder)
    if not any(here):
        return None
    if not _MARKS & {*here.files, *here.dangling}:
        if here.folders & _REPO_FOLDERS:
            return await _repository(tree, folder, revision)
        repos = {name for name in here.folders if name.startswith("models--")}
        if len(repos) > 1:
            raise Fault(
                "several-models",
                f"{tree.where(folder)} is a cache of several models ({join_names(repos)})",
                "add one of those folders to the id",
            )
        for inner in repos or here.folders & {"hub", "huggingface"}:
            return await read_layout(tree, join(folder, inner), revision)
    return _pinned(await flat(tree, folder, here), revision)


async def flat(tree: ListableSource, folder: str, here: Children) -> Listing:
    inner = f"; it has the folders {join_names(here.folders)}" if here.folders else ""
    remedy = "upload it again" if tree.address else "copy it again from where it came"
    if not _MARKS & set(here.files):
        remedy = f"name the folder that holds the model's files{inner}"
    if here.dangling:
        remedy = (
            f"links here lead nowhere (to {join_names(here.dangling.values(), 1)}), "
            "so mount or copy "
            "the whole models--org--name folder, or copy with `cp -rL`"
        )
    return Listing(
        title=tree.where(folder),
        layout="flat folder",
        files=await _with_templates(tree, folder, here),
        remedy=remedy,
        absent={
            name: RepoFile(name=name, size=0, key=join(folder, name)) for name in here.dangling
        },
        folder=folder,
    )


def _pinned(listing: Listing, revision: str | None) -> Listing:
    if revision not in (None, "main", listing.commit):
        log.warning("Revision %s is ignored: %s holds one version only", revision, listing.title)
    return listing


async def _with_templates(tree: ListableSource, folder: str, here: Children) -> dict[str, RepoFile]:
    files = dict(here.files)
    if TEMPLATES in here.folders:
        for file in (await tree.children(join(folder, TEMPLATES))).files.values():
            name = join(TEMPLATES, file.name)
            files[name] = replace(file, name=name)
    return {name: file for name, file in files.items() if is_safe_name(name)}


async def _repository(tree: ListableSource, root: str, revision: str | None) -> Listing | None:
    snapshots = await tree.children(folder := join(root, "snapshots"))
    if _MARKS & set(snapshots.files):  # as LoRAX caches what it took from S3
        return await flat(tree, folder, snapshots)
    commit = await _commit(tree, root, snapshots.folders, revision or "main")
    listing = await _snapshot(tree, root, commit) if commit else None
    if listing and (listing.files or listing.absent):
        return listing
    if not (await tree.children(join(root, "blobs"))).files:
        return None
    raise LinksLost(
        f"{tree.where(root)} is a Hub cache whose snapshot links are lost, and it has no "
        "trees/ record from which to tell which blob is which file",
        "copy it again following links (`cp -rL`, or `aws s3 sync` without --no-follow-symlinks)",
    )


async def _commit(tree: ListableSource, root: str, snapshots: set[str], ref: str) -> str | None:
    text, refs, trees = await asyncio.gather(
        _read(tree, join(root, "refs", ref if is_safe_name(ref) else "?")),
        tree.children(join(root, "refs")),
        tree.children(join(root, "trees")),
    )
    recorded = {name.removesuffix(".json") for name in trees.files if name.endswith(".json")}
    commits = set(filter(is_safe_name, snapshots | recorded))
    named = text.decode("utf-8-sig", "replace").strip()
    if named in commits:
        return named
    unnamed = ref == "main" and not refs.folders and set(refs.files) <= {ref}
    matches = [name for name in commits if unnamed or name.startswith(ref)]
    if len(matches) == 1 or not commits:
        return next(iter(matches), None)
    raise RevisionNotFound(
        f"{tree.where(root)} holds no revision {ref!r}",
        f"pass --revision with one that it holds: {join_names({*refs.files, *commits} - {ref})}",
    )


async def _read(tree: ListableSource, key: str) -> bytearray:
    file = await tree.stat(key)
    if file is None or file.size > _MAX_RECORD_BYTES:
        return bytearray()
    try:
        return await read_range(tree, file, 0, file.size)
    except Unreadable:  # huggingface_hub makes a tree private to its writer
        return bytearray()


async def _snapshot(tree: ListableSource, root: str, commit: str) -> Listing:
    """Joins what the snapshot, the blobs and the tree each know: any of them may be lost."""
    folder = join(root, "snapshots", commit)
    here, blobs, recorded = await asyncio.gather(
        tree.children(folder),
        tree.children(join(root, "blobs")),
        _read(tree, join(root, "trees", f"{commit}.json")),
    )
    records = decode_tree(recorded)
    named = await _with_templates(tree, folder, here)
    listing = Listing(
        title=tree.where(folder),
        layout="Hub cache" if named else "Hub cache without links, rebuilt from trees/",
        files={},
        remedy="upload it again" if tree.address else "copy or download that file again",
        folder=folder,
        commit=commit if DIGEST.fullmatch(commit) else None,
    )

    async def place(name: str) -> None:
        file, record = named.get(name), records.get(name)
        blob = record.blob if record else await _blob_of(tree, file, here.dangling.get(name, ""))
        size = record.size if record else None
        copies = [file, blobs.files.get(blob)]
        if file and not record and blob not in ("", file.blob):
            copies[0] = None  # a link saved as text
        if not any(copies) and record:
            copies.append(await _xet_blob(tree, root, record))
        present = [copy for copy in copies if copy]
        if not present:
            listing.absent[name] = RepoFile(
                name=name, size=size or 0, key=join(folder, name), blob=blob
            )
            return
        best = next((copy for copy in present if copy.size == size), present[0])
        blob = blob or _twin(best, blobs) or best.blob
        listing.files[name] = replace(best, name=name, blob=blob, true_size=size)

    await gather_or_cancel(map(place, {*named, *records, *filter(is_safe_name, here.dangling)}))
    return listing


async def _blob_of(tree: ListableSource, file: RepoFile | None, dangling: str) -> str:
    """The hash that a link tells, whether it is whole, dangling or saved as text."""
    if file is None:
        return linked_blob(dangling)
    if file.digest or file.size not in _LINK_SIZES:
        return file.digest or ""
    return linked_blob((await read_range(tree, file, 0, file.size)).decode(errors="replace"))


def _twin(file: RepoFile, blobs: Children) -> str:
    """A copy that followed links holds each file twice, and the blob's name is its hash.

    In a bucket the twins share an ETag. On a disk only the size pairs them, which is
    safe for a large file alone.
    """
    twins = [
        name
        for name, blob in blobs.files.items()
        if DIGEST.fullmatch(name) and blob.size == file.size
        if (blob.version == file.version if file.blob else len(name) == 64)
    ]
    return twins[0] if len(twins) == 1 else ""


async def _xet_blob(tree: ListableSource, root: str, record: Record) -> RepoFile | None:
    if not record.xet_hash:
        return None
    return await tree.stat(join(dirname(root), "blobs", record.xet_hash[:2], record.xet_hash))
