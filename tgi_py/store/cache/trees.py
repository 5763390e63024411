"""`trees/<commit>.json`, in which huggingface_hub records each file's size and hash."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from tgi_py.store.files import BLOB, DIGEST, MAX_FILE_BYTES, RepoFile, is_safe_name

FORMAT_VERSION = 1


class Record(Struct, omit_defaults=True):
    size: int
    blob_id: str
    lfs_sha256: str | None = None
    lfs_size: int | None = None
    xet_hash: str | None = None

    @property
    def blob(self) -> str:
        return self.lfs_sha256 or self.blob_id


class _Document(Struct):
    format_version: int
    files: dict[str, Record]


def decode_tree(data: bytes | bytearray) -> dict[str, Record]:
    """A tree is only an aid, so one that is broken or of a later format reads as empty."""
    try:
        document = msgspec.json.decode(data, type=_Document)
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
    return msgspec.json.encode(_Document(FORMAT_VERSION, records), order="sorted")


def _record(file: RepoFile) -> Record:
    size = file.true_size or file.size
    if len(file.blob) != 64:
        return Record(size, file.blob)
    return Record(size, _pointer_id(file.blob, size), file.blob, size)


def _pointer_id(sha256: str, size: int) -> str:
    """git knows a large file by the hash of its LFS pointer."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
