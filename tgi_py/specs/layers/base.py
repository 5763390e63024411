"""What all kinds of sublayer have in common."""

from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct, structs

from tgi_py.specs.caches import CacheSpec
from tgi_py.specs.pieces import NormKind, NormSource, Parameter
from tgi_py.specs.positions import Rope
from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.tensor_parallel import TensorParallelSplit


class SublayerLayout:
    """One shard's weights of a sublayer. Each kind subclasses it as a dataclass of pieces."""

    __slots__ = ()

    @property
    def cache(self) -> CacheSpec | None:
        """What it keeps between steps. Only a mixer may keep anything."""
        return None


class Sublayer(Struct, frozen=True, kw_only=True, tag=True):
    """The architecture of a mixer or a feed-forward. Names in it are relative to its layer.

    It is a tagged struct so that a layer's kind survives the trip from the front to a shard.
    """

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The rotary embeddings whose angles it needs."""
        return ()

    def layout(self, site: "LayerSite") -> SublayerLayout:
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


@dataclass(frozen=True, slots=True)
class LayerSite:
    """One layer on one shard. It turns names that are relative to the layer into pieces."""

    prefix: str  # begins the names of the layer's modules
    hidden: int
    norm_kind: NormKind
    eps: float
    transposed: bool  # matrices are stored as [inputs, outputs]
    split: TensorParallelSplit
    model_prefix: str = ""  # begins the names of what all layers share

    def norm(self, name: str, *shape: int, rows: range | None = None) -> NormSource:
        """A norm of the model's usual kind, over the hidden size unless a shape is given."""
        shape = shape or (self.hidden,)
        return NormSource(self.prefix + name, self.norm_kind, shape, self.eps, rows)

    def parameter(self, name: str, *shape: int, rows: tuple[range, ...] | None = None) -> Parameter:
        return Parameter(self.prefix + name, shape, rows)

    def part(self, name: str, outputs: int, *rows: range) -> Part:
        """The given rows of a module. Adjacent ranges are joined, so that they are read at once."""
        joined = [rows[0]]
        for span in rows[1:]:
            if span.start == joined[-1].stop:
                joined[-1] = range(joined[-1].start, span.stop)
            else:
                joined.append(span)
        return Part(self.prefix + name, outputs, tuple(joined))

    def column_parallel(self, parts: list[Part], bias: bool = False) -> Projection:
        """A projection from the hidden size, whose outputs are split across shards."""
        return Projection(tuple(parts), self.hidden, range(self.hidden), bias, self.transposed)

    def row_parallel(
        self, part: Part, inputs: int, columns: range, bias: bool = False
    ) -> Projection:
        """A projection whose inputs are split across shards.

        The shards' outputs are summed, so only rank 0 adds the bias.
        """
        return Projection((part,), inputs, columns, bias and self.split.rank == 0, self.transposed)

    def replicated(self, name: str, outputs: int, inputs: int, role: Role) -> Projection:
        """A projection that every shard holds whole."""
        return Projection.whole(self.prefix + name, outputs, inputs, role)


def head_rows(heads: range, head_size: int) -> range:
    """The rows of a projection that these heads occupy."""
    return range(heads.start * head_size, heads.stop * head_size)
