"""Mamba: a selective state-space scan over each channel."""

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.kernels.recurrent import ScanState, SelectiveScanParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.conv import conv_params
from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.mamba import MambaLayout


class MambaMixer:
    """out_proj(silu(z) * scan(x, dt, B, C)). x has passed a convolution, and gives dt, B and C."""

    def __init__(self, layout: MambaLayout, weights: LoadedWeights, layer: int) -> None:
        spec, eps = layout.spec, layout.spec.selection_eps
        self.layer = layer
        self.in_proj = weights.linear(layout.zx)  # column-parallel: split by channel
        self.conv = conv_params(layout.conv, weights)
        self.x_proj = weights.linear(layout.selection)  # row-parallel
        self.widths = [spec.step_rank, spec.state_size, spec.state_size]
        self.selection_norms = [
            NormParams(torch.ones(width, device=weights.device), None, eps)
            for width in self.widths
            if eps
        ]
        self.dt_proj = weights.linear(layout.step)
        rate = -weights.parameter(layout.a_log).exp().T.contiguous()
        self.params = SelectiveScanParams(rate, weights.parameter(layout.skip))
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.scratch: tuple[Scratch, ...] = (
            Scratch("up", layout.zx.outputs),
            Scratch("inner", layout.conv.channels),
            Scratch("qkv", layout.selection.outputs),
            Scratch("time_steps", layout.conv.channels),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch = step.ops, step.batch
        ring, *scan = step.states[self.layer]
        zx, inner, selection, dt = step.scratch(self.scratch)
        low_rank, b, c = selection.split(self.widths, dim=1)
        y = zx[:, inner.shape[1] :]  # x until the convolution, and then free

        self.in_proj(ops, batch, x, zx)
        ops.causal_conv(y, self.conv, ring, batch, inner)
        self.x_proj(ops, batch, inner, selection)
        step.all_reduce(selection)
        for part, norm in zip((low_rank, b, c), self.selection_norms, strict=False):
            ops.norm(part, norm, part)
        self.dt_proj(ops, batch, low_rank, dt)
        ops.selective_scan(inner, dt, b, c, self.params, ScanState(*scan), batch, y)
        ops.activate(zx, Activation.SILU, inner)
        self.out_proj(ops, batch, inner, out)
