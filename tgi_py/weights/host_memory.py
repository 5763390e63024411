"""Allocates the short-lived tensors that weights are read into."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def empty_weight(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`, but from numpy, which asks for huge pages.

    Faulting in small pages takes several times as long as reading a cached file into them.
    """
    if not (num_bytes := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(num_bytes, np.uint8)).view(dtype).view(tuple(shape))
