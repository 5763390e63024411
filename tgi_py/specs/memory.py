"""How much memory a model takes on each shard, known before any weight is read."""

import math
from dataclasses import dataclass

from tgi_py.settings import Settings
from tgi_py.specs.layout import Layout, NormSource, pieces, projections, shard_layout
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import DecoderSpec

_FLOAT = 4  # norms, biases and the scales of a cache are fp32


@dataclass(frozen=True, slots=True)
class ModelMemory:
    """Bytes, by rank."""

    weights: tuple[int, ...]
    kv_per_token: tuple[int, ...]


def estimate_memory(
    spec: DecoderSpec,
    settings: Settings,
    shards: int = 1,
    device: str = "cpu",
    stored_bytes: int = 2,
) -> ModelMemory:
    """`stored_bytes` is the size of one dense weight in the checkpoint."""
    asked = 4 if settings.dtype == "float32" else 2
    dense = stored_bytes if device == "cpu" and settings.dtype is None else asked
    eight_bit = settings.kv_cache_dtype not in (None, "auto")
    scaled = eight_bit or (device == "cpu" and asked == 2)
    head_bytes = spec.head_size * (1 if eight_bit else asked) + _FLOAT * scaled
    layouts = [shard_layout(spec, rank, shards) for rank in range(shards)]
    return ModelMemory(
        weights=tuple(_weight_bytes(spec, layout, dense) for layout in layouts),
        kv_per_token=tuple(
            2 * len(spec.layers) * len(layout.kv_heads) * head_bytes for layout in layouts
        ),
    )


def _weight_bytes(spec: DecoderSpec, layout: Layout, dense: int) -> int:
    total = 0.0
    for piece in pieces(layout):
        if isinstance(piece, NormSource):
            total += _FLOAT * math.prod(piece.shape) * len(piece.tensors)
        elif not (spec.tied and piece is layout.head):
            total += sum(_matrix_bytes(spec, matrix, dense) for matrix in projections(piece))
    return math.ceil(total)


def _matrix_bytes(spec: DecoderSpec, matrix: Projection, dense: int) -> float:
    bits = (spec.scheme and spec.scheme.bits(matrix.role)) or 8 * dense
    return matrix.outputs * (len(matrix.columns) * bits / 8 + _FLOAT * matrix.bias)
