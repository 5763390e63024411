"""A few rows of each kind of matrix that a model loads, kept on the host for the reference."""

import random
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tgi_py.kernels.operands import Weight
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.weights.raw_quantized import dequantize

_ROWS = 128
_EXPERT_ROWS = 16


def spread(size: int, most: int) -> Tensor:
    """At most so many sorted indices: both ends, and the rest at random to miss no tile's lane."""
    if size <= most:
        return torch.arange(size)
    return torch.tensor(
        [0, *sorted(random.Random(0).sample(range(1, size - 1), most - 2)), size - 1]
    )


@dataclass(frozen=True, slots=True, eq=False)
class MatrixSample:
    """A packed matrix or stack of experts, and some of its rows as the checkpoint has them."""

    packed: Matrix
    quantized: bool
    rows: Tensor  # which of them
    weights: Tensor  # fp32 [experts, rows, inputs], with one expert for a plain matrix
    bias: Tensor | None  # fp32 [rows]


class MatrixSamples:
    """Packs matrices for a back end, and samples the first of each shape and format."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._by_kind: dict[Hashable, MatrixSample] = {}
        self._by_matrix: dict[int, MatrixSample] = {}

    def find(self, matrix: object) -> MatrixSample | None:
        """The sample that stands for a packed matrix. None for any other object."""
        return self._by_matrix.get(id(matrix))

    def pack(self, weight: Weight, bias: Tensor | None, inputs: int) -> Matrix:
        packed = self._ops.pack(weight, bias)
        kind = (_format(weight), packed.outputs, inputs, bias is None)
        if kind not in self._by_kind:
            rows = spread(packed.outputs, _ROWS)
            self._by_kind[kind] = MatrixSample(
                packed,
                not isinstance(weight, Tensor),
                rows,
                _take(weight, rows, inputs)[None],
                None if bias is None else bias[rows].float(),
            )
        self._by_matrix[id(packed)] = self._by_kind[kind]
        return packed

    def pack_experts(self, weights: Iterable[Weight], count: int, shape: tuple[int, int]) -> Matrix:
        """`shape` is one expert's outputs and inputs."""
        rows, kind = spread(shape[0], _EXPERT_ROWS), None
        taken: list[Tensor] = []
        quantized = False

        def sampling() -> Iterator[Weight]:
            nonlocal kind, quantized
            for weight in weights:
                kind, quantized = (_format(weight), shape, count), not isinstance(weight, Tensor)
                if kind not in self._by_kind:
                    taken.append(_take(weight, rows, shape[1]))
                yield weight

        packed = self._ops.pack_experts(sampling(), count)
        if taken:
            self._by_kind[kind] = MatrixSample(packed, quantized, rows, torch.stack(taken), None)
        self._by_matrix[id(packed)] = self._by_kind[kind]
        return packed


def _format(weight: Weight) -> Hashable:
    if isinstance(weight, Tensor):
        return None
    optional = weight.zeros is None, weight.columns is None
    return weight.code, weight.group, weight.scales.dtype, optional


def _take(weight: Weight, rows: Tensor, inputs: int) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[rows].float()
    zeros = None if weight.zeros is None else weight.zeros[rows]
    few = replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=zeros)
    return dequantize(few, inputs)
