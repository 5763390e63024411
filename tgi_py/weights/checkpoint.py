"""A checkpoint's tensors, by name, wherever its files are and whatever their format."""

import json
import math
import tempfile
from collections.abc import KeysView
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tgi_py.store.cache.snapshot import unwritable
from tgi_py.store.formats.tensors import DTYPES, TensorInfo
from tgi_py.store.formats.torch_bin import RECORD_HEADER_BYTES, record_header_length
from tgi_py.store.manifest import CheckpointManifest, WeightFile
from tgi_py.store.readers.local import DownloadingReader, FileReader, Reader
from tgi_py.store.readers.remote import RangeReader, RemoteConnection, SequentialReader
from tgi_py.store.sources.ranged_reads import split_range

ALL = slice(None)
_BLOCK_BYTES = 16 << 20
_WINDOW_BYTES = 96 << 20


def open_checkpoint(manifest: bytes) -> "Checkpoint":
    return Checkpoint(CheckpointManifest.decode(manifest))


class Checkpoint:
    """Reads block until their bytes have landed. Nothing may be served before `finish`."""

    def __init__(self, manifest: CheckpointManifest) -> None:
        self._handover = manifest
        self._exits = ExitStack()
        self._stream: RemoteConnection | None = None
        if manifest.address:
            # Room for a whole layer, whose tensors are not read in the order of the file.
            size = sum(placed.file.size for placed in manifest.files)
            self._stream = RemoteConnection(manifest.address, _WINDOW_BYTES + size // 20)
            self._exits.callback(self._stream.close)
        self._readers = [self._reader(placed) for placed in manifest.files]
        for reader in self._readers:
            self._exits.callback(reader.close)
        self._tensors = {
            name: (number, stored)
            for number, placed in enumerate(manifest.files)
            for name, stored in placed.tensors.items()
        }

    def _reader(self, placed: WeightFile) -> Reader:
        if placed.path is not None:
            on_disk = DownloadingReader if placed.arriving else FileReader
            return on_disk(Path(placed.path), placed.file.size)
        assert self._stream is not None
        return (RangeReader if self._handover.sliced else SequentialReader)(
            self._stream, placed.file
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name][1].shape

    def dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, DTYPES[self._tensors[name][1].dtype][0])
        return dtype

    def position(self, name: str) -> tuple[int, int]:
        """Sorts tensors as they arrive. Reading in this order waits least and never seeks back."""
        number, stored = self._tensors[name]
        return number, (stored.record or 0) + stored.offset

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """A new contiguous tensor: the whole, or ranges of its first two dimensions."""
        number, stored = self._tensors[name]
        reader, dtype = self._readers[number], self.dtype(name)
        start = _start(reader, stored)
        if not stored.shape:
            return _read(reader, start, (), dtype)
        index = (rows, columns)[: len(stored.shape)]
        if stored.strides is not None or rows.step not in (None, 1):
            values = _read(reader, start, (stored.span // stored.width,), dtype)
            strides = stored.strides or torch.empty(stored.shape, device="meta").stride()
            view = values.as_strided(stored.shape, strides)[index]
            return view.clone(memory_format=torch.contiguous_format)

        count, inner = len(range(*rows.indices(stored.shape[0]))), stored.shape[1:]
        row_bytes = math.prod(inner) * stored.width
        start += rows.indices(stored.shape[0])[0] * row_bytes
        width = len(range(*columns.indices(inner[0]))) if inner else 0
        if not inner or width == inner[0]:
            return _read(reader, start, (count, *inner), dtype)
        out = torch.empty((count, width, *inner[1:]), dtype=dtype)
        for first, last in split_range(0, count, max(1, _BLOCK_BYTES // max(1, row_bytes))):
            block = _read(reader, start + first * row_bytes, (last - first, *inner), dtype)
            out[first:last] = block[:, columns]
        return out

    def folder(self) -> Path:
        """Whole and verified files under the names that transformers looks for, until `close`."""
        try:
            folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="tgi-py-")))
            for name, data in self._handover.extras.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            self._lay_out_weights(folder)
        except OSError as error:
            raise unwritable(Path(error.filename or "/tmp"), error) from None
        return folder

    def _lay_out_weights(self, folder: Path) -> None:
        files = self._handover.files
        index: dict[str, str] = {}
        safe = all(placed.file.name.endswith(".safetensors") for placed in files)
        stem, ending = ("model", "safetensors") if safe else ("pytorch_model", "bin")
        for number, (placed, reader) in enumerate(zip(files, self._readers, strict=True), 1):
            path = folder / f"{stem}-{number:05}-of-{len(files):05}.{ending}"
            if placed.path is None:
                _copy(reader, placed.file.size, path)
            else:
                path.symlink_to(placed.path)
            reader.finish()
            index |= dict.fromkeys(placed.tensors, path.name)
        document = json.dumps({"metadata": {}, "weight_map": index})
        (folder / f"{stem}.{ending}.index.json").write_text(document)

    def finish(self) -> None:
        """Waits until every file has passed its hash, and closes. Raises `Fault`.

        A later read opens its file again.
        """
        with self:
            for reader in self._readers:
                reader.finish()

    def close(self) -> None:
        self._exits.close()


def _start(reader: Reader, stored: TensorInfo) -> int:
    if stored.record is None:
        return stored.offset
    header = bytearray(RECORD_HEADER_BYTES)
    reader.read_into(stored.record, memoryview(header))
    return stored.record + record_header_length(header) + stored.offset


def _read(reader: Reader, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    out = torch.empty(shape, dtype=dtype)
    if out.numel():
        reader.read_into(start, out.view(-1).view(torch.uint8).numpy().data)
    return out


def _copy(reader: Reader, size: int, path: Path) -> None:
    with path.open("wb") as file:
        for start, end in split_range(0, size):
            data = bytearray(end - start)
            reader.read_into(start, memoryview(data))
            file.write(data)
