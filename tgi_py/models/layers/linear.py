"""The linear layer, for every weight format."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import LoraBank, Matrix, Ops
from tgi_py.specs.projection import Projection


@dataclass(slots=True, eq=False)
class Linear:
    """out = x @ W.T + bias, plus the LoRA update of each token's adapter."""

    projection: Projection  # this shard's slice, under the checkpoint's own names
    matrix: Matrix  # dense or quantised: the back end knows which
    bank: LoraBank | None = None  # this layer's LoRA weights; set before any step is recorded

    def __call__(self, ops: Ops, batch: Batch, x: Tensor, out: Tensor) -> None:
        """x: [tokens, inputs on this shard]. out: [tokens, outputs on this shard]."""
        ops.linear(x, self.matrix, out)
        if batch.shape.adapters and self.bank is not None:
            ops.lora(x, self.bank, batch, out)
