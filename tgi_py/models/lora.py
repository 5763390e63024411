"""Cuts an adapter's changes to fit this shard's fused linear layers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.operands import LoraPart
from tgi_py.models.decoder import Decoder
from tgi_py.protocol.lora_payload import module_key
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.projection import Part, Projection
from tgi_py.weights.lora import LoraWeights, all_finite
from tgi_py.weights.raw_quantized import dequantize

_BAND = 1 << 22  # base weights that are read again at once


class LoraSlicer:
    def __init__(self, model: Decoder, dtype: torch.dtype) -> None:
        self._model, self._reader, self._dtype = model, model.reader, dtype
        whole = shard_layout(model.spec)
        assert whole.head is not None
        self._embedding, self._head = whole.embedding, whole.head

    def check(self, changes: Mapping[str, LoraWeights]) -> None:
        """Refuses what would otherwise be left out. On rank 0, which has every layer."""
        layers = [self._embedding, *(linear.projection for linear in self._model.linears)]
        known = {module_key(part.module): layer for layer in layers for part in layer.parts}
        for key, change in changes.items():
            if key not in known:
                found = f"The adapter changes {key}, which this checkpoint does not have"
                raise Fault("adapter-misfit", found, "use it with the model it was trained on")
            if change.weight is not None and not self._is_copy(change.weight, known[key]):
                raise Fault(
                    "adapter-unsupported",
                    f"The adapter has weights of its own for {key}",
                    "serve it with --adapter-id and --merge-adapter-weights",
                )

    def parts(self, projection: Projection, changes: Mapping[str, LoraWeights]) -> list[LoraPart]:
        parts, start = [], 0
        for part in projection.parts:
            change = changes.get(module_key(part.module))
            if change and (change.a is not None or change.moves_bias):
                parts.append(self._part(projection, part, change, start))
            start += part.width
        return parts

    def _part(self, projection: Projection, part: Part, whole: LoraWeights, start: int) -> LoraPart:
        change, columns = whole.rows(part.rows), projection.columns
        if change.a is None or change.b is None:
            a, b = torch.zeros(1, len(columns)), torch.zeros(part.width, 1)
        else:
            a, b = change.a[:, columns.start : columns.stop], change.b.float() * change.scale
        gain = shift = None
        if change.magnitude is not None:
            gain = change.magnitude.float() / self._row_lengths(projection, part, whole)
        # Shards that split the inputs sum their outputs, so only the first has the bias.
        if columns.start == 0 and (change.moves_bias or (gain is not None and projection.bias)):
            old = self._reader.bias(part) if projection.bias else torch.zeros(part.width)
            shift = change.new_bias(old) - (old if gain is None else old * gain)
        a, b = a.to(self._dtype), b.to(self._dtype)
        if not (all_finite(a) and all_finite(b)):
            raise Fault(
                "adapter-damaged",
                f"The adapter's weights for {part.module} overflow once they are scaled",
                "check its lora_alpha, or the weights and density of a merge",
            )
        return LoraPart(start, a, b, gain, shift)

    def _row_lengths(self, projection: Projection, part: Part, change: LoraWeights) -> Tensor:
        """Of the adapted weight, over the inputs of all shards, as DoRA has it."""
        lengths = []
        for rows, band in self._bands(projection, part):
            base = dequantize(self._reader.read(band)[0], band.inputs)
            lengths.append(change.rows([rows]).added_to(base).norm(dim=1))
        return torch.cat(lengths)

    def _is_copy(self, weight: Tensor, projection: Projection) -> bool:
        """Whether it is the checkpoint's weight, but for rounding to 16 bits."""
        return all(
            torch.allclose(
                weight[rows.start : rows.stop].float(),
                self._reader.dense(band).float(),
                rtol=2**-7,
                atol=1e-6,
            )
            for rows, band in self._bands(projection, projection.parts[0])
        )

    def _bands(self, projection: Projection, part: Part) -> Iterator[tuple[range, Projection]]:
        """A few of the part's rows at a time, with all their inputs."""
        is_head = part.module == self._head.parts[0].module
        if (
            is_head
            and self._model.spec.tied
            and f"{part.module}.weight" not in self._reader.checkpoint
        ):
            projection, part = self._embedding, self._embedding.parts[0]
        projection = replace(projection, columns=range(projection.inputs), bias=False)
        step = max(1, _BAND // projection.inputs)
        for run in part.rows:
            for start in range(0, len(run), step):
                rows = run[start : start + step]
                yield rows, replace(projection, parts=(replace(part, rows=(rows,)),))
