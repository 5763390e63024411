"""Gemma 4's clipped linear layers, which clamp their input and output to stored bounds."""

from dataclasses import dataclass, field

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.linear import Linear
from tgi_py.specs.projection import Projection
from tgi_py.specs.vision.layout import clipped_modules


@dataclass(slots=True, eq=False)
class ClippedLinear(Linear):
    """clamp(clamp(x) @ W.T) for each module of a fused projection, side by side."""

    modules: list[tuple[Matrix, list[float]]] = field(default_factory=list)

    def __call__(self, ops: Ops, batch: Batch, x: Tensor, out: Tensor) -> None:
        parts = out.split([matrix.outputs for matrix, _ in self.modules], dim=1)
        for (matrix, bounds), part in zip(self.modules, parts, strict=True):
            ops.linear(x.clamp(*bounds[:2]), matrix, part)
            part.clamp_(*bounds[2:])


class ClippedWeights(LoadedWeights):
    """Builds every linear layer of a stack as a `ClippedLinear`."""

    def linear(self, projection: Projection) -> Linear:
        modules = [
            (self.matrix(module), [self.parameter(bound).item() for bound in bounds])
            for module, bounds in clipped_modules(projection)
        ]
        return ClippedLinear(projection, modules[0][0], modules=modules)
