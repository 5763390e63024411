"""Slices a LoRA adapter's weights to fit this shard's fused linear layers."""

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

_CHUNK_ELEMENTS = 1 << 22  # how many base weights are re-read from the checkpoint at a time


class LoraSlicer:
    """Turns an adapter's per-module weights into the `LoraPart`s of this shard's layers."""

    def __init__(self, model: Decoder, dtype: torch.dtype) -> None:
        self._model, self._reader, self._dtype = model, model.reader, dtype
        whole = shard_layout(model.spec)
        self._embedding, self._head = whole.embedding, whole.head
        self._replaceable = {layer.linear for layer in whole.pooler}

    def max_rank(self, projection: Projection, limit: int) -> int:
        """The rank that a layer's bank needs, where adapters have at most `limit`."""
        return max(limit, projection.outputs) if projection in self._replaceable else limit

    def check(self, adapter: Mapping[str, LoraWeights]) -> None:
        """Raises `Fault` for weights that would be ignored. For rank 0, which has every layer."""
        layers = [self._embedding, *(linear.projection for linear in self._model.linears)]
        modules = {
            module_key(part.module): (layer, part) for layer in layers for part in layer.parts
        }
        for key, lora in adapter.items():
            if key not in modules:
                problem = f"The adapter changes {key}, which this checkpoint does not have"
                raise Fault("adapter-misfit", problem, "use it with the model it was trained on")
            projection, part = modules[key]
            if lora.weight is None or projection in self._replaceable:
                continue
            if not self._equals_base_weight(lora.weight, projection, part):
                raise Fault(
                    "adapter-unsupported",
                    f"The adapter has weights of its own for {key}",
                    "serve it with --adapter-id and --merge-adapter-weights",
                )

    def parts(self, projection: Projection, adapter: Mapping[str, LoraWeights]) -> list[LoraPart]:
        """A part for each module of a fused projection that the adapter targets."""
        parts, start = [], 0
        for part in projection.parts:
            lora = adapter.get(module_key(part.module))
            if lora and lora.weight is not None and projection in self._replaceable:
                lora = self._as_difference(projection, lora)
            if lora and (lora.a is not None or lora.moves_bias):
                parts.append(self._part(projection, part, lora, start))
            start += part.width
        return parts

    def _as_difference(self, projection: Projection, lora: LoraWeights) -> LoraWeights:
        """A classifier's own weights, as a full-rank update of the base's. Heads are small."""
        base = self._reader.dense(projection).float()
        bias = lora.new_bias(self._reader.bias(projection.parts[0]))
        return LoraWeights(lora.merge_into(base) - base, torch.eye(len(base)), 1.0, bias=bias)

    def _part(
        self, projection: Projection, part: Part, unsliced: LoraWeights, start: int
    ) -> LoraPart:
        lora, columns = unsliced.rows(part.rows), projection.columns
        if lora.a is None or lora.b is None:
            a, b = torch.zeros(1, len(columns)), torch.zeros(part.width, 1)
        else:
            a, b = lora.a[:, columns.start : columns.stop], lora.b.float() * lora.scale
        gain = shift = None
        if lora.magnitude is not None:
            gain = lora.magnitude.float() / self._row_norms(projection, part, unsliced)
        # Shards that split the inputs sum their outputs, so only the first has the bias.
        if columns.start == 0 and (lora.moves_bias or (gain is not None and projection.bias)):
            base_bias = self._reader.bias(part) if projection.bias else torch.zeros(part.width)
            shift = lora.new_bias(base_bias) - (base_bias if gain is None else base_bias * gain)
        a, b = a.to(self._dtype), b.to(self._dtype)
        if not (all_finite(a) and all_finite(b)):
            raise Fault(
                "adapter-damaged",
                f"The adapter's weights for {part.module} overflow once they are scaled",
                "check its lora_alpha, or the weights and density of a merge",
            )
        return LoraPart(start, a, b, gain, shift)

    def _row_norms(self, projection: Projection, part: Part, lora: LoraWeights) -> Tensor:
        """DoRA's norm of each row of W + scale * B @ A, over the inputs of all shards."""
        norms = []
        for rows, chunk in self._row_chunks(projection, part):
            base = dequantize(self._reader.read(chunk)[0], chunk.inputs)
            norms.append(lora.rows([rows]).added_to(base).norm(dim=1))
        return torch.cat(norms)

    def _equals_base_weight(self, weight: Tensor, projection: Projection, part: Part) -> bool:
        """Whether `weight` is the checkpoint's own in all shards' rows, to 16 bits' rounding."""
        whole = replace(part, rows=(range(part.outputs),))
        return all(
            torch.allclose(
                weight[rows.start : rows.stop].float(),
                self._reader.dense(chunk).float(),
                rtol=2**-7,
                atol=1e-6,
            )
            for rows, chunk in self._row_chunks(projection, whole)
        )

    def _row_chunks(self, projection: Projection, part: Part) -> Iterator[tuple[range, Projection]]:
        """The part's rows a chunk at a time, each with a projection that reads all its inputs."""
        is_head = self._head is not None and part.module == self._head.parts[0].module
        if (
            is_head
            and self._model.spec.tied
            and f"{part.module}.weight" not in self._reader.checkpoint
        ):
            projection, part = self._embedding, replace(self._embedding.parts[0], rows=part.rows)
        projection = replace(projection, columns=range(projection.inputs), bias=False)
        rows_per_chunk = max(1, _CHUNK_ELEMENTS // projection.inputs)
        for run in part.rows:
            for start in range(0, len(run), rows_per_chunk):
                rows = run[start : start + rows_per_chunk]
                yield rows, replace(projection, parts=(replace(part, rows=(rows,)),))
