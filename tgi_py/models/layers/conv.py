"""The causal convolution that every recurrent mixer has, and the mixer that is little else."""

from torch import Tensor

from tgi_py.kernels.recurrent import ConvParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layers.recurrence import ConvLayout
from tgi_py.specs.layers.short_conv import ShortConvLayout


def conv_params(layout: ConvLayout, weights: LoadedWeights, gated: bool = False) -> ConvParams:
    weight = weights.parameter(layout.weight)[:, 0].T.contiguous()
    return ConvParams(weight, weights.parameter(layout.bias) if layout.bias else None, gated)


class ShortConvMixer:
    """out_proj(C * conv(B * x)), where B|C|x = in_proj(input)."""

    def __init__(self, layout: ShortConvLayout, weights: LoadedWeights, layer: int) -> None:
        self.layer = layer
        self.in_proj = weights.linear(layout.bcx)  # column-parallel: split by channel
        self.conv = conv_params(layout.conv, weights, gated=True)
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.scratch: tuple[Scratch, ...] = (
            Scratch("up", layout.bcx.outputs),
            Scratch("inner", layout.conv.channels),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch, (ring,) = step.ops, step.batch, step.states[self.layer]
        bcx, inner = step.scratch(self.scratch)

        self.in_proj(ops, batch, x, bcx)
        ops.causal_conv(bcx, self.conv, ring, batch, inner)
        self.out_proj(ops, batch, inner, out)
