"""The units in which weights are read from a checkpoint: matrices, norms and small parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto

from tgi_py.specs.projection import Projection


class NormKind(Enum):
    """A kind of normalisation: RMSNorm or LayerNorm, and which weights it stores."""

    RMS = auto()
    RMS_PLUS_ONE = auto()  # Gemma's: the scale is 1 + the stored weight
    LAYER = auto()
    LAYER_UNBIASED = auto()
    LAYER_BARE = auto()  # no stored tensors at all


@dataclass(frozen=True, slots=True)
class NormSource:
    """Where a norm's weights lie in the checkpoint."""

    module: str
    kind: NormKind
    shape: tuple[int, ...]  # as stored
    eps: float
    rows: range | None = None  # this shard's part of the first dimension, if it is split

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the stored tensors: weight and bias, the weight alone, or none."""
        num_stored = {NormKind.LAYER: 2, NormKind.LAYER_BARE: 0}.get(self.kind, 1)
        return (f"{self.module}.weight", f"{self.module}.bias")[:num_stored]


@dataclass(frozen=True, slots=True)
class Parameter:
    """A small tensor that is loaded as it is stored, in fp32: a router's bias, say."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: tuple[range, ...] | None = None  # this shard's parts of the first dimension, if split

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (sum(map(len, self.rows)), *self.shape[1:])


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """One projection (up or down) of every expert in a layer, loaded as a single matrix."""

    experts: tuple[Projection, ...]


@dataclass(frozen=True, slots=True)
class HeadStack:
    """A projection whose rows are a matrix for each head. It is loaded dense, however stored."""

    projection: Projection
    heads: int
    transposed: bool  # each head's matrix is applied from its outputs to its inputs


# What the loader reads and packs as one unit.
Piece = Projection | NormSource | Parameter | ExpertStack | HeadStack


def pieces(node: object) -> Iterator[Piece]:
    """Every piece of a layout, in the order in which a step uses them."""
    if isinstance(node, Piece):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from pieces(item)
    elif is_dataclass(node):
        for field in fields(node):
            yield from pieces(getattr(node, field.name))


def projections(piece: Piece) -> tuple[Projection, ...]:
    """The matrices in a piece: one for each expert in a stack, and none in a norm or parameter."""
    if isinstance(piece, Projection):
        return (piece,)
    if isinstance(piece, HeadStack):
        return (piece.projection,)
    return piece.experts if isinstance(piece, ExpertStack) else ()
