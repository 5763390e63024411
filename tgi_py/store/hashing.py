"""Checks a whole file against the Hub's hash, on a disk or at its source."""

import asyncio
from contextlib import aclosing
from pathlib import Path

from tgi_py.store.files import Hasher, RepoFile, Source
from tgi_py.store.formats.sniff import wrong_hash
from tgi_py.store.progress import ProgressCounter
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.sources.ranged_reads import read_in_order


async def check_hash(
    source: Source, file: RepoFile, remedy: str, progress: ProgressCounter
) -> None:
    hasher = Hasher(file)
    if source.address:
        async with aclosing(read_in_order(source, file)) as stream:
            async for data in stream:
                await asyncio.to_thread(hasher.update, data)
                progress.done += len(data)
    else:  # strictly in order, since a seek discards a FUSE mount's prefetch
        await _hash_path(Path(file.key), hasher, progress)
    if not hasher.matches:
        raise wrong_hash(source.where(file.key), hasher.hexdigest, file, remedy)


async def _hash_path(path: Path, hasher: Hasher, progress: ProgressCounter) -> None:
    buffer = memoryview(bytearray(4 << 20))
    try:
        with path.open("rb", buffering=0) as file:

            def step() -> int:
                count = file.readinto(buffer)
                hasher.update(buffer[:count])
                return count

            while count := await asyncio.to_thread(step):
                progress.done += count
    except OSError as error:
        raise unreadable(path, error) from None
