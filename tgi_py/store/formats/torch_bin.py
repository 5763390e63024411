"""Finds the tensors in a `.bin` file. Both of torch's formats keep their values uncompressed."""

import io
import math
import struct
import zipfile
from pathlib import Path
from typing import Any

from tgi_py.store.formats.pickles import PickledStorage, PickledTensor, read_pickle
from tgi_py.store.formats.tensors import (
    DTYPES,
    MalformedHeader,
    SparseFile,
    TensorInfo,
    Truncated,
    is_shape,
)

ZIP_MAGIC = b"PK\3\4"
RECORD_HEADER_BYTES = 30
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, RuntimeError, struct.error, EOFError)

# For each storage key: its zip record's offset, where its values begin, and their size in bytes.
_StorageLocations = dict[str, tuple[int | None, int, int]]


def read_torch(file: SparseFile) -> dict[str, TensorInfo]:
    state, locations = _read_zip(file) if file.at(0, 4) == ZIP_MAGIC else _read_legacy(file)
    if not isinstance(state, dict):
        raise MalformedHeader("it holds no dictionary of tensors")
    for wrapper in ("state_dict", "model", "module"):  # a trainer's checkpoint
        if isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    views = {name: view for name, view in state.items() if isinstance(view, PickledTensor)}
    return {name: _locate_tensor(name, view, locations, file.size) for name, view in views.items()}


def _locate_tensor(
    name: str, view: PickledTensor, locations: _StorageLocations, size: int
) -> TensorInfo:
    """Checks that a tensor lies within its storage, and returns its location in the file."""
    shape, strides = view.shape, view.strides
    well_formed = is_shape(shape) and is_shape(strides) and is_shape((view.offset,))
    if well_formed and len(shape) == len(strides) and view.storage.key in locations:
        record, start, length = locations[view.storage.key]
        skipped = view.offset * DTYPES[view.dtype][1]
        contiguous = all(
            n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape)
        )
        info = TensorInfo(
            view.dtype, shape, start + skipped, None if contiguous else strides, record
        )
        if skipped + info.span <= length and info.nbytes <= size:
            return info
    raise MalformedHeader(f"{name[:200]!r} lies outside its storage")


def _read_zip(file: SparseFile) -> tuple[Any, _StorageLocations]:
    try:
        archive = zipfile.ZipFile(file)
        records = {item.filename.partition("/")[2]: item for item in archive.infolist()}
        if any(item.compress_type != zipfile.ZIP_STORED for item in records.values()):
            raise MalformedHeader("it was compressed after torch.save wrote it")
        if any(not 0 <= i.header_offset <= file.size - i.file_size for i in records.values()):
            raise MalformedHeader("its zip directory points outside the file")
        if "byteorder" in records and _content(file, records["byteorder"]) == b"big":
            raise MalformedHeader("it was saved on a big-endian machine")
        state, _ = read_pickle(io.BytesIO(_content(file, records["data.pkl"])))
    except (*_ZIP_ERRORS, OSError):
        raise MalformedHeader(
            "its end, where a zip keeps its directory, is cut off or lost"
        ) from None
    except (KeyError, ValueError):
        raise MalformedHeader("it is a zip with no sound data.pkl in it") from None
    return state, {
        name.removeprefix("data/"): (item.header_offset, 0, item.file_size)
        for name, item in records.items()
    }


def _content(file: SparseFile, item: zipfile.ZipInfo) -> bytes:
    header = file.at(item.header_offset, RECORD_HEADER_BYTES)
    return file.at(item.header_offset + record_header_length(header), item.file_size)


def record_header_length(header: bytes | bytearray) -> int:
    """The length of a zip record's local header. Only that header tells the size of its padding."""
    return RECORD_HEADER_BYTES + sum(struct.unpack_from("<HH", header, 26))


def _read_legacy(file: SparseFile) -> tuple[Any, _StorageLocations]:
    """Parses the format before torch 1.6: five pickles, then each storage after an 8-byte count.

    The length of the pickles is not recorded, so ever longer prefixes of the file are tried.
    """
    if file.at(0, 1) != b"\x80":
        raise MalformedHeader(f"it begins with {file.at(0, 16)!r}, which torch.save never writes")
    for length in (1 << 18, 1 << 22, 1 << 26):
        stream = io.BytesIO(file.at(0, length))
        try:
            if read_pickle(stream)[0] != _LEGACY_MAGIC:
                raise MalformedHeader("it is a pickle that torch.save did not write")
            _, _, (state, storages), (order, _) = (read_pickle(stream) for _ in range(4))
        except ValueError:
            continue
        return state, _legacy_locations(order, storages, stream.tell(), file.size)
    raise MalformedHeader("its pickle is cut off or garbled")


def _legacy_locations(
    order: Any, storages: dict[str, PickledStorage], offset: int, size: int
) -> _StorageLocations:
    if not isinstance(order, list) or not all(type(k) is str and k in storages for k in order):
        raise MalformedHeader("its list of storages does not match its tensors")
    locations: _StorageLocations = {}
    for key in order:
        length = storages[key].count * DTYPES[storages[key].dtype][1]
        locations[key] = (None, offset + 8, length)
        offset += 8 + length
    if offset > size:
        raise Truncated(offset)
    return locations


def find_damaged_record(path: Path) -> str | None:
    """Describes the first record that fails the zip's CRC, which torch never checks. Blocks."""
    try:
        with zipfile.ZipFile(path) as archive:
            for item in archive.infolist():
                if item.CRC:  # torch can be told to write none
                    with archive.open(item) as record:
                        while record.read(4 << 20):
                            pass
    except _ZIP_ERRORS as error:
        return str(error)
    return None
