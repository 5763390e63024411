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

from tgi_py.kernels.blocks import dequantize_blocks
from tgi_py.kernels.operands import Blocks
from tgi_py.specs.block_formats import BLOCK_FORMATS, BlockFormat
from tgi_py.store.cache.snapshot import unwritable
from tgi_py.store.formats.tensors import DTYPES, TensorInfo
from tgi_py.store.formats.torch_bin import RECORD_HEADER_BYTES, record_header_length
from tgi_py.store.manifest import CheckpointManifest, WeightFile
from tgi_py.store.readers.local import BlockingReader, DownloadingReader, FileReader
from tgi_py.store.readers.remote import RangeReader, RemoteConnection, SequentialReader
from tgi_py.store.sources.ranged_reads import split_range
from tgi_py.weights.host_memory import empty_weight
from tgi_py.weights.undo import original_values, stored_positions

ALL = slice(None)
_BLOCK_BYTES = 16 << 20
_WINDOW_BYTES = 96 << 20


def open_checkpoint(manifest: bytes) -> "Checkpoint":
    """Opens the checkpoint that an encoded `CheckpointManifest` describes."""
    return Checkpoint(CheckpointManifest.decode(manifest))


class Checkpoint:
    """Reads a checkpoint's tensors, even while its files are still downloading.

    A read blocks until its bytes have arrived. They are not verified until `finish` returns, so
    nothing may be served before that.
    """

    def __init__(self, manifest: CheckpointManifest) -> None:
        self._manifest = manifest
        self._exits = ExitStack()
        self._connection: RemoteConnection | None = None
        if manifest.address:
            # The window holds a whole layer, since its tensors are not read in file order.
            size = sum(weight_file.file.size for weight_file in manifest.files)
            self._connection = RemoteConnection(manifest.address, _WINDOW_BYTES + size // 20)
            self._exits.callback(self._connection.close)
        self._readers = [self._reader(weight_file) for weight_file in manifest.files]
        for reader in self._readers:
            self._exits.callback(reader.close)
        self._tensors = {
            name: (number, info)
            for number, weight_file in enumerate(manifest.files)
            for name, info in weight_file.tensors.items()
        }

    def _reader(self, weight_file: WeightFile) -> BlockingReader:
        if weight_file.path is not None:
            on_disk = DownloadingReader if weight_file.downloading else FileReader
            return on_disk(Path(weight_file.path), weight_file.file.size)
        assert self._connection is not None
        return (RangeReader if self._manifest.sliced else SequentialReader)(
            self._connection, weight_file.file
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
        """The dtype that is stored. GGUF's blocks are read as fp32."""
        if self.block_format(name):
            return torch.float32
        dtype: torch.dtype = getattr(torch, DTYPES[self._tensors[name][1].dtype][0])
        return dtype

    def block_format(self, name: str) -> BlockFormat | None:
        """The format of a tensor that is stored as GGUF blocks. None for any other."""
        return BLOCK_FORMATS.get(self._tensors[name][1].dtype)

    def read_blocks(self, name: str, rows: slice = ALL, *, expert: int | None = None) -> Blocks:
        """A range of rows of a tensor that has a `block_format`, or of one expert in it."""
        number, info = self._tensors[name]
        if expert is not None:
            info = _entry(info, expert)
        inputs = None
        if info.undo and info.undo.columns:
            inputs = stored_positions(info.undo.columns).argsort().int()
        return Blocks(
            BLOCK_FORMATS[info.dtype], _read_rows(self._readers[number], info, rows), inputs
        )

    def position(self, name: str) -> tuple[int, int]:
        """A sort key for download order. Reading in that order waits least and never seeks back."""
        number, info = self._tensors[name]
        return number, (info.record or 0) + info.offset

    def read(
        self, name: str, rows: slice = ALL, columns: slice = ALL, *, expert: int | None = None
    ) -> Tensor:
        """A new contiguous tensor: the whole, or ranges of its first two dimensions.

        With `expert`, the tensor is a stack, and this reads from that entry of it alone.
        """
        if self.block_format(name):
            values = dequantize_blocks(self.read_blocks(name, rows, expert=expert))
            return values[:, columns].contiguous()
        number, info = self._tensors[name]
        if expert is not None:
            info = _entry(info, expert)
        reader, dtype = self._readers[number], self.dtype(name)
        if info.undo:
            values = _read_rows(reader, info, rows).view(dtype).view(-1, *info.shape[1:])
            return original_values(values, info.undo)[(ALL, columns)[: values.ndim]].contiguous()
        start = _data_offset(reader, info)
        if not info.shape:
            return _read(reader, start, (), dtype)
        index = (rows, columns)[: len(info.shape)]
        if info.strides is not None or rows.step not in (None, 1):
            values = _read(reader, start, (info.span // info.width,), dtype)
            strides = info.strides or torch.empty(info.shape, device="meta").stride()
            view = values.as_strided(info.shape, strides)[index]
            return view.clone(memory_format=torch.contiguous_format)

        num_rows, inner = len(range(*rows.indices(info.shape[0]))), info.shape[1:]
        row_bytes = math.prod(inner) * info.width
        start += rows.indices(info.shape[0])[0] * row_bytes
        num_columns = len(range(*columns.indices(inner[0]))) if inner else 0
        if not inner or num_columns == inner[0]:
            return _read(reader, start, (num_rows, *inner), dtype)
        out = empty_weight((num_rows, num_columns, *inner[1:]), dtype)
        for first, last in split_range(0, num_rows, max(1, _BLOCK_BYTES // max(1, row_bytes))):
            block = _read(reader, start + first * row_bytes, (last - first, *inner), dtype)
            out[first:last] = block[:, columns]
        return out

    def folder(self) -> Path:
        """A temporary folder of verified files, as transformers expects them.

        `close` deletes it.
        """
        try:
            folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="tgi-py-")))
            for name, data in self._manifest.extras.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            self._lay_out_weights(folder)
        except OSError as error:
            raise unwritable(Path(error.filename or "/tmp"), error) from None
        return folder

    def _lay_out_weights(self, folder: Path) -> None:
        files = self._manifest.files
        index: dict[str, str] = {}
        all_safetensors = all(
            weight_file.file.name.endswith(".safetensors") for weight_file in files
        )
        stem, ending = ("model", "safetensors") if all_safetensors else ("pytorch_model", "bin")
        for number, (weight_file, reader) in enumerate(zip(files, self._readers, strict=True), 1):
            path = folder / f"{stem}-{number:05}-of-{len(files):05}.{ending}"
            if weight_file.path is None:
                _copy(reader, weight_file.file.size, path)
            else:
                path.symlink_to(weight_file.path)
            reader.finish()
            index |= dict.fromkeys(weight_file.tensors, path.name)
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


def _entry(stack: TensorInfo, index: int) -> TensorInfo:
    """Where stack[index] lies."""
    shape, strides = stack.shape[1:], stack.strides
    offset = stack.offset + index * (
        stack.width * strides[0] if strides else stack.nbytes // stack.shape[0]
    )
    return TensorInfo(stack.dtype, shape, offset, strides and strides[1:], stack.record)


def _read_rows(reader: BlockingReader, info: TensorInfo, rows: slice) -> Tensor:
    """Rows of a GGUF tensor, in the model's order, as uint8 [rows, bytes in a row]."""
    row_bytes = info.nbytes // info.shape[0]
    if not (info.undo and info.undo.rows):
        first, last, step = rows.indices(info.shape[0])
        start = info.offset + first * row_bytes
        return _read(reader, start, (last - first, row_bytes), torch.uint8)[::step]
    positions = stored_positions(info.undo.rows)[rows]
    first, last = int(positions.min()), int(positions.max()) + 1
    stored = _read(reader, info.offset + first * row_bytes, (last - first, row_bytes), torch.uint8)
    return stored[positions - first]


def _data_offset(reader: BlockingReader, info: TensorInfo) -> int:
    """The file offset of a tensor's first value."""
    if info.record is None:
        return info.offset
    header = bytearray(RECORD_HEADER_BYTES)
    reader.read_into(info.record, memoryview(header))
    return info.record + record_header_length(header) + info.offset


def _read(reader: BlockingReader, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    out = empty_weight(shape, dtype)
    if out.numel():
        reader.read_into(start, out.view(-1).view(torch.uint8).numpy().data)
    return out


def _copy(reader: BlockingReader, size: int, path: Path) -> None:
    with path.open("wb") as file:
        for start, end in split_range(0, size):
            data = bytearray(end - start)
            reader.read_into(start, memoryview(data))
            file.write(data)
