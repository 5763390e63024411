"""Verifies whole files: by the Hub's hash, else by a zip's CRCs, else by signs of damage."""

import asyncio
import logging
import os
from pathlib import Path

from msgspec.structs import replace

from tgi_py.store.errors import HashMismatch
from tgi_py.store.files import RepoFile
from tgi_py.store.formats.sniff import HEAD_BYTES, sniff
from tgi_py.store.formats.tensors import TensorInfo
from tgi_py.store.formats.torch_bin import find_damaged_record
from tgi_py.store.hashing import check_hash
from tgi_py.store.progress import ProgressCounter
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import Disk, unreadable
from tgi_py.store.sources.ranged_reads import read_range, split_range

log = logging.getLogger(__name__)

_TAIL_BYTES = 1 << 20


def is_zip(tensors: dict[str, TensorInfo]) -> bool:
    """Whether these tensors come from a file in torch's zip format."""
    return any(info.record is not None for info in tensors.values())


async def check_zip(path: Path, where: str, remedy: str) -> None:
    try:
        problem = await asyncio.to_thread(find_damaged_record, path)
    except OSError as error:
        raise unreadable(path, error) from None
    if problem:
        raise HashMismatch(f"{where} is damaged ({problem})", remedy)


async def check_path(
    repo: Repo, file: RepoFile, path: Path, zipped: bool, progress: ProgressCounter
) -> os.stat_result:
    """Verifies a file on disk, or raises a `Fault`.

    Returns its stat from before the check, so that a stamp never covers a later change.
    """
    try:
        file_stat = await asyncio.to_thread(path.stat)
    except OSError as error:
        raise unreadable(path, error) from None
    on_disk = replace(file, key=str(path), size=file_stat.st_size, true_size=file.size)
    head = await read_range(Disk(), on_disk, 0, min(HEAD_BYTES, on_disk.size))
    sniff(on_disk, bytes(head), str(path), repo.listing.remedy)
    if file.digest:
        await check_hash(Disk(), on_disk, repo.listing.remedy, progress)
    elif zipped:
        await check_zip(path, str(path), repo.listing.remedy)
        progress.done += file.size
    return file_stat


async def check_tail(repo: Repo, file: RepoFile) -> None:
    """Warns if a file with no hash ends in zeros.

    That is the only sign of a download that was preallocated and never finished.
    """
    if file.digest or file.size < 2 * _TAIL_BYTES:
        return
    source, readable = repo.nearest(file)
    for start, end in reversed(split_range(file.size - _TAIL_BYTES, file.size, _TAIL_BYTES - 4096)):
        if (await read_range(source, readable, start, end)).strip(b"\0"):
            return
    log.warning(
        "%s ends in over 1 MB of zeros, as an unfinished copy does, and has no hash to be checked "
        "against. If the model writes nonsense, %s",
        repo.where(file),
        repo.listing.remedy,
    )
