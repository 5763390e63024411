"""Takes a `CpuMatrix` apart and puts it together, for the cache of packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from msgspec import msgpack
from torch import Tensor

from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import linear
from tgi_py.kernels.cpu.native.tiles import MatrixArgs
from tgi_py.kernels.cpu.storage import CpuMatrix
from tgi_py.kernels.cpu.target import CpuTarget

_TENSOR = "tensor"  # in a description, it stands for the next of the tensors
_OTHER_FIELDS = [f.name for f in fields(CpuMatrix) if f.name not in ("unit", "library", "panels")]


@dataclass(frozen=True, slots=True)
class CpuMatrixCodec:
    """The CPU's `MatrixCodec`."""

    target: CpuTarget
    uses_words: bool  # whether inputs may be rounded to 16-bit integers

    @property
    def layout(self) -> str:
        return repr((self.target, self.uses_words))

    def flatten(self, matrix: object) -> tuple[bytes, list[Tensor]] | None:
        if not isinstance(matrix, CpuMatrix) or matrix.unit.modules != (linear,):
            return None
        unit, values = matrix.unit, [*matrix.panels, *(getattr(matrix, f) for f in _OTHER_FIELDS)]
        scalars = [_TENSOR if isinstance(value, Tensor) else value for value in values]
        description = msgpack.encode((unit.name, unit.kind, unit.method, scalars))
        return description, [value for value in values if isinstance(value, Tensor)]

    def allocate(self, tensors: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
        arena = Arena()  # of its own, so that the memory is freed if the file proves damaged
        return [arena.zeros(shape, dtype) for shape, dtype in tensors]

    def unflatten(self, description: bytes, tensors: Sequence[Tensor]) -> CpuMatrix:
        name, kind, method, scalars = msgpack.decode(description)
        unit, rest = CompilationUnit(name, (linear,), kind, method), iter(tensors)
        values: list[Any] = [next(rest) if value == _TENSOR else value for value in scalars]
        num_args = len(MatrixArgs._fields)
        others = dict(zip(_OTHER_FIELDS, values[num_args:], strict=True))
        return CpuMatrix(unit, load(unit, self.target), MatrixArgs(*values[:num_args]), **others)
