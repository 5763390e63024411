"""The static buffers that every step writes into."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.ops import Ops


class Scratch(NamedTuple):
    """A [tokens, width] buffer that a layer needs while it runs. Equal names share storage."""

    name: str
    width: int
    dtype: torch.dtype | None = None  # None is the type of the activations


class Buffers:
    """Storage for every `Scratch` of a model, each as wide as its widest user needs.

    It is allocated once, for the largest step, so that recorded steps keep valid addresses.
    """

    def __init__(self, ops: Ops, tokens: int, needs: Iterable[Scratch]) -> None:
        widths: dict[tuple[str, torch.dtype | None], int] = {}
        for name, width, dtype in needs:
            widths[name, dtype] = max(width, widths.get((name, dtype), 0))
        self._storage = {
            (name, dtype): torch.empty(tokens * width, dtype=dtype or ops.dtype, device=ops.device)
            for (name, dtype), width in widths.items()
        }

    def view(self, scratch: Scratch, tokens: int) -> Tensor:
        """A contiguous [tokens, width] tensor, whose contents are whatever its last user left."""
        name, width, dtype = scratch
        return self._storage[name, dtype][: tokens * width].view(tokens, width)
