"""Finds a model's files in a folder or under a prefix, however they are laid out."""

import asyncio
import logging
from posixpath import basename, dirname, join

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.store.cache.trees import TreeRecord, decode_tree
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
from tgi_py.store.formats.gguf import MAGIC
from tgi_py.store.names import ADAPTER_CONFIG, CONFIG
from tgi_py.store.sources.disk import linked_blob
from tgi_py.store.sources.ranged_reads import read_range
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

TEMPLATES = "additional_chat_templates"
_CONFIG_NAMES = {CONFIG, ADAPTER_CONFIG}
_REPO_FOLDERS = {"snapshots", "blobs", "refs", "trees"}
_MAX_RECORD_BYTES = 64 << 20
_LINK_SIZES = (52, 53, 76, 77)  # of `../../blobs/<hash>` saved as text


async def read_layout(source: ListableSource, folder: str, revision: str | None) -> Listing | None:
    """Lists a flat folder, a Hub cache or any folder within one. None if it is empty."""
    parent = dirname(folder)
    if basename(parent) == "snapshots" and basename(dirname(parent)).startswith("models--"):
        listing = await _list_snapshot(source, dirname(parent), basename(folder))
        return (
            _warn_if_revision_ignored(listing, revision)
            if listing.files or listing.absent
            else None
        )
    if basename(folder) in _REPO_FOLDERS and basename(parent).startswith("models--"):
        folder = parent
    children = await source.children(folder)
    if not any(children):
        return None
    if not _CONFIG_NAMES & {*children.files, *children.dangling}:
        if children.folders & _REPO_FOLDERS:
            return await _list_repository(source, folder, revision)
        repos = {name for name in children.folders if name.startswith("models--")}
        if len(repos) > 1:
            raise Fault(
                "several-models",
                f"{source.where(folder)} is a cache of several models ({join_names(repos)})",
                "add one of those folders to the id",
            )
        for inner in repos or children.folders & {"hub", "huggingface"}:
            return await read_layout(source, join(folder, inner), revision)
    return _warn_if_revision_ignored(await flat_listing(source, folder, children), revision)


async def flat_listing(source: ListableSource, folder: str, children: Children) -> Listing:
    """Lists a folder that holds the model's files directly."""
    inner = f"; it has the folders {join_names(children.folders)}" if children.folders else ""
    remedy = "upload it again" if source.address else "copy it again from where it came"
    has_gguf = any(name.lower().endswith(".gguf") for name in children.files)
    if not (has_gguf or _CONFIG_NAMES & set(children.files)):
        remedy = f"name the folder that holds the model's files{inner}"
    if children.dangling:
        remedy = (
            f"links here lead nowhere (to {join_names(children.dangling.values(), 1)}), "
            "so mount or copy "
            "the whole models--org--name folder, or copy with `cp -rL`"
        )
    return Listing(
        title=source.where(folder),
        layout="flat folder",
        files=await _with_templates(source, folder, children),
        remedy=remedy,
        absent={
            name: RepoFile(name=name, size=0, key=join(folder, name)) for name in children.dangling
        },
        folder=folder,
    )


async def gguf_listing(source: ListableSource, key: str) -> Listing | None:
    """Lists one GGUF file, whose other parts can be looked up. None if the key is not one.

    The content counts as well as the name, since Ollama names its files by their hashes.
    """
    if (file := await source.stat(key)) is None:
        return None
    is_named = key.lower().endswith(".gguf")
    if not is_named and await read_range(source, file, 0, min(file.size, len(MAGIC))) != MAGIC:
        return None
    return Listing(
        title=source.where(key),
        layout="GGUF file",
        files={file.name: file},
        remedy="upload it again" if source.address else "copy it again from where it came",
        folder=dirname(key),
        listed=False,
        named_file=file.name,
    )


def _warn_if_revision_ignored(listing: Listing, revision: str | None) -> Listing:
    """Warns if a revision was asked of a folder that holds only one version."""
    if revision not in (None, "main", listing.commit):
        log.warning("Revision %s is ignored: %s holds one version only", revision, listing.title)
    return listing


async def _with_templates(
    source: ListableSource, folder: str, children: Children
) -> dict[str, RepoFile]:
    """A folder's files, with those in its subfolder of chat templates."""
    files = dict(children.files)
    if TEMPLATES in children.folders:
        for file in (await source.children(join(folder, TEMPLATES))).files.values():
            name = join(TEMPLATES, file.name)
            files[name] = replace(file, name=name)
    return {name: file for name, file in files.items() if is_safe_name(name)}


async def _list_repository(
    source: ListableSource, root: str, revision: str | None
) -> Listing | None:
    """Lists one revision of a `models--org--name` cache folder."""
    snapshots = await source.children(folder := join(root, "snapshots"))
    if _CONFIG_NAMES & set(snapshots.files):  # as LoRAX caches what it took from S3
        return await flat_listing(source, folder, snapshots)
    commit = await _resolve_commit(source, root, snapshots.folders, revision or "main")
    listing = await _list_snapshot(source, root, commit) if commit else None
    if listing and (listing.files or listing.absent):
        return listing
    if not (await source.children(join(root, "blobs"))).files:
        return None
    raise LinksLost(
        f"{source.where(root)} is a Hub cache whose snapshot links are lost, and it has no "
        "trees/ record from which to tell which blob is which file",
        "copy it again following links (`cp -rL`, or `aws s3 sync` without --no-follow-symlinks)",
    )


