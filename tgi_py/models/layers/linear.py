"""The linear layer, for every weight format."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import LoraBank, Matrix, Ops
from tgi_py.specs.projection import Projection


@dataclass(frozen=True, slots=True)
class SplitMatrix:
    """Matrices of different formats, whose outputs lie side by side."""

    parts: tuple[Matrix, ...]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def output_slices(matrix: Matrix, out: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
    """Each of the back end's matrices in `matrix`, with the columns of `out` that it writes."""
    if isinstance(matrix, SplitMatrix):
        widths = [part.outputs for part in matrix.parts]
        yield from zip(matrix.parts, out.split(widths, dim=1), strict=True)
    else:
        yield matrix, out


@dataclass(slots=True, eq=False)
class Linear:
    """out = x @ W.T + bias, plus the LoRA update of each token's adapter."""

    projection: Projection  # this shard's slice, under the checkpoint's own names
    matrix: Matrix  # dense or quantised: the back end knows which
    bank: LoraBank | None = None  # this layer's LoRA weights; set before any step is recorded

    def __call__(self, ops: Ops, batch: Batch, x: Tensor, out: Tensor) -> None:
        """x: [tokens, inputs on this shard]. out: [tokens, outputs on this shard]."""
        for matrix, columns in output_slices(self.matrix, out):
            ops.linear(x, matrix, columns)
        if batch.shape.adapters and self.bank is not None:
            ops.lora(x, self.bank, batch, out)
