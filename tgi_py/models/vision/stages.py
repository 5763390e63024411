"""Runs the stages of a patch embedding or a projector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.specs.activation import Activation
from tgi_py.specs.pieces import Piece
from tgi_py.specs.vision.stages import (
    Activate,
    Concatenate,
    Convolution,
    Dense,
    Norm,
    Pool,
    PoolAndStandardize,
    Stage,
)

_Function = Callable[[Tensor], Tensor]


class Stages:
    """A function from rows to new rows. It leaves its input as it is."""

    def __init__(self, stages: Sequence[Stage], loaded: Mapping[Piece, Any], ops: Ops) -> None:
        self._ops = ops
        self._functions = [self._build(each, [loaded[p] for p in each.weights]) for each in stages]
        self.cost, rows = 0.0, 1.0  # FLOPs for each row of the input
        for stage in stages:
            if isinstance(stage, Concatenate | Pool | PoolAndStandardize):
                rows /= stage.count
            elif isinstance(stage, Dense):
                self.cost += 2 * rows * stage.inputs * stage.outputs
            elif isinstance(stage, Convolution):
                self.cost += 2 * rows * stage.shape[0] * 3 * stage.shape[-1] ** 2

    def __call__(self, x: Tensor) -> Tensor:
        for function in self._functions:
            x = function(x)
        return x

    def _build(self, stage: Stage, weights: list[Any]) -> _Function:
        match stage:
            case Convolution():
                kernel, *bias = (each.cpu() for each in weights)
                if kernel.dim() == 5:
                    kernel = kernel.sum(2)  # the frames are copies of one image
                matrix = self._ops.pack(kernel.permute(0, 2, 3, 1).flatten(1), *bias)
                return lambda x: self._linear(x, matrix)
            case Dense():
                return lambda x: self._linear(x, weights[0])
            case Norm():
                ones = torch.ones(stage.width, device=self._ops.device)
                norm = weights[0] if weights else NormParams(ones, None, stage.eps)
                return lambda x: self._norm(x, norm)
            case Activate():
                return lambda x: self._activate(x, stage.activation)
            case Concatenate(by_channel=True):
                return lambda x: x.unflatten(0, (-1, stage.count)).mT.flatten(1)
            case Concatenate():
                return lambda x: x.reshape(len(x) // stage.count, -1)
            case Pool():
                return lambda x: self._mean(x, stage.count).to(x.dtype)
            case PoolAndStandardize():
                bias, scale = weights
                return lambda x: ((self._mean(x, stage.count) * stage.gain - bias) * scale).to(x)

    def _linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._ops.linear(x, matrix, out := x.new_empty(len(x), matrix.outputs))
        return out

    def _norm(self, x: Tensor, norm: NormParams) -> Tensor:
        self._ops.norm(x, norm, out := x.new_empty(x.shape))
        return out

    def _activate(self, x: Tensor, activation: Activation) -> Tensor:
        self._ops.activate(x, activation, out := x.new_empty(x.shape))
        return out

    def _mean(self, x: Tensor, count: int) -> Tensor:
        """Of each run of `count` rows, in fp32."""
        starts = torch.arange(0, len(x), count, dtype=torch.int32, device=x.device)
        out = x.new_empty(len(starts), x.shape[1], dtype=torch.float32)
        self._ops.pool(x, torch.stack([starts, starts + count], dim=1), out)
        return out
