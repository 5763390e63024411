"""The dense feed-forward layer."""

from torch import Tensor

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layers.mlp import MlpLayout


class DenseMlp:
    """down(act(gate(x)) * up(x)) if it is gated, and otherwise down(act(up(x)))."""

    def __init__(self, layout: MlpLayout, weights: LoadedWeights, layer: int) -> None:
        self.up_proj = weights.linear(layout.up)  # the fused gate|up, if gated. Column-parallel
        self.activation, self.limit = layout.spec.activation, layout.spec.limit
        self.down_proj = weights.linear(layout.down)  # row-parallel
        self.scratch: tuple[Scratch, ...] = (
            Scratch("up", layout.up.outputs),
            Scratch("inner", len(layout.down.columns)),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch = step.ops, step.batch
        up, inner = step.scratch(self.scratch)

        self.up_proj(ops, batch, x, up)
        ops.activate(up, self.activation, inner, self.limit)
        self.down_proj(ops, batch, inner, out)
