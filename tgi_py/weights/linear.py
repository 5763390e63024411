"""A projection's weight for this shard: sliced, fused, and quantised if it should be."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.operands import Quantized, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.protocol.lora_payload import module_key
from tgi_py.settings import Settings
from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.quantization import QuantScheme, RawConfig, quant_scheme_of
from tgi_py.weights.checkpoint import Checkpoint
from tgi_py.weights.formats import StoredModule, read_stored
from tgi_py.weights.lora import read_adapter
from tgi_py.weights.quantize import quantize
from tgi_py.weights.raw_quantized import SMALLEST_GROUP, dequantize, stack, take_rows

_BAND = 1 << 23  # weights that are read at once, where they are not kept as they are
_OWN_SCHEMES = ("int8", "int4")


class WeightReader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: RawConfig,
        settings: Settings,
        ops: Ops,
        merged_adapter: bytes = b"",
    ) -> None:
        self.checkpoint = checkpoint
        self.scheme = quant_scheme_of(config, settings)
        self._dtype = settings.dtype and getattr(torch, settings.dtype)
        self._ops = ops
        self._merged = read_adapter(merged_adapter) if merged_adapter else {}

    def read(self, projection: Projection) -> tuple[Weight, Tensor | None]:
        """The weight and the bias."""
        if any(self._is_stored(projection, part) for part in projection.parts):
            weight = self._stored(projection)
        elif scheme := self._rounding(projection):
            weight = self._rounded(projection, scheme)
        else:
            weight = self.dense(projection)
        return weight, self._biases(projection)

    def dense(self, projection: Projection) -> Tensor:
        """A projection that is stored dense, without `--quantize`."""
        first, columns = projection.parts[0], projection.columns
        if len(projection.parts) == len(first.rows) == 1 and not self._dtype:
            return self._read(projection, first, first.rows[0], columns)
        dtype = self._dtype or self.checkpoint.dtype(first.module + first.suffix)
        fused, start = torch.empty(projection.outputs, len(columns), dtype=dtype), 0
        for band in self._bands(projection, columns):
            fused[start : start + len(band)] = band
            start += len(band)
        return fused

    def bias(self, part: Part) -> Tensor:
        """fp32, and zero for a module without one."""
        name = f"{part.module}.bias"
        bias = self.checkpoint.read(name) if name in self.checkpoint else torch.zeros(part.outputs)
        if change := self._merged.get(module_key(part.module)):
            bias = change.new_bias(bias)
        return take_rows(bias, part.rows).float()

    def _biases(self, projection: Projection) -> Tensor | None:
        changes = [self._merged.get(module_key(part.module)) for part in projection.parts]
        gained = projection.columns.start == 0 and any(c and c.moves_bias for c in changes)
        if not projection.bias and not gained:
            return None
        return torch.cat([self.bias(part) for part in projection.parts])

    def _read(self, projection: Projection, part: Part, rows: range, columns: range) -> Tensor:
        name = part.module + part.suffix
        if self.checkpoint.dtype(name).itemsize == 1:
            raise Fault(
                "quantization-layout",
                f"{name} is {self.checkpoint.dtype(name)}, and has no scales that are understood",
                "restore the quantization_config of config.json, or use the 16-bit model",
            )
        change = self._merged.get(module_key(part.module))
        # DoRA's norm runs over whole rows.
        wanted = _slice(rows), slice(None) if change else _slice(columns)
        index = wanted[::-1] if projection.transposed else wanted
        if part.expert is None:
            weight = self.checkpoint.read(name, *index)
        else:
            expert = slice(part.expert[0], part.expert[0] + 1)
            weight = self.checkpoint.read(name, expert, index[0])[0, :, index[1]]
        weight = weight.T if projection.transposed else weight
        if change:
            weight = change.rows([rows]).merge_into(weight)[:, _slice(columns)]
        return weight

    def _bands(self, projection: Projection, columns: range) -> Iterator[Tensor]:
        step = max(1, _BAND // projection.inputs)
        for part in projection.parts:
            for run in part.rows:
                for start in range(0, len(run), step):
                    yield self._read(projection, part, run[start : start + step], columns)

    def _rounding(self, projection: Projection) -> QuantScheme | None:
        if self.scheme is None or self.scheme.stored:
            return None
        if projection.role is not Role.BODY and projection.inputs % SMALLEST_GROUP:
            return None  # it would need padding, and tokens are looked up in it
        return self.scheme.for_role(projection.role)

    def _rounded(self, projection: Projection, scheme: QuantScheme) -> Quantized:
        # Whole groups are rounded, so a weight gets the same value on any number of shards.
        columns, group = projection.columns, scheme.group or projection.inputs
        start = columns.start - columns.start % group
        whole = range(start, min(columns.stop + -columns.stop % group, projection.inputs))
        bands = self._bands(projection, whole)
        grouped = quantize(bands, (projection.outputs, len(whole)), scheme, self._ops.device)
        weight = grouped.cut(range(columns.start - start, columns.stop - start))
        return replace(weight, integer_math=scheme.name in _OWN_SCHEMES)

    def _is_stored(self, projection: Projection, part: Part) -> bool:
        shape = part.outputs, projection.inputs
        return bool(self.scheme and self.scheme.tensors(part.module, *shape, self.checkpoint))

    def _stored(self, projection: Projection) -> Weight:
        weights = [self._stored_part(projection, part) for part in projection.parts]
        quantized = [weight for weight in weights if isinstance(weight, Quantized)]
        if len(quantized) == len(weights) and (fused := stack(quantized)):
            return fused
        # Modules of different formats can share only a dense matrix.
        return torch.cat([dequantize(weight, len(projection.columns)).half() for weight in weights])

    def _stored_part(self, projection: Projection, part: Part) -> Weight:
        if not self._is_stored(projection, part):
            return self.dense(replace(projection, parts=(part,)))
        assert self.scheme is not None
        if part.expert is not None:
            raise Fault(
                "quantization-unsupported",
                f"{part.module} stacks quantised experts in one tensor, which is not supported",
                "use the 16-bit model with --quantize int4 or int8",
            )
        shape = part.outputs, projection.inputs
        module = StoredModule(self.checkpoint, self.scheme, part.module, *shape)
        uniform = ".experts." in part.module and len(projection.columns) < projection.inputs
        return read_stored(module).rows(part.rows).cut(projection.columns, uniform=uniform)


def _slice(run: range) -> slice:
    return slice(run.start, run.stop)
