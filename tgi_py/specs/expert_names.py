"""Finds how a checkpoint stores a layer's experts.

One family is published in several ways: a module for each expert or one stack of them all, a stack
in either orientation, and under its first names or those that transformers has in memory.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from tgi_py.specs.layers.mlp import Mlp, Stacking
from tgi_py.specs.layers.moe import MoE

# A name that begins with a block of experts, such as "block_sparse_moe.", or with none.
_BLOCK = re.compile(r"((?:\w+\.)?)experts\.")

# Gate and up, or the one module that has both; and down. All follow "experts.".
_GATED_NAMES = (
    (("gate_up_proj",), "down_proj"),
    (("{}.gate_proj", "{}.up_proj"), "{}.down_proj"),
    (("{}.w1", "{}.w3"), "{}.w2"),
    (("{}.gate_up_proj",), "{}.down_proj"),
    (("mlp_experts.{}.w1", "mlp_experts.{}.v1"), "mlp_experts.{}.w2"),
)
_UNGATED_NAMES = ((("up_proj",), "down_proj"), (("{}.up_proj",), "{}.down_proj"))
_ROUTERS = ("gate", "router")


def as_stored(moe: MoE, hidden: int, shapes: Mapping[str, Sequence[int]]) -> MoE:
    """The layer under this checkpoint's names. `shapes` has its tensors, relative to the layer."""
    names = "\n" + "\n".join(shapes) + "\n"

    def has(name: str) -> bool:
        """Whether it is a tensor, or begins the name of one: a weight, or its codes."""
        return any(f"\n{name.format(0)}{end}" in names for end in ".\n_")

    def first_stored(usual: str, *others: str) -> str:
        return next(filter(has, (usual, *others)), usual)

    blocks = sorted({match[1] for name in shapes if (match := _BLOCK.match(name))})
    forms = _forms(moe.expert, blocks)
    expert = next((form for form in forms if all(map(has, (*form.up, form.down)))), moe.expert)
    routers = [block + name for block, name in product(blocks, _ROUTERS)]
    bias = moe.selection_bias
    return moe.replace(
        expert=_oriented(expert, moe.latent.width if moe.latent else hidden, shapes),
        router=first_stored(moe.router, *(name for name in routers if f"{name}.weight" in shapes)),
        selection_bias=bias and first_stored(bias, *(b + bias.partition(".")[2] for b in blocks)),
    )


def _forms(usual: Mlp, blocks: list[str]) -> Iterator[Mlp]:
    yield usual
    for block, (up, down) in product(blocks, _GATED_NAMES if usual.gated else _UNGATED_NAMES):
        start = f"{block}experts."
        yield usual.replace(up=tuple(start + name for name in up), down=start + down)


def _oriented(expert: Mlp, hidden: int, shapes: Mapping[str, Sequence[int]]) -> Mlp:
    """A stack's orientation, from its shapes. If both fit, or neither, the family's stays."""
    outputs = expert.width * (2 if expert.gated and len(expert.up) == 1 else 1)
    stored = [tuple(shapes.get(name, ()))[1:] for name in (expert.up[0], expert.down)]
    # A byte of NVFP4 holds two inputs.
    fitting = [[(outputs, hidden // n), (hidden, expert.width // n)] for n in (1, 2)]
    plain, transposed = stored in fitting, [shape[::-1] for shape in stored] in fitting
    if plain == transposed:
        return expert
    return expert.replace(stacking=Stacking.OUTPUTS_FIRST if plain else Stacking.INPUTS_FIRST)
