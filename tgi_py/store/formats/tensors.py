"""What the header parsers share: a tensor's location, a partly read file, and their errors."""

import math
import os
from enum import Enum

from msgspec import Struct

from tgi_py.specs.ggml import GGML_TYPES_BY_NAME

MAX_HEADER_BYTES = 100_000_000
MAX_RANK = 8

# By safetensors' name: torch's name, and the bytes of one value.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}


class Reorder(Struct, frozen=True, array_like=True):
    """A permutation of a tensor's rows or columns, from `start` on.

    Counted from there, the model's form an array of `shape`, which is stored with these strides.
    """

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class ValueChange(Enum):
    """What a GGUF file holds in place of a value x."""

    PLUS_ONE = "x + 1"
    NEGATIVE_EXP = "-exp(x)"


class Undo(Struct, frozen=True, array_like=True):
    """What a GGUF converter did to a tensor, and the reader must undo."""

    rows: Reorder | None = None
    columns: Reorder | None = None
    values: ValueChange | None = None


class TensorInfo(Struct, frozen=True, array_like=True):
    """A tensor's dtype and shape, and where its values lie in its file."""

    dtype: str  # a key of DTYPES, or the name of a GGML type
    shape: tuple[int, ...]
    offset: int  # in bytes, from the start of the file or of the zip record's data
    strides: tuple[int, ...] | None = None  # in values; None where it is contiguous
    record: int | None = None  # in a zip file, the offset of its record's local header
    undo: Undo | None = None

    @property
    def width(self) -> int:
        """Bytes per value."""
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        if self.dtype not in DTYPES:
            return GGML_TYPES_BY_NAME[self.dtype].nbytes(self.shape)
        return math.prod(self.shape) * self.width

    @property
    def span(self) -> int:
        """The bytes from its first value to the end of its last."""
        if self.strides is None or not self.nbytes:
            return self.nbytes
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.width


class MalformedHeader(Exception):
    """An invalid header. The message completes the sentence "FILE is damaged: ..."."""


class Truncated(Exception):
    """A file whose size is not the `expected` one that its header implies."""

    def __init__(self, expected: int) -> None:
        self.expected = expected


class NeedMoreBytes(Exception):
    """A parser's request for a range not read yet. The caller reads it and parses again."""

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end


class SparseFile:
    """A read-only file of which only some ranges are in memory, so that parsers do no I/O."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ranges: list[tuple[int, bytes]] = []
        self._position = 0

    def at(self, start: int, count: int) -> bytes:
        """Returns up to `count` bytes from `start`, or raises `NeedMoreBytes`."""
        end = min(start + count, self.size)
        if start >= end:
            return b""
        if start < 0 or end - start > MAX_HEADER_BYTES:
            raise MalformedHeader(f"its header claims {count:,} bytes at {start:,}")
        for first, data in self.ranges:
            if first <= start and end <= first + len(data):
                return data[start - first : end - first]
        raise NeedMoreBytes(start, end)

    def read(self, count: int = -1) -> bytes:
        data = self.at(self._position, count if count >= 0 else self.size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def is_shape(sizes: object) -> bool:
    return (
        isinstance(sizes, tuple)
        and len(sizes) <= MAX_RANK
        and all(type(size) is int and 0 <= size < 1 << 40 for size in sizes)
    )
