"""What a back end may offer to make loading quicker: native quantisation, and saved matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from tgi_py.kernels.operands import Code

if TYPE_CHECKING:
    from tgi_py.kernels.ops import Matrix


class RowQuantizer(Protocol):
    """Quantises weights to the values that `weights.quantize` gives them in torch."""

    def takes(self, inputs: int, group: int) -> bool:
        """Whether it can quantise rows of this length, in groups of this size."""

    def __call__(
        self, rows: Tensor, code: Code, code_of_cell: Tensor | None, codes: Tensor, scales: Tensor
    ) -> None:
        """Fills `codes` and `scales`, whose shape gives the group size.

        For a table, `code_of_cell` has the code for each cell of a uniform grid over [-1, 1].
        """


class MatrixCodec(Protocol):
    """Takes packed matrices apart into host tensors, and puts them together again."""

    @property
    def layout(self) -> str:
        """Names all that the packed layout depends on, apart from this package's own code."""

    def flatten(self, matrix: object) -> tuple[bytes, list[Tensor]] | None:
        """A matrix's description and its tensors. None for anything but a packed matrix."""

    def allocate(self, tensors: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
        """Memory of these shapes and types, for the caller to fill and pass to `unflatten`."""

    def unflatten(self, description: bytes, tensors: Sequence[Tensor]) -> "Matrix": ...
