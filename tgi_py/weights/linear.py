"""A projection's weight for this shard: sliced, fused, and quantised if it should be."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.blocks import dequantize_blocks
from tgi_py.kernels.operands import Blocks, Quantized, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.protocol.lora_payload import module_key
from tgi_py.settings import Settings
from tgi_py.specs.block_formats import BlockFormat
from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.quantization import QuantScheme
from tgi_py.weights.blocks import cut_columns, stack_rows
from tgi_py.weights.checkpoint import Checkpoint
from tgi_py.weights.formats import StoredModule, read_stored
from tgi_py.weights.host_memory import empty_weight
from tgi_py.weights.lora import read_adapter
from tgi_py.weights.quantize import quantize
from tgi_py.weights.raw_quantized import SMALLEST_GROUP, dequantize, stack, take_rows

_CHUNK_VALUES = 1 << 23  # read at a time to fuse or quantise, which bounds the extra memory
_INTEGER_SCHEMES = ("int8", "int4")  # the kernels multiply these as integers


class WeightReader:
    """Reads a shard's slice of each projection, merging a LoRA adapter into it if given one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheme: QuantScheme | None,
        settings: Settings,
        ops: Ops,
        merged_adapter: bytes = b"",
    ) -> None:
        self.checkpoint = checkpoint
        self.scheme = scheme
        # Without --dtype each tensor keeps its own, and a GPU back end converts it as it packs.
        self._dtype = settings.dtype and getattr(torch, settings.dtype)
        self._ops = ops
        self._merged_lora = read_adapter(merged_adapter) if merged_adapter else {}

    def read(self, projection: Projection) -> tuple[Weight, Tensor | None]:
        """The weight and the bias."""
        return self.weight(projection), self.fused_bias(projection)

    def split_by_format(self, projection: Projection) -> list[Projection]:
        """The runs of a fused projection's parts that can each be one matrix.

        A GGUF file may give each of Q, K and V a type of its own.
        """

        def stored_type(part: Part) -> object:
            if self.scheme and not self.scheme.block_formats:
                return None
            return self._block_format(projection, part) or self._dense_dtype(part)

        runs = groupby(projection.parts, stored_type)
        return [replace(projection, parts=tuple(parts)) for _, parts in runs]

    def weight(self, projection: Projection) -> Weight:
        formats = {self._block_format(projection, part) for part in projection.parts}
        if len(formats) == 1 and None not in formats:
            parts = (self._read_blocks(p, rows) for p in projection.parts for rows in p.rows)
            return stack_rows([cut_columns(part, projection.columns) for part in parts])
        if any(self._is_prequantized(projection, part) for part in projection.parts):
            return self._read_prequantized(projection)
        if scheme := self._load_time_scheme(projection):
            return self._quantize_at_load(projection, scheme)
        return self.dense(projection)

    def dense(self, projection: Projection) -> Tensor:
        """The weight of a projection that is stored dense or as blocks, without `--quantize`."""
        first, columns = projection.parts[0], projection.columns
        if len(projection.parts) == len(first.rows) == 1 and not self._dtype:
            return self._read_dense(projection, first, first.rows[0], columns)
        dtype = self._dense_dtype(first)
        fused, start = empty_weight((projection.outputs, len(columns)), dtype), 0
        for chunk in self._row_chunks(projection, columns):
            fused[start : start + len(chunk)] = chunk
            start += len(chunk)
        return fused

    def bias(self, part: Part) -> Tensor:
        """This shard's rows of a module's bias, in fp32. Zeros if the module has none."""
        name, expert = part.tensor("bias"), part.expert[0] if part.expert else None
        stored = name in self.checkpoint
        bias = self.checkpoint.read(name, expert=expert) if stored else torch.zeros(part.outputs)
        if lora := self._merged_lora.get(module_key(part.module)):
            bias = lora.new_bias(bias)
        return take_rows(bias, part.rows).float()

    def fused_bias(self, projection: Projection) -> Tensor | None:
        loras = [self._merged_lora.get(module_key(part.module)) for part in projection.parts]
        # A bias that only the adapter brings goes to one rank, since the ranks are summed.
        has_lora_bias = projection.columns.start == 0 and any(
            lora and lora.moves_bias for lora in loras
        )
        if not projection.bias and not has_lora_bias:
            return None
        return torch.cat([self.bias(part) for part in projection.parts])

    def _block_format(self, projection: Projection, part: Part) -> BlockFormat | None:
        """None unless the part is stored as GGUF blocks, and its values stay as they are."""
        name = part.module + part.suffix
        if projection.unit_rows or name not in self.checkpoint:
            return None
        return self.checkpoint.block_format(name)

    def _dense_dtype(self, part: Part) -> torch.dtype:
        return self._dtype or self.checkpoint.dtype(part.module + part.suffix)

    def _read_blocks(self, part: Part, rows: range) -> Blocks:
        expert = part.expert[0] if part.expert else None
        weight = self.checkpoint.read_blocks(part.module + part.suffix, _slice(rows), expert=expert)
        return replace(weight, data=weight.data[:: rows.step])

    def _read_dense(
        self, projection: Projection, part: Part, rows: range, columns: range
    ) -> Tensor:
        lora = self._merged_lora.get(module_key(part.module))
        # To merge an adapter, read whole rows: DoRA normalises each over all of its columns.
        weight = self._read_values(
            projection, part, rows, range(projection.inputs) if lora else columns
        )
        if lora:
            weight = lora.rows([rows]).merge_into(weight)[:, _slice(columns)]
        if projection.unit_rows:
            weight = F.normalize(weight.float()).to(self._dtype or weight.dtype)
        return weight

    def _read_values(
        self, projection: Projection, part: Part, rows: range, columns: range
    ) -> Tensor:
        name = part.module + part.suffix
        if self.checkpoint.block_format(name):
            return dequantize_blocks(cut_columns(self._read_blocks(part, rows), columns))
        if self.checkpoint.dtype(name).itemsize == 1:
            raise Fault(
                "quantization-layout",
                f"{name} is {self.checkpoint.dtype(name)}, and has no scales that are understood",
                "restore the quantization_config of config.json, or use the 16-bit model",
            )
        region = range(rows.start, rows.stop), columns
        first, second = region[::-1] if projection.transposed else region
        expert = part.expert[0] if part.expert else None
        if part.flat and expert is not None:
            start = expert * (projection.inputs if projection.transposed else part.outputs)
            first, expert = range(start + first.start, start + first.stop), None
        weight = self.checkpoint.read(name, _slice(first), _slice(second), expert=expert)
        return (weight.T if projection.transposed else weight)[:: rows.step]

    def _row_chunks(self, projection: Projection, columns: range) -> Iterator[Tensor]:
        num_rows = max(1, _CHUNK_VALUES // projection.inputs)
        for part in projection.parts:
            for span in part.rows:
                for start in range(0, len(span), num_rows):
                    yield self._read_dense(
                        projection, part, span[start : start + num_rows], columns
                    )

    def _load_time_scheme(self, projection: Projection) -> QuantScheme | None:
        """How to quantise a projection as it loads. None leaves it dense."""
        if self.scheme is None or self.scheme.stored:
            return None
        if projection.role is not Role.BODY and projection.inputs % SMALLEST_GROUP:
            return None  # its rows would need padding, which an embedding lookup would return
        return self.scheme.for_role(projection.role)

    def _quantize_at_load(self, projection: Projection, scheme: QuantScheme) -> Quantized:
        # Whole groups are quantised, so a weight gets the same value on any number of shards.
        columns, group = projection.columns, scheme.group or projection.inputs
        start = columns.start - columns.start % group
        aligned = range(start, min(columns.stop + -columns.stop % group, projection.inputs))
        chunks = self._row_chunks(projection, aligned)
        shape = projection.outputs, len(aligned)
        raw = quantize(chunks, shape, scheme, self._ops.device, self._ops.quantizer)
        weight = raw.cut(range(columns.start - start, columns.stop - start))
        # The head's inputs add a quarter of `int8`'s divergence, but little to that of `int4`.
        is_sensitive = projection.role is Role.HEAD and scheme == self.scheme
        is_integer = scheme.name in _INTEGER_SCHEMES
        return replace(weight, integer_math=is_integer, is_sensitive=is_sensitive)

    def _is_prequantized(self, projection: Projection, part: Part) -> bool:
        return bool(self.scheme and self.scheme.tensors(part, projection.inputs, self.checkpoint))

    def _read_prequantized(self, projection: Projection) -> Weight:
        weights = [self._read_prequantized_part(projection, part) for part in projection.parts]
        quantized = [weight for weight in weights if isinstance(weight, Quantized)]
        if len(quantized) == len(weights) and (fused := stack(quantized)):
            return fused
        # Modules of different formats can share only a dense matrix.
        return torch.cat([dequantize(weight, len(projection.columns)).half() for weight in weights])

    def _read_prequantized_part(self, projection: Projection, part: Part) -> Weight:
        if not self._is_prequantized(projection, part):
            return self.dense(replace(projection, parts=(part,)))
        assert self.scheme is not None
        if part.flat or projection.unit_rows:
            raise Fault(
                "quantization-unsupported",
                f"{part.module} is stored quantised, which is not supported for this module",
                "use the 16-bit model with --quantize int4 or int8",
            )
        transposed = projection.transposed and part.expert is not None
        module = StoredModule(self.checkpoint, self.scheme, part, projection.inputs, transposed)
        uniform = ".experts." in part.module and len(projection.columns) < projection.inputs
        return read_stored(module).rows(part.rows).cut(projection.columns, uniform=uniform)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
