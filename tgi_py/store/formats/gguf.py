"""Parses a GGUF file's header: its metadata, and where each tensor lies.

The `gguf` package maps the whole file, and trusts its counts. This reads from the first bytes of
one, and bounds every count and size before it allocates anything.
"""

import struct
from dataclasses import dataclass
from typing import Any

from tgi_py.specs.ggml import GGML_TYPES
from tgi_py.store.formats.tensors import (
    MAX_HEADER_BYTES,
    MalformedHeader,
    NeedMoreBytes,
    TensorInfo,
    Truncated,
    is_shape,
)

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 16  # of the metadata, and of the tensors
MAX_ARRAY_VALUES = 1 << 22  # in all arrays together; Gemma 4's tokenizer has 1.3 million
MAX_NAME_BYTES = 1 << 10

_VERSIONS = (2, 3)  # they differ only in that 3 may be big-endian
_MAX_RANK = 4
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
# By value type: its code for `struct`.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class UnsupportedGguf(Exception):
    """A file that may be sound, but is not read. The message completes "FILE ..."."""


@dataclass(frozen=True, slots=True)
class GgufHeader:
    """One file's header. Shapes are in torch's order, and a dtype is the name of a GGML type."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_gguf(head: bytes, file_size: int) -> GgufHeader:
    """Parses the header from a file's first bytes. Raises `NeedMoreBytes` if they are too few."""
    cursor = _Cursor(head, file_size)
    if (magic := cursor.take(4)) != MAGIC:
        raise MalformedHeader(f"it begins with {magic!r}, which is no GGUF header")
    if (version := cursor.scalar("I")) not in _VERSIONS:
        is_swapped = version % (1 << 24) == 0 and version >> 24 in _VERSIONS
        raise UnsupportedGguf("is big-endian" if is_swapped else f"is in GGUF version {version}")
    num_tensors = cursor.count("tensors", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("metadata keys", MAX_ENTRIES)):
        key = cursor.new_name(metadata)
        metadata[key] = cursor.value(key)
    tensors: dict[str, TensorInfo] = {}
    for _ in range(num_tensors):
        name = cursor.new_name(tensors)
        tensors[name] = _read_tensor(cursor, name)

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment & alignment - 1:
        raise MalformedHeader(f"its alignment, {alignment!r:.40}, is not a power of two")
    return GgufHeader(metadata, _place(tensors, cursor.position, alignment, file_size))


def _read_tensor(cursor: "_Cursor", name: str) -> TensorInfo:
    """A tensor's entry. Its offset counts from the start of the data."""
    if not 1 <= (rank := cursor.scalar("I")) <= _MAX_RANK:
        raise MalformedHeader(f"{name!r} has {rank} dimensions")
    shape = cursor.scalars("Q", rank)[::-1]
    if (kind := GGML_TYPES.get(type_id := cursor.scalar("I"))) is None:
        raise UnsupportedGguf(f"stores {name!r} in GGML type {type_id}, which is not known")
    if not is_shape(shape) or 0 in shape or shape[-1] % kind.block_size:
        raise MalformedHeader(f"{name!r} has the shape {list(shape)}, which {kind.name} cannot")
    return TensorInfo(kind.name, shape, cursor.scalar("Q"))


def _place(
    tensors: dict[str, TensorInfo], header_end: int, alignment: int, file_size: int
) -> dict[str, TensorInfo]:
    """The tensors at their offsets in the file. They must lie inside it, and not overlap."""
    data_start, end, placed = header_end + -header_end % alignment, 0, {}
    for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
        if info.offset < end or info.offset % alignment:
            raise MalformedHeader(f"the offset of {name!r} is unaligned, or inside another tensor")
        placed[name] = TensorInfo(info.dtype, info.shape, data_start + info.offset)
        end = info.offset + info.nbytes
    if tensors and data_start + end > file_size:
        raise Truncated(data_start + end)
    return placed


class _Cursor:
    """Reads the header's little-endian values in order."""

    def __init__(self, head: bytes, file_size: int) -> None:
        self.position = 0
        self._head = head
        self._file_size = file_size
        self._array_values_left = MAX_ARRAY_VALUES

    def take(self, count: int) -> bytes:
        start, end = self.position, self.position + count
        if end > self._file_size:
            raise MalformedHeader(f"it ends after {self._file_size:,} bytes, inside its header")
        if end > MAX_HEADER_BYTES:
            raise MalformedHeader(f"its header claims more than {MAX_HEADER_BYTES:,} bytes")
        if end > len(self._head):
            raise NeedMoreBytes(len(self._head), end)
        self.position = end
        return self._head[start:end]

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise MalformedHeader(f"its header claims {count:,} {what}; the limit is {limit:,}")
        return count

    def string(self) -> str:
        # A few vocabularies have tokens that are not UTF-8. No text is ever encoded to those.
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def new_name(self, taken: dict[str, Any]) -> str:
        name = self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")
        if name in taken or not name.isprintable():
            raise MalformedHeader(f"the name {name!r} is repeated or unprintable")
        return name

    def value(self, key: str) -> Any:
        if (kind := self.scalar("I")) != _ARRAY:
            return self._values(key, kind, 1)[0]
        kind = self.scalar("I")
        count = self.count(f"values in {key!r}", self._array_values_left)
        self._array_values_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:  # llama.cpp reads no nested array either
            raise MalformedHeader(f"{key!r} has values of type {kind}")
        return list(self.scalars(_SCALARS[kind], count))
