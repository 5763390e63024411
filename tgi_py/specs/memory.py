"""How much memory a model takes on each shard, known before any weight is read."""

import math
from dataclasses import dataclass

from tgi_py.specs.dtypes import FLOAT_BYTES, ModelDtypes
from tgi_py.specs.layout import Layout, NormSource, pieces, projections, shard_layout
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import DecoderSpec

_FP32_BYTES = 4  # norms, biases and the scales of a cache are fp32


@dataclass(frozen=True, slots=True)
class ModelMemory:
    """The bytes that a model takes on each tensor-parallel rank."""

    weights: tuple[int, ...]
    kv_per_token: tuple[int, ...]


def estimate_memory(spec: DecoderSpec, dtypes: ModelDtypes, num_shards: int = 1) -> ModelMemory:
    dense_bytes = FLOAT_BYTES[dtypes.weights]
    head_bytes = _kv_head_bytes(spec.head_size, dtypes.kv_cache)
    layouts = [shard_layout(spec, rank, num_shards) for rank in range(num_shards)]
    return ModelMemory(
        weights=tuple(_weight_bytes(spec, layout, dense_bytes) for layout in layouts),
        kv_per_token=tuple(
            2 * len(spec.layers) * len(layout.kv_heads) * head_bytes for layout in layouts
        ),
    )


def _kv_head_bytes(head_size: int, dtype: str) -> int:
    """One head's key or value for one token. In an int16 or 8-bit cache it has a scale too."""
    if dtype in FLOAT_BYTES:
        return head_size * FLOAT_BYTES[dtype]
    return head_size * (2 if dtype == "int16" else 1) + _FP32_BYTES


def _weight_bytes(spec: DecoderSpec, layout: Layout, dense_bytes: int) -> int:
    total = 0.0
    for piece in pieces(layout):
        if isinstance(piece, NormSource):
            total += _FP32_BYTES * math.prod(piece.shape) * len(piece.tensors)
        elif not (spec.tied and piece is layout.head):
            total += sum(_matrix_bytes(spec, matrix, dense_bytes) for matrix in projections(piece))
    return math.ceil(total)


def _matrix_bytes(spec: DecoderSpec, matrix: Projection, dense_bytes: int) -> float:
    bits = (spec.scheme and spec.scheme.bits(matrix.role)) or 8 * dense_bytes
    return matrix.outputs * (len(matrix.columns) * bits / 8 + _FP32_BYTES * matrix.bias)
