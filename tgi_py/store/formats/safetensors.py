"""Parses a safetensors header without the rest of the file, which the library cannot do."""

import math

import msgspec
from msgspec import Struct

from tgi_py.store.formats.tensors import (
    DTYPES,
    MAX_HEADER_BYTES,
    MalformedHeader,
    SparseFile,
    TensorInfo,
    Truncated,
    is_shape,
)

_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class _HeaderEntry(Struct):
    """One tensor's entry in the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_safetensors(file: SparseFile) -> dict[str, TensorInfo]:
    if file.size < 10:
        raise MalformedHeader(f"it has {file.size} bytes, too few for a header")
    length = int.from_bytes(file.at(0, 8), "little")
    if length > MAX_HEADER_BYTES or file.at(8, 1) != b"{":
        raise MalformedHeader(f"it begins with {file.at(0, 16)!r}, which is no safetensors header")
    data_start = 8 + length
    if data_start > file.size:
        raise MalformedHeader(f"it ends after {file.size:,} bytes, inside its header of {length:,}")
    header = file.at(8, length)
    if header.startswith(b'{},"__metadata__"'):  # invalid JSON that old writers gave an empty file
        return {}
    try:
        document = msgspec.json.decode(header, type=dict[str, object])
        metadata = document.pop("__metadata__", None)
        entries = msgspec.convert(document, dict[str, _HeaderEntry])
    except (ValueError, RecursionError) as error:
        raise MalformedHeader(f"its header is not valid ({error})") from None

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype in _PACKED_BITS and is_shape(entry.shape):
            entry.dtype, entry.shape = "U8", _in_bytes(entry.shape, _PACKED_BITS[entry.dtype])
        if entry.dtype not in DTYPES or not is_shape(entry.shape):
            raise MalformedHeader(
                f"{name[:200]!r} has a type ({entry.dtype[:20]}) or shape not known"
            )
        tensors[name] = TensorInfo(entry.dtype, entry.shape, data_start + end)
        if entry.data_offsets != (end, end + tensors[name].nbytes):
            raise MalformedHeader(
                f"the offsets of {name[:200]!r} do not fit its shape and neighbours"
            )
        end = entry.data_offsets[1]
    if data_start + end != file.size:
        raise Truncated(data_start + end)

    # `save_model` keeps one of several tied tensors, and notes the others here.
    for alias, kept in metadata.items() if isinstance(metadata, dict) else ():
        if isinstance(kept, str) and kept in entries and alias.endswith((".weight", ".bias")):
            tensors.setdefault(alias, tensors[kept])
    return tensors


def _in_bytes(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """The shape, in bytes, of a tensor whose values are narrower than one.

    The header counts values, where torch and the FP4 readers count the bytes of a row.
    """
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    if math.prod(shape) * bits % 8:
        raise MalformedHeader(f"a tensor of {bits}-bit values does not end on a byte")
    return (math.prod(shape) * bits // 8,)
