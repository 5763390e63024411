"""The one linear layer."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import LoraBank, Matrix, Ops
from tgi_py.specs.projection import Projection


@dataclass(slots=True, eq=False)
class Linear:
    projection: Projection  # this shard's slice, under the checkpoint's own names
    matrix: Matrix  # dense or quantised: the back end knows which
    bank: LoraBank | None = None  # set once, before any step is recorded

    def __call__(self, ops: Ops, batch: Batch, x: Tensor, out: Tensor) -> None:
        ops.linear(x, self.matrix, out)
        if batch.shape.adapters and self.bank is not None:
            ops.lora(x, self.bank, batch, out)
