"""Computes the angles of a rotary position embedding (RoPE) for each step."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.specs.positions import Rope
from tgi_py.specs.vision.spec import MRope


class Rotary:
    """One RoPE's frequency table, and its buffer of angles.

    The table has a row for each batch slot, because dynamic and longrope scaling give a request
    frequencies that depend on its prompt's length.
    """

    def __init__(
        self, rope: Rope, ops: Ops, tokens: int, slots: int, mrope: MRope | None = None
    ) -> None:
        self._rope = rope
        self._ops = ops
        self._frequencies = self._table_row(0).repeat(slots, 1).to(ops.device)
        self._axes = None
        if mrope:
            self._axes = torch.tensor(mrope.axes(rope.pairs), dtype=torch.int32).to(ops.device)
        self._angles = torch.empty(tokens, 2 * rope.pairs, dtype=torch.float32, device=ops.device)

    def admit(self, slot: int, prompt_length: int) -> None:
        """Sets a slot's frequencies for a new request, if they depend on the prompt's length."""
        if self._rope.fixed_until is not None:
            self._frequencies[slot].copy_(self._table_row(prompt_length), non_blocking=True)

    def angles(self, batch: Batch) -> Tensor:
        """cos|sin [tokens, 2 * pairs], computed once a step for all layers with this RoPE."""
        angles = self._angles[: batch.shape.tokens]
        self._ops.angles(self._frequencies, batch, angles, self._axes)
        return angles

    def _table_row(self, prompt_length: int) -> Tensor:
        """[pairs + 1]: the frequencies, and then the amplitude."""
        row = [*self._rope.frequencies(prompt_length), self._rope.amplitude]
        return torch.tensor(row, dtype=torch.float32, pin_memory=self._ops.device.type == "cuda")