async def _resolve_commit(
    source: ListableSource, root: str, snapshots: set[str], ref: str
) -> str | None:
    """Resolves a branch, tag or commit prefix to a commit that the cache folder holds."""
    text, refs, trees = await asyncio.gather(
        _read_record(source, join(root, "refs", ref if is_safe_name(ref) else "?")),
        source.children(join(root, "refs")),
        source.children(join(root, "trees")),
    )
    recorded = {name.removesuffix(".json") for name in trees.files if name.endswith(".json")}
    commits = set(filter(is_safe_name, snapshots | recorded))
    target = text.decode("utf-8-sig", "replace").strip()
    if target in commits:
        return target
    no_other_refs = ref == "main" and not refs.folders and set(refs.files) <= {ref}
    matches = [name for name in commits if no_other_refs or name.startswith(ref)]
    if len(matches) == 1 or not commits:
        return next(iter(matches), None)
    raise RevisionNotFound(
        f"{source.where(root)} holds no revision {ref!r}",
        f"pass --revision with one that it holds: {join_names({*refs.files, *commits} - {ref})}",
    )


async def _read_record(source: ListableSource, key: str) -> bytearray:
    """Reads a ref or a tree record. One that is missing, huge or private reads as empty."""
    file = await source.stat(key)
    if file is None or file.size > _MAX_RECORD_BYTES:
        return bytearray()
    try:
        return await read_range(source, file, 0, file.size)
    except Unreadable:  # huggingface_hub makes a tree private to its writer
        return bytearray()


async def _list_snapshot(source: ListableSource, root: str, commit: str) -> Listing:
    """Lists a commit from its snapshot folder, the blobs and the tree record.

    A copy of a cache may have lost any of the three, so each fills the others' gaps.
    """
    folder = join(root, "snapshots", commit)
    children, blobs, recorded = await asyncio.gather(
        source.children(folder),
        source.children(join(root, "blobs")),
        _read_record(source, join(root, "trees", f"{commit}.json")),
    )
    records = decode_tree(recorded)
    by_name = await _with_templates(source, folder, children)
    listing = Listing(
        title=source.where(folder),
        layout="Hub cache" if by_name else "Hub cache without links, rebuilt from trees/",
        files={},
        remedy="upload it again" if source.address else "copy or download that file again",
        folder=folder,
        commit=commit if DIGEST.fullmatch(commit) else None,
    )

    async def add_file(name: str) -> None:
        file, record = by_name.get(name), records.get(name)
        blob = (
            record.blob if record else await _blob_of(source, file, children.dangling.get(name, ""))
        )
        size = record.size if record else None
        copies = [file, blobs.files.get(blob)]
        if file and not record and blob not in ("", file.blob):
            copies[0] = None  # a link saved as text
        if not any(copies) and record:
            copies.append(await _xet_blob(source, root, record))
        present = [copy for copy in copies if copy]
        if not present:
            listing.absent[name] = RepoFile(
                name=name, size=size or 0, key=join(folder, name), blob=blob
            )
            return
        best = next((copy for copy in present if copy.size == size), present[0])
        blob = blob or _matching_blob(best, blobs) or best.blob
        listing.files[name] = replace(best, name=name, blob=blob, true_size=size)

    await gather_or_cancel(
        map(add_file, {*by_name, *records, *filter(is_safe_name, children.dangling)})
    )
    return listing


async def _blob_of(source: ListableSource, file: RepoFile | None, dangling: str) -> str:
    """The hash in a symlink's target, whether the link is intact, broken or saved as text."""
    if file is None:
        return linked_blob(dangling)
    if file.digest or file.size not in _LINK_SIZES:
        return file.digest or ""
    return linked_blob((await read_range(source, file, 0, file.size)).decode(errors="replace"))


def _matching_blob(file: RepoFile, blobs: Children) -> str:
    """Finds a file's hash from the name of an identical blob.

    A copy that followed symlinks holds each file twice. In a bucket the two share an ETag. On a
    disk only the size pairs them, which is safe only for a large (LFS) file.
    """
    matches = [
        name
        for name, blob in blobs.files.items()
        if DIGEST.fullmatch(name) and blob.size == file.size
        if (blob.version == file.version if file.blob else len(name) == 64)
    ]
    return matches[0] if len(matches) == 1 else ""


async def _xet_blob(source: ListableSource, root: str, record: TreeRecord) -> RepoFile | None:
    """Finds a file in the Xet blob folder that all repositories of a cache share."""
    if not record.xet_hash:
        return None
    return await source.stat(join(dirname(root), "blobs", record.xet_hash[:2], record.xet_hash))
