"""`trees/<commit>.json`, in which huggingface_hub records each file's size and hash."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from tgi_py.store.files import BLOB, DIGEST, MAX_FILE_BYTES, RepoFile, is_safe_name

FORMAT_VERSION = 1


class TreeRecord(Struct, omit_defaults=True):
    """One file's entry, with huggingface_hub's field names."""

    size: int
    blob_id: str
    lfs_sha256: str | None = None
    lfs_size: int | None = None
    xet_hash: str | None = None

    @property
    def blob(self) -> str:
        return self.lfs_sha256 or self.blob_id


class _TreeFile(Struct):
    """The whole JSON file."""

    format_version: int
    files: dict[str, TreeRecord]


def decode_tree(data: bytes | bytearray) -> dict[str, TreeRecord]:
    """Parses a tree file. It is optional, so a broken or newer one reads as empty."""
    try:
        document = msgspec.json.decode(data, type=_TreeFile)
    except (ValueError, RecursionError):
        return {}
    return {
        name: record
        for name, record in document.files.items()
        if document.format_version == FORMAT_VERSION
        and is_safe_name(name)
        and BLOB.fullmatch(record.blob)
        and DIGEST.fullmatch(record.xet_hash or "0" * 40)
        and 0 <= record.size <= MAX_FILE_BYTES
    }


def encode_tree(files: Iterable[RepoFile]) -> bytes:
    records = {file.name: _record(file) for file in files}
    return msgspec.json.encode(_TreeFile(FORMAT_VERSION, records), order="sorted")


def _record(file: RepoFile) -> TreeRecord:
    size = file.true_size or file.size
    if len(file.blob) != 64:
        return TreeRecord(size, file.blob)
    return TreeRecord(size, _pointer_id(file.blob, size), file.blob, size)


def _pointer_id(sha256: str, size: int) -> str:
    """git's blob id for a large file, which is the hash of its LFS pointer."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
