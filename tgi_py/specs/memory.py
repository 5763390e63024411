"""How much memory a model takes on each shard, known before any weight is read."""

import math
from dataclasses import dataclass

from tgi_py.specs.caches import KvCacheSpec
from tgi_py.specs.dtypes import FLOAT_BYTES, ModelDtypes
from tgi_py.specs.layout import Layout, shard_layout
from tgi_py.specs.pieces import NormSource, Parameter, pieces, projections
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import DecoderSpec

_FP32_BYTES = 4  # norms, biases and small parameters are fp32


@dataclass(frozen=True, slots=True)
class ModelMemory:
    """The bytes that a model takes on each tensor-parallel rank."""

    weights: tuple[int, ...]
    kv_per_token: tuple[int, ...]


def estimate_memory(spec: DecoderSpec, dtypes: ModelDtypes, num_shards: int = 1) -> ModelMemory:
    dense_bytes = FLOAT_BYTES[dtypes.weights]
    layouts = [shard_layout(spec, rank, num_shards) for rank in range(num_shards)]
    return ModelMemory(
        weights=tuple(_weight_bytes(spec, layout, dense_bytes) for layout in layouts),
        kv_per_token=tuple(_kv_token_bytes(layout, dtypes.kv_cache) for layout in layouts),
    )


def _kv_token_bytes(layout: Layout, dtype: str) -> int:
    caches = layout.stack.caches
    return sum(cache.token_bytes(dtype) for cache in caches if isinstance(cache, KvCacheSpec))


def _weight_bytes(spec: DecoderSpec, layout: Layout, dense_bytes: int) -> int:
    total = 0.0
    for piece in pieces(layout):
        if isinstance(piece, NormSource):
            total += _FP32_BYTES * math.prod(piece.shape) * len(piece.tensors)
        elif isinstance(piece, Parameter):
            total += _FP32_BYTES * math.prod(piece.local_shape)
        elif not (spec.tied and piece is layout.head):
            total += sum(_matrix_bytes(spec, matrix, dense_bytes) for matrix in projections(piece))
    return math.ceil(total)


def _matrix_bytes(spec: DecoderSpec, matrix: Projection, dense_bytes: int) -> float:
    bits = (spec.scheme and spec.scheme.bits(matrix.role)) or 8 * dense_bytes
    return matrix.outputs * (len(matrix.columns) * bits / 8 + _FP32_BYTES * matrix.bias)
