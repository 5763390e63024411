"""Mamba-2: linear attention whose queries are C, whose keys are B, and whose values are x."""

from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.kernels.recurrent import LinearAttentionParams, ScanState
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.conv import conv_params
from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.mamba2 import Mamba2Layout
from tgi_py.specs.layers.recurrence import shifted


class Mamba2Mixer:
    """out_proj(norm(silu(z) * scan(x, B, C, dt))), where x|B|C has passed a convolution."""

    def __init__(self, layout: Mamba2Layout, weights: LoadedWeights, layer: int) -> None:
        spec, groups = layout.spec, len(layout.groups)
        self.layer = layer
        self.in_proj = weights.linear(layout.zxbcdt)  # column-parallel: split by group
        self.conv = conv_params(layout.conv, weights)
        self.params = LinearAttentionParams(
            heads=len(layout.heads),
            key_heads=groups,
            key_size=spec.state_size,
            value_size=spec.head_size,
            rate=-weights.parameter(layout.a_log).exp(),
            step_bias=weights.parameter(layout.dt_bias),
            skip=weights.parameter(layout.skip),
            min_step=spec.step_limits[0],
            max_step=spec.step_limits[1],
        )
        self.norm = NormParams(weights.parameter(layout.norm).view(groups, -1), None, layout.eps)
        self.out_proj = weights.linear(layout.out)  # row-parallel
        # All the columns, unless other shards compute the same group.
        self.own = shifted(layout.out.columns, -layout.heads.start * spec.head_size)
        self.scratch: tuple[Scratch, ...] = (
            Scratch("up", layout.zxbcdt.outputs),
            Scratch("qkv", layout.conv.channels),
            Scratch("inner", len(layout.heads) * spec.head_size),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch, params = step.ops, step.batch, self.params
        ring, *scan = step.states[self.layer]
        projected, xbc, inner = step.scratch(self.scratch)
        state_width, width = params.key_heads * params.key_size, inner.shape[1]
        _, unmixed, dt = projected.split([width, xbc.shape[1], params.heads], dim=1)
        values, b, c = xbc.split([width, state_width, state_width], dim=1)
        y = unmixed[:, :width]  # free after the convolution, and beside its gate z

        self.in_proj(ops, batch, x, projected)
        ops.causal_conv(unmixed, self.conv, ring, batch, xbc)
        ops.linear_attention(c, b, values, dt, None, params, ScanState(*scan), batch, y)
        ops.activate(projected[:, : 2 * width], Activation.SILU, inner)
        ops.norm_heads(inner, self.norm)
        self.out_proj(ops, batch, inner[:, self.own.start : self.own.stop], out)
