"""How much memory a model takes on each shard, known before any weight is read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tgi_py.specs.caches import CacheCosts
from tgi_py.specs.dtypes import FLOAT_BYTES, ModelDtypes
from tgi_py.specs.layout import Layout, shard_layout
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.mtp import mtp_layout
from tgi_py.specs.pieces import NormSource, Parameter, Piece, pieces, projections
from tgi_py.specs.projection import Projection
from tgi_py.specs.quantization import QuantScheme
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.vision.layout import tower_pieces, working_bytes
from tgi_py.specs.vision.spec import VisionSpec

_FP32_BYTES = 4  # norms, biases and small parameters are fp32
# The defaults of --max-batch-prefill-tokens. A windowed layer holds a step's tokens too.
CPU_STEP_TOKENS = 512  # a CPU is no faster with more, and its steps would take seconds
GPU_STEP_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class ModelMemory:
    """The bytes that a model takes on each tensor-parallel rank."""

    weights: tuple[int, ...]  # of the text model; see `tower_bytes`
    caches: tuple[CacheCosts, ...]

    @property
    def kv_per_token(self) -> tuple[int, ...]:
        """For a token that is still within every window."""
        return tuple(c.token_bytes + sum(c.window_token_bytes.values()) for c in self.caches)


def estimate_memory(spec: DecoderSpec, dtypes: ModelDtypes, num_shards: int = 1) -> ModelMemory:
    dense_bytes = FLOAT_BYTES[dtypes.weights]
    layouts = [shard_layout(spec, rank, num_shards) for rank in range(num_shards)]
    return ModelMemory(
        weights=tuple(_decoder_bytes(spec, layout, dense_bytes) for layout in layouts),
        caches=tuple(_cache_costs(spec, layout, dtypes.kv_cache) for layout in layouts),
    )


def tower_bytes(vision: VisionSpec, dtypes: ModelDtypes, on_gpu: bool) -> int:
    """A vision tower's weights, and its activations for the largest image. Rank 0 has them."""
    dense_bytes = FLOAT_BYTES[dtypes.weights]
    weights = _weight_bytes(tower_pieces(vision), vision.scheme, dense_bytes)
    return weights + working_bytes(vision, dense_bytes if on_gpu else _FP32_BYTES, on_gpu)


def draft_bytes(draft: DecoderSpec | MedusaSpec, dtypes: ModelDtypes, num_tokens: int) -> int:
    """A draft model's or Medusa heads' weights, and any KV cache of `num_tokens`."""
    if isinstance(draft, MedusaSpec):
        return _weight_bytes(pieces(draft.layout), draft.scheme, FLOAT_BYTES[dtypes.weights])
    memory = estimate_memory(draft, dtypes)
    return memory.weights[0] + memory.kv_per_token[0] * num_tokens


def mtp_bytes(spec: DecoderSpec, dtypes: ModelDtypes, num_tokens: int) -> int:
    """As `draft_bytes`, for the model's MTP head."""
    if not spec.mtp:
        return 0
    layout = mtp_layout(spec.mtp)
    caches, dtype = layout.stack.caches, dtypes.kv_cache
    costs = CacheCosts.of(caches, lambda kv: kv.token_bytes(dtype), spec.max_length)
    weights = _weight_bytes(pieces(layout), spec.scheme, FLOAT_BYTES[dtypes.weights])
    return weights + costs.token_bytes * num_tokens


def _cache_costs(spec: DecoderSpec, layout: Layout, dtype: str) -> CacheCosts:
    return CacheCosts.of(layout.stack.caches, lambda kv: kv.token_bytes(dtype), spec.max_length)


def _decoder_bytes(spec: DecoderSpec, layout: Layout, dense_bytes: int) -> int:
    own = (piece for piece in pieces(layout) if not (spec.tied and piece is layout.head))
    return _weight_bytes(own, spec.scheme, dense_bytes)


def _weight_bytes(weights: Iterable[Piece], scheme: QuantScheme | None, dense_bytes: int) -> int:
    total = 0.0
    for piece in weights:
        if isinstance(piece, NormSource):
            total += _FP32_BYTES * math.prod(piece.shape) * len(piece.tensors)
        elif isinstance(piece, Parameter):
            total += _FP32_BYTES * math.prod(piece.local_shape)
        else:
            total += sum(
                _matrix_bytes(scheme, matrix, dense_bytes) for matrix in projections(piece)
            )
    return math.ceil(total)


def _matrix_bytes(scheme: QuantScheme | None, matrix: Projection, dense_bytes: int) -> float:
    total = 0.0
    for part in matrix.parts:
        bits = scheme.row_bits(matrix.role, part, matrix.columns) if scheme else None
        row_bytes = bits / 8 if bits else len(matrix.columns) * dense_bytes
        total += part.width * (row_bytes + _FP32_BYTES * matrix.bias)
    return total
