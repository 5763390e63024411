"""The gated delta rule (Gated DeltaNet): linear attention that corrects what its state recalls."""

from torch import Tensor

from tgi_py.kernels.recurrent import LinearAttentionParams, ScanState
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.conv import conv_params
from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.delta_rule import DeltaRuleLayout


class DeltaRuleMixer:
    """out_proj(silu(z) * norm(delta_rule(q, k, v))), where q|k|v has passed a convolution."""

    def __init__(self, layout: DeltaRuleLayout, weights: LoadedWeights, layer: int) -> None:
        self.layer = layer
        self.zqkv_proj = weights.linear(layout.zqkv)  # column-parallel: split by head
        self.ba_proj = weights.linear(layout.ba)
        self.conv = conv_params(layout.conv, weights)
        self.params = LinearAttentionParams(
            heads=len(layout.heads),
            key_heads=len(layout.key_heads),
            key_size=layout.spec.key_size,
            value_size=layout.spec.value_size,
            rate=-weights.parameter(layout.a_log).exp(),
            step_bias=weights.parameter(layout.dt_bias),
        )
        self.norm = weights.norm(layout.norm)
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.scratch: tuple[Scratch, ...] = (
            Scratch("up", layout.zqkv.outputs),
            Scratch("time_steps", layout.ba.outputs),
            Scratch("qkv", layout.conv.channels),
            Scratch("inner", len(layout.out.columns)),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch, params = step.ops, step.batch, self.params
        ring, *scan = step.states[self.layer]
        zqkv, ba, qkv, inner = step.scratch(self.scratch)
        key_width, width = params.key_heads * params.key_size, inner.shape[1]
        (q, k, v), (b, a) = qkv.split([key_width, key_width, width], dim=1), ba.chunk(2, dim=1)
        y = zqkv[:, width : 2 * width]  # free after the convolution, and beside its gate z

        self.zqkv_proj(ops, batch, x, zqkv)
        self.ba_proj(ops, batch, x, ba)
        ops.causal_conv(zqkv[:, width:], self.conv, ring, batch, qkv)
        ops.linear_attention(q, k, v, a, b, params, ScanState(*scan), batch, y)
        ops.norm_heads(y, self.norm)
        ops.activate(zqkv[:, : 2 * width], Activation.SILU, inner)
        self.out_proj(ops, batch, inner, out)
