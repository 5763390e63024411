"""Keeps a shard's quantised, packed matrices on disk, so that a later start only reads them.

A file is the tensors' bytes, a msgpack index, and a trailer with the index's length and CRC. It is
read into the back end's own memory, not mapped: huge pages make the kernels faster, and nothing
that later happens to the file can change a running model.
"""

import functools
import hashlib
import logging
import os
import shutil
import struct
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from msgspec import Struct, msgpack
from torch import Tensor
from zlib_ng.zlib_ng import crc32

import tgi_py
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.kernels.packed import MatrixCodec
from tgi_py.protocol.load import LoadRequest
from tgi_py.store.cache.atomic import temporary_path
from tgi_py.store.identity import cached_copies, content_key
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.system.folders import cache_home

log = logging.getLogger(__name__)

MIN_CHECKPOINT_BYTES = 64 << 20  # a smaller one is quantised in the time that a look-up takes
_TRAILER = struct.Struct("<QI")
_CHUNK_BYTES = 1 << 20  # read at a time, so that its CRC is computed from the processor's cache


class _SavedTensor(Struct, array_like=True):
    """Where a tensor lies in the file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    crc: int


class _Index(Struct):
    """What a file holds."""

    key: str  # also its name, which a copy or a rename could change
    copies: set[str]  # the `cached_copies` that it was made from
    matrices: dict[int, tuple[bytes, list[_SavedTensor]]]  # by the piece's number in the model


class PackedCache:
    """The cache's entry for one shard of one model. No failure of it is an error."""

    def __init__(
        self, folder: Path, key: str, copies: set[str], codec: MatrixCodec, max_bytes: int
    ) -> None:
        self._path, self._key = folder / f"{key}.packed", key
        self._copies = copies
        self._codec = codec
        self._max_bytes = max_bytes
        self._unsaved: Mapping[int, object] = {}

    def restore(self) -> dict[int, Matrix]:
        """All the saved matrices, by number; or none, if the file is missing, stale or damaged."""
        try:
            with self._path.open("rb", buffering=0) as file:
                matrices = self._read(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, struct.error, msgspec.DecodeError) as error:
            log.warning("%s is unusable (%s), so the weights are packed again", self._path, error)
            return {}
        if matrices:
            with suppress(OSError):
                os.utime(self._path)  # files are evicted by their mtime
            log.info("Read the packed weights from %s", self._path)
        return matrices

    def stage(self, pieces: Mapping[int, object]) -> None:
        """Notes a model's pieces, of which `save_in_background` writes the matrices."""
        self._unsaved = pieces

    def save_in_background(self) -> None:
        """Call it only once the checkpoint has been verified."""
        pieces, self._unsaved = self._unsaved, {}
        if pieces and self._max_bytes:
            threading.Thread(target=self._save, args=(pieces,), name="packed", daemon=True).start()

    def _read(self, descriptor: int) -> dict[int, Matrix]:
        end = os.fstat(descriptor).st_size - _TRAILER.size
        length, crc = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, end))
        if length > end or crc32(encoded := os.pread(descriptor, length, end - length)) != crc:
            raise ValueError("its index is damaged")
        index = msgpack.decode(encoded, type=_Index)
        if index.key != self._key:
            raise ValueError("it is of another model")
        # Otherwise the damage of a copy would outlive its replacement.
        if not index.copies <= self._copies:
            log.info("%s was made from another copy of the weights, and is not used", self._path)
            return {}

        saved = [tensor for _, tensors in index.matrices.values() for tensor in tensors]
        tensors = self._codec.allocate([(each.shape, getattr(torch, each.dtype)) for each in saved])
        with ThreadPoolExecutor(torch.get_num_threads(), "packed") as pool:
            list(pool.map(functools.partial(_read_tensor, descriptor), saved, tensors))
        rest = iter(tensors)
        return {
            number: self._codec.unflatten(description, list(islice(rest, len(own))))
            for number, (description, own) in index.matrices.items()
        }

    def _save(self, pieces: Mapping[int, object]) -> None:
        flat = {n: parts for n, piece in pieces.items() if (parts := self._codec.flatten(piece))}
        num_bytes = sum(tensor.nbytes for _, tensors in flat.values() for tensor in tensors)
        temporary = temporary_path(self._path)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _make_room(self._path.parent, num_bytes, self._max_bytes):
                log.info("%s has no room for the packed weights", self._path.parent)
                return
            with temporary.open("wb") as file:
                matrices = {
                    number: (description, [_write_tensor(file, tensor) for tensor in tensors])
                    for number, (description, tensors) in flat.items()
                }
                index = msgpack.encode(_Index(self._key, self._copies, matrices))
                file.write(index + _TRAILER.pack(len(index), crc32(index)))
            temporary.replace(self._path)
            log.info("Saved the packed weights to %s, for later starts", self._path)
        except OSError as error:
            log.info("The packed weights were not saved to %s: %s", self._path, error.strerror)
            with suppress(OSError):
                temporary.unlink()


def packed_cache_for(load: LoadRequest, ops: Ops) -> PackedCache | None:
    """None where it would not pay: 16-bit and GGUF weights are packed about as fast as read."""
    settings, scheme = load.settings, load.spec.scheme if load.spec else None
    if not (ops.matrix_codec and scheme and settings.packed_cache_size) or scheme.block_formats:
        return None
    manifest = CheckpointManifest.decode(load.checkpoint)
    home = cache_home()
    is_small = sum(each.file.size for each in manifest.files) < MIN_CHECKPOINT_BYTES
    if is_small or not home.is_absolute() or not (content := content_key(manifest)):
        return None
    model = content, load.spec, settings.dtype, load.merged_adapter, load.rank, load.world_size
    key = model, ops.matrix_codec.layout, _code_digest()
    digest = hashlib.sha256(msgpack.encode(key, order="deterministic"))
    max_bytes = 0 if settings.no_cache else settings.packed_cache_size
    name, copies = digest.hexdigest()[:32], cached_copies(manifest)
    return PackedCache(home / "packed", name, copies, ops.matrix_codec, max_bytes)


@functools.cache
def _code_digest() -> bytes:
    """A digest of the packages that read, quantise and pack weights."""
    root = Path(tgi_py.__file__).parent
    packages = "store", "specs", "weights", "kernels", "models"
    files = sorted(file for package in packages for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _write_tensor(file: BinaryIO, tensor: Tensor) -> _SavedTensor:
    data, offset = _bytes_of(tensor), file.tell()
    file.write(data)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _SavedTensor(dtype, tuple(tensor.shape), offset, crc32(data))


def _read_tensor(descriptor: int, saved: _SavedTensor, out: Tensor) -> None:
    data, crc = _bytes_of(out), 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        os.preadv(descriptor, [chunk], saved.offset + start)  # a short read fails the CRC
        crc = crc32(chunk, crc)
    if crc != saved.crc:
        raise ValueError("a tensor is damaged")


def _make_room(folder: Path, num_bytes: int, max_bytes: int) -> bool:
    """Deletes the least recently used files until `num_bytes` more fit, if they can.

    The cache also takes at most half of the space that the disk would have without it.
    """
    files: list[tuple[float, int, Path]] = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process has evicted it
            file_stat = path.stat()
            files.append((file_stat.st_mtime, file_stat.st_size, path))
    used = sum(size for _, size, _ in files)
    max_bytes = min(max_bytes, (shutil.disk_usage(folder).free + used) // 2)
    if num_bytes > max_bytes:
        return False
    for _, size, path in sorted(files):
        if used + num_bytes > max_bytes:
            path.unlink(missing_ok=True)
            used -= size
    return True
