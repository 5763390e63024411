"""Checks whole files against whatever is known of them."""

import asyncio
import logging
import os
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.store.files import Hasher, RepoFile, Source
from tgi_py.store.formats.sniff import HEAD_BYTES, sniff, wrong_hash
from tgi_py.store.formats.tensors import TensorInfo
from tgi_py.store.formats.torch_bin import damaged_record
from tgi_py.store.progress import ProgressCounter
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import Disk, unreadable
from tgi_py.store.sources.ranged_reads import in_order, read_range, split_range

log = logging.getLogger(__name__)

_TAIL_BYTES = 1 << 20


def is_zip(tensors: dict[str, TensorInfo]) -> bool:
    return any(stored.record is not None for stored in tensors.values())


async def check_hash(origin: Source, file: RepoFile, remedy: str, meter: ProgressCounter) -> None:
    hasher = Hasher(file)
    if origin.address:
        async with aclosing(in_order(origin, file)) as stream:
            async for data in stream:
                await asyncio.to_thread(hasher.update, data)
                meter.done += len(data)
    else:  # strictly in order, since a jump drops a FUSE mount's prefetch
        await _hash_path(Path(file.key), hasher, meter)
    if not hasher.passed:
        raise wrong_hash(origin.where(file.key), hasher.found, file, remedy)


async def _hash_path(path: Path, hasher: Hasher, meter: ProgressCounter) -> None:
    buffer = memoryview(bytearray(4 << 20))
    try:
        with path.open("rb", buffering=0) as file:

            def step() -> int:
                count = file.readinto(buffer)
                hasher.update(buffer[:count])
                return count

            while count := await asyncio.to_thread(step):
                meter.done += count
    except OSError as error:
        raise unreadable(path, error) from None


async def check_zip(path: Path, where: str, remedy: str) -> None:
    try:
        problem = await asyncio.to_thread(damaged_record, path)
    except OSError as error:
        raise unreadable(path, error) from None
    if problem:
        raise Fault("hash-mismatch", f"{where} is damaged ({problem})", remedy)


async def check_path(
    repo: Repo, file: RepoFile, path: Path, zipped: bool, meter: ProgressCounter
) -> os.stat_result:
    """Raises what is wrong with a file on a disk. Returns its state from before the check."""
    try:
        facts = await asyncio.to_thread(path.stat)
    except OSError as error:
        raise unreadable(path, error) from None
    found = replace(file, key=str(path), size=facts.st_size, true_size=file.size)
    head = await read_range(Disk(), found, 0, min(HEAD_BYTES, found.size))
    sniff(found, bytes(head), str(path), repo.listing.remedy)
    if file.digest:
        await check_hash(Disk(), found, repo.listing.remedy, meter)
    elif zipped:
        await check_zip(path, str(path), repo.listing.remedy)
        meter.done += file.size
    return facts


async def check_tail(repo: Repo, file: RepoFile) -> None:
    """With no hash, the one sign of a download that was allocated and never finished."""
    if file.digest or file.size < 2 * _TAIL_BYTES:
        return
    origin, source = repo.nearest(file)
    for start, end in reversed(split_range(file.size - _TAIL_BYTES, file.size, _TAIL_BYTES - 4096)):
        if (await read_range(origin, source, start, end)).strip(b"\0"):
            return
    log.warning(
        "%s ends in over 1 MB of zeros, as an unfinished copy does, and has no hash to be checked "
        "against. If the model writes nonsense, %s",
        repo.where(file),
        repo.listing.remedy,
    )
