"""Copies between host and device that never wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tgi_py.kernels.ops import Ops

# How many staging buffers of each size are pinned ahead of time: `_MOST_BUFFERS` of the small
# sizes, and of the large ones as many as fit in `_WORDS_EACH_SIZE`. Two steps can be in flight.
_LEAST_BUFFERS, _MOST_BUFFERS = 2, 32
_WORDS_EACH_SIZE = 1 << 20


def reserve_staging(ops: Ops, most_words: int) -> None:
    """Fills torch's pool of pinned memory, so that a request does not wait for cudaHostAlloc.

    The pool keeps freed buffers by their size, rounded up to a power of two. Each graph capture
    empties it, so this comes after the last one.
    """
    for power in range((most_words - 1).bit_length() + 1):
        count = min(max(_WORDS_EACH_SIZE >> power, _LEAST_BUFFERS), _MOST_BUFFERS)
        # All at once, or one is reused.
        buffers = [ops.runtime.staging(1 << power) for _ in range(count)]
        del buffers


def upload(ops: Ops, values: ArrayLike, out: Tensor | None = None) -> Tensor:
    """int32 values to the device. torch keeps the staging buffer until the copy is done."""
    array = np.asarray(values, dtype=np.int32)
    staged = ops.runtime.staging(array.size).view(array.shape)
    staged.numpy()[...] = array
    if out is None:
        return staged.to(ops.device, non_blocking=True)
    return out.copy_(staged, non_blocking=True)


def upload_floats(ops: Ops, values: ArrayLike) -> Tensor:
    return upload(ops, np.asarray(values, dtype=np.float32).view(np.int32)).view(torch.float32)


def download(ops: Ops, tensor: Tensor) -> Tensor:
    """A host copy of an int32 or fp32 tensor, to be read after the next event."""
    staged = ops.runtime.staging(tensor.numel()).view(tensor.dtype).view(tensor.shape)
    return staged.copy_(tensor, non_blocking=True)
