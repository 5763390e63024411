"""An id for each token of each batch slot, beside the token's own: its type, or its position."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops


class SlotTable:
    """It is written when a request is admitted, and read as the token history is."""

    def __init__(self, ops: Ops, slots: int, max_length: int) -> None:
        self._ops = ops
        self._ids = torch.zeros(slots, max_length, dtype=torch.int32, device=ops.device)

    def write(self, slot: int, ids: Sequence[int] | np.ndarray) -> None:
        staged = self._ops.runtime.staging(len(ids))
        staged.numpy()[:] = ids
        self._ids[slot, : len(ids)].copy_(staged, non_blocking=True)

    def read(self, batch: Batch, out: Tensor) -> None:
        self._ops.read_tokens(replace(batch, history=self._ids), out)
