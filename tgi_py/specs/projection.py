"""Where a shard's matrix comes from: families lay it out, and `weights` reads it."""

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """What a matrix is for, which decides whether it is quantised."""

    BODY = auto()  # attention, MLPs and experts
    EMBEDDING = auto()  # of tokens
    HEAD = auto()  # and an embedding that is tied to it
    SMALL = auto()  # routers, learned positions and the like: never quantised at load


@dataclass(frozen=True, slots=True)
class Part:
    """The outputs that are taken from one module of a checkpoint."""

    module: str  # such as "model.layers.0.self_attn.q_proj"
    outputs: int  # of the whole module
    rows: tuple[range, ...]  # in the order in which they are stacked
    # (index, count), where the tensor stacks `count` experts along a first dimension.
    expert: tuple[int, int] | None = None
    suffix: str = ".weight"  # of the dense tensor's name

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True, slots=True)
class Projection:
    """A matrix [outputs, columns], made of its parts' rows, one part after another."""

    parts: tuple[Part, ...]
    inputs: int  # of each whole module
    columns: range  # the inputs on this shard; fewer than all make the output a partial sum
    bias: bool = False  # whether this shard adds the modules' ".bias"; one does for a partial sum
    transposed: bool = False  # dense weights are stored as [inputs, outputs]
    role: Role = Role.BODY

    @property
    def outputs(self) -> int:
        return sum(part.width for part in self.parts)
