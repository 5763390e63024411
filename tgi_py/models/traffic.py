"""How many bytes of weights a forward pass reads, which is most of what a decode step costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tgi_py.models.layers.base import loaded_bytes
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.pieces import ExpertStack, Piece
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.spec import StackSpec


@dataclass(frozen=True, slots=True)
class WeightTraffic:
    """One shard's weights, by how a step reads them."""

    dense_bytes: int  # read once in every step
    num_layers: int = 0
    expert_bytes: int = 0
    expert_share: float = 0.0  # of those, the part that one token reads

    @classmethod
    def of(cls, spec: StackSpec, loaded: Mapping[Piece, Any]) -> Self:
        dense: dict[Piece, Any] = {}
        experts: dict[Piece, Any] = {}
        for piece, item in loaded.items():
            if not _is_only_looked_up(piece):
                (experts if isinstance(piece, ExpertStack) else dense)[piece] = item
        share = max((moe.chosen / moe.count for moe in spec.every(MoE)), default=0.0)
        return cls(loaded_bytes(dense), len(spec.layers), loaded_bytes(experts), share)


def _is_only_looked_up(piece: Piece) -> bool:
    return isinstance(piece, Projection) and piece.role is Role.EMBEDDING
