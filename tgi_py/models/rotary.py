"""A rotary embedding's table, with a row for each slot."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.specs.positions import Rope


class Rotary:
    def __init__(self, rope: Rope, ops: Ops, tokens: int, slots: int) -> None:
        self._rope = rope
        self._ops = ops
        self._frequencies = self._row(0).repeat(slots, 1).to(ops.device)
        self._angles = torch.empty(tokens, 2 * rope.pairs, dtype=torch.float32, device=ops.device)

    def admit(self, slot: int, prompt_length: int) -> None:
        if self._rope.fixed_until is not None:
            self._frequencies[slot].copy_(self._row(prompt_length), non_blocking=True)

    def angles(self, batch: Batch) -> Tensor:
        """Computed once a step, for all the layers that share this table."""
        angles = self._angles[: batch.shape.tokens]
        self._ops.angles(self._frequencies, batch, angles)
        return angles

    def _row(self, prompt_length: int) -> Tensor:
        row = [*self._rope.frequencies(prompt_length), self._rope.amplitude]
        return torch.tensor(row, dtype=torch.float32, pin_memory=self._ops.device.type == "cuda")
