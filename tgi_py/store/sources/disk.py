"""A local folder as a source. It needs only listing and `pread`, so any mount will do."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator

from tgi_py.errors import Fault
from tgi_py.store.errors import Unreadable
from tgi_py.store.files import DIGEST, Children, RepoFile, TransientError
from tgi_py.store.sources.ranged_reads import split_range


class Disk:
    """The `ListableSource` for the local file system. Its keys are paths."""

    address = None

    def where(self, key: str) -> str:
        return key

    async def children(self, folder: str) -> Children:
        return await asyncio.to_thread(_children, folder)

    async def stat(self, key: str) -> RepoFile | None:
        try:
            file_stat = await asyncio.to_thread(os.stat, key)
        except OSError:
            return None
        return _file(key, file_stat) if stat.S_ISREG(file_stat.st_mode) else None

    async def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        try:
            for first, last in split_range(start, end):
                chunk = await asyncio.to_thread(_read, file.key, first, last - first)
                yield chunk
                if len(chunk) < last - first:
                    return
        except (PermissionError, FileNotFoundError) as error:
            raise unreadable(file.key, error) from None
        except OSError as error:
            raise TransientError(error.strerror) from None

    async def close(self) -> None:
        pass


def unreadable(path: object, error: OSError) -> Fault:
    remedy = "check its permissions and its mount (FUSE needs --allow-other for other users)"
    if isinstance(error, PermissionError) and str(path).startswith("/opt/ml/"):
        remedy = "SageMaker needs an image that runs as root, so build with --build-arg RUN_AS=root"
    return Unreadable(f"{path} cannot be read by user {os.getuid()} ({error.strerror})", remedy)


def _read(path: str, start: int, count: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), count, start)


def _children(folder: str) -> Children:
    children = Children({}, set(), {})
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return children
    except OSError as error:
        raise unreadable(folder, error) from None
    for name in names:
        path = os.path.join(folder, name)
        try:
            file_stat = os.stat(path)
        except OSError as error:
            if os.path.islink(path):
                children.dangling[name] = os.readlink(path)
            elif isinstance(error, PermissionError):
                raise unreadable(path, error) from None
            continue
        if stat.S_ISDIR(file_stat.st_mode):
            children.folders.add(name)
        elif stat.S_ISREG(file_stat.st_mode):
            children.files[name] = _file(path, file_stat)
    return children


def _file(path: str, file_stat: os.stat_result) -> RepoFile:
    return RepoFile(
        name=os.path.basename(path),
        size=file_stat.st_size,
        key=path,
        blob=linked_blob(os.readlink(path)) if os.path.islink(path) else "",
        version=str(file_stat.st_mtime_ns),
    )


def linked_blob(target: str) -> str:
    """The hash in a cache link such as `../../blobs/<hash>`, or nothing."""
    folder, name = os.path.split(target.strip())
    return name if os.path.basename(folder) == "blobs" and DIGEST.fullmatch(name) else ""
