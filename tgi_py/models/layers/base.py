"""What a sublayer's module is built from, and what the decoder layer needs of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.kernels.ops import Matrix
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.linear import Linear
from tgi_py.specs.pieces import ExpertStack, HeadStack, NormSource, Parameter, Piece
from tgi_py.specs.projection import Projection


@dataclass(frozen=True, slots=True)
class LoadedWeights:
    """The pieces of a layout, as they were packed on the device."""

    pieces: Mapping[Piece, Any]
    device: torch.device
    linears: list[Linear] = field(default_factory=list)  # all that a LoRA adapter can target

    def linear(self, projection: Projection) -> Linear:
        """Builds a linear layer, and lists it in `linears`."""
        self.linears.append(Linear(projection, self.pieces[projection]))
        return self.linears[-1]

    def matrix(self, source: Projection | ExpertStack | HeadStack) -> Matrix:
        matrix: Matrix = self.pieces[source]
        return matrix

    def norm(self, source: NormSource) -> NormParams:
        norm: NormParams = self.pieces[source]
        return norm

    def optional_norm(self, source: NormSource | None) -> NormParams | None:
        return self.norm(source) if source else None

    def parameter(self, source: Parameter) -> Tensor:
        tensor: Tensor = self.pieces[source]
        return tensor


def loaded_bytes(loaded: Mapping[Piece, Any]) -> int:
    """The memory of packed pieces. They go by identity, so that tied weights count once."""
    return sum(map(_nbytes, {id(item): item for item in loaded.values()}.values()))


def _nbytes(item: Any) -> int:
    if isinstance(item, NormParams):
        return item.weight.nbytes + (0 if item.bias is None else item.bias.nbytes)
    return int(item.nbytes)


class SublayerModule(Protocol):
    """A mixer or a feed-forward on one shard. Its constructor takes (layout, weights, layer)."""

    scratch: tuple[Scratch, ...]  # every buffer that it takes from the step

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        """x, out: [tokens, hidden]. `out` is a partial sum, which the caller adds across shards."""
