"""Describes which rows and columns of a checkpoint's modules form one matrix on a shard.

`specs.layers` builds these descriptions, and `weights.linear` reads the tensors that they name.
"""

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """What a matrix is for, which decides whether it is quantised."""

    BODY = auto()  # attention, MLPs and experts
    EMBEDDING = auto()  # of tokens
    HEAD = auto()  # the LM head, and an embedding that is tied to it
    SMALL = auto()  # routers, learned positions and the like: never quantised at load


@dataclass(frozen=True, slots=True)
class Part:
    """The rows (outputs) that a projection takes from one module of a checkpoint."""

    module: str  # such as "model.layers.0.self_attn.q_proj"
    outputs: int  # of the whole module
    rows: tuple[range, ...]  # in the order in which they are concatenated
    # (index, count), where the tensor stacks `count` experts along a first dimension.
    expert: tuple[int, int] | None = None
    flat: bool = False  # that dimension is merged with the second
    suffix: str = ".weight"  # of the dense tensor's name

    def tensor(self, name: str, stored: Container[str] = ()) -> str:
        """The full name of one of the module's tensors, such as "weight" or "weight_scale".

        A stack with no suffix is itself the weight, and its other tensors are its siblings:
        "down_proj_weight_scale", or "down_proj_scale" if that is among the `stored` names.
        """
        if self.suffix:
            return f"{self.module}.{name}"
        if name == "weight":
            return self.module
        short = f"{self.module}_{name.removeprefix('weight_')}"
        return short if short in stored else f"{self.module}_{name}"

    def stored_shape(self, *shape: int) -> tuple[int, ...]:
        """The shape of a whole tensor, of which this module or this one expert has `shape`."""
        if self.expert is None:
            return shape
        return (self.expert[1] * shape[0], *shape[1:]) if self.flat else (self.expert[1], *shape)

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True, slots=True)
class Projection:
    """One shard's matrix [outputs, columns]: its parts' rows, concatenated.

    A fused QKV or gate|up matrix has a part for each module that it fuses.
    """

    parts: tuple[Part, ...]
    inputs: int  # of each whole module
    columns: range  # the inputs on this shard; fewer than all make the output a partial sum
    bias: bool = False  # this shard adds the modules' ".bias"; for a partial sum, only one does
    transposed: bool = False  # dense weights are stored as [inputs, outputs]
    role: Role = Role.BODY
    unit_rows: bool = False  # each row is scaled to length 1 as it loads; needs all the columns

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int, role: Role) -> "Projection":
        """All of one module."""
        return cls((Part(module, outputs, (range(outputs),)),), inputs, range(inputs), role=role)

    @property
    def outputs(self) -> int:
        return sum(part.width for part in self.parts)
