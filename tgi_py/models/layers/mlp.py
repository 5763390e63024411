"""The dense feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.linear import Linear
from tgi_py.specs.activation import Activation


@dataclass(frozen=True, slots=True)
class Mlp:
    """down(act(gate(x)) * up(x)) if it is gated, and otherwise down(act(up(x)))."""

    up_proj: Linear  # the fused gate|up, if gated. Column-parallel
    activation: Activation
    down_proj: Linear  # row-parallel, so its output is a partial sum

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        """x, out: [tokens, hidden]. The decoder layer sums `out` across shards."""
        ops, batch, buffers = step.ops, step.batch, step.buffers
        up = buffers.up[:, : self.up_proj.matrix.outputs]  # [tokens, inner], or 2 * inner if gated
        inner = buffers.inner[:, : len(self.down_proj.projection.columns)]  # [tokens, inner]

        self.up_proj(ops, batch, x, up)
        ops.activate(up, self.activation, inner)
        self.down_proj(ops, batch, inner, out)
