"""A few rows of each kind of matrix that a model loads, kept on the host for the reference."""

import random
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tgi_py.kernels.operands import Blocks, Weight
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.weights.raw_quantized import dequantize

_ROWS = 128
_EXPERT_ROWS = 16


def sample_indices(size: int, max_count: int) -> Tensor:
    """Up to `max_count` sorted indices below `size`.

    Both ends are included. The rest are random, since a fixed stride could miss lanes of a tile.
    """
    if size <= max_count:
        return torch.arange(size)
    return torch.tensor(
        [0, *sorted(random.Random(0).sample(range(1, size - 1), max_count - 2)), size - 1]
    )


@dataclass(frozen=True, slots=True, eq=False)
class MatrixSample:
    """A packed matrix or stack of experts, and some of its rows as the checkpoint has them."""

    packed: Matrix
    quantized: bool
    rows: Tensor  # the indices of the sampled rows
    weights: Tensor  # fp32 [experts, rows, inputs], with one expert for a plain matrix
    bias: Tensor | None  # fp32 [rows], or [experts, rows]


class MatrixSamples:
    """Packs matrices for a back end, and samples the first of each shape and format."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._by_kind: dict[Hashable, MatrixSample] = {}
        self._by_matrix: dict[int, MatrixSample] = {}

    def find(self, matrix: object) -> MatrixSample | None:
        """The sample for a packed matrix of this kind. None for any other object."""
        return self._by_matrix.get(id(matrix))

    def pack(self, weight: Weight, bias: Tensor | None, inputs: int) -> Matrix:
        """As `Ops.pack`, and samples the matrix if it is the first of its kind."""
        packed = self._ops.pack(weight, bias)
        kind = (_format(weight), packed.outputs, inputs, bias is None)
        if kind not in self._by_kind:
            rows = sample_indices(packed.outputs, _ROWS)
            self._by_kind[kind] = MatrixSample(
                packed,
                not isinstance(weight, Tensor),
                rows,
                _dequantized_rows(weight, rows, inputs)[None],
                None if bias is None else bias[rows].float(),
            )
        self._by_matrix[id(packed)] = self._by_kind[kind]
        return packed

    def pack_experts(
        self, weights: Iterable[Weight], count: int, shape: tuple[int, int], bias: Tensor | None
    ) -> Matrix:
        """As `Ops.pack_experts`, with sampling. `shape` is one expert's outputs and inputs."""
        rows, kind = sample_indices(shape[0], _EXPERT_ROWS), None
        sampled_rows: list[Tensor] = []
        quantized = False

        def sampling() -> Iterator[Weight]:
            nonlocal kind, quantized
            for weight in weights:
                kind = _format(weight), shape, count, bias is None
                quantized = not isinstance(weight, Tensor)
                if kind not in self._by_kind:
                    sampled_rows.append(_dequantized_rows(weight, rows, shape[1]))
                yield weight

        packed = self._ops.pack_experts(sampling(), count, bias)
        if sampled_rows:
            self._by_kind[kind] = MatrixSample(
                packed,
                quantized,
                rows,
                torch.stack(sampled_rows),
                None if bias is None else bias[:, rows],
            )
        self._by_matrix[id(packed)] = self._by_kind[kind]
        return packed

    def pack_heads(self, weights: Tensor) -> Matrix:
        """As `Ops.pack_heads`, and samples the stack if it is the first of its shape."""
        packed, kind = self._ops.pack_heads(weights), ("heads", weights.shape)
        if kind not in self._by_kind:
            rows = sample_indices(weights.shape[1], _EXPERT_ROWS)
            self._by_kind[kind] = MatrixSample(packed, False, rows, weights[:, rows].float(), None)
        self._by_matrix[id(packed)] = self._by_kind[kind]
        return packed


def _format(weight: Weight) -> Hashable:
    if isinstance(weight, Tensor):
        return None
    if isinstance(weight, Blocks):
        return weight.format, weight.width, weight.columns is None
    optional = weight.zeros is None, weight.columns is None
    return weight.code, weight.group, weight.scales.dtype, optional


def _dequantized_rows(weight: Weight, rows: Tensor, inputs: int) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[rows].float()
    if isinstance(weight, Blocks):
        return dequantize(replace(weight, data=weight.data[rows]), inputs)
    zeros = None if weight.zeros is None else weight.zeros[rows]
    sampled = replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=zeros)
    return dequantize(sampled, inputs)
