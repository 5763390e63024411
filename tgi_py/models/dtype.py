"""The type that a checkpoint's weights have."""

import math
from collections import Counter

import torch

from tgi_py.weights.checkpoint import Checkpoint


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """That of most of its 16- and 32-bit floats: config.json is often wrong about it."""
    counts: Counter[torch.dtype] = Counter()
    for name in checkpoint.names:
        if (dtype := checkpoint.dtype(name)) in (torch.float16, torch.bfloat16, torch.float32):
            counts[dtype] += math.prod(checkpoint.shape(name))
    return max(counts, key=counts.__getitem__, default=None)
