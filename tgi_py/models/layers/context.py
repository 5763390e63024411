"""The state that all layers share during one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.buffers import Buffers


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """One step's kernels, batch and buffers."""

    ops: Ops
    batch: Batch
    buffers: Buffers  # with one row for each of this step's tokens
    angles: Sequence[Tensor]  # RoPE's cos|sin [tokens, rotary dim], for each of the model's ropes
    tensor_parallel: bool

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` in place across the tensor-parallel shards, if there are several."""
        if self.tensor_parallel:
            self.ops.all_reduce(x)
