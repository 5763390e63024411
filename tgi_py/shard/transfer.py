"""Non-blocking copies between host and device, through pinned staging buffers."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tgi_py.kernels.runtime import Runtime

# How many staging buffers of each size are pinned ahead of time: as many as fit in
# `_WORDS_PER_SIZE`, within these bounds. The minimum is for the two steps that can be in flight.
_MIN_BUFFERS, _MAX_BUFFERS = 2, 32
_WORDS_PER_SIZE = 1 << 20


def reserve_staging(runtime: Runtime, max_words: int) -> None:
    """Fills torch's pool of pinned memory, so that a request does not wait for cudaHostAlloc.

    The pool keeps freed buffers by their size, rounded up to a power of two. Each graph capture
    empties it, so this comes after the last one.
    """
    for power in range((max_words - 1).bit_length() + 1):
        num_buffers = min(max(_WORDS_PER_SIZE >> power, _MIN_BUFFERS), _MAX_BUFFERS)
        # They must all be alive at once, or the pool would hand out the same one each time.
        buffers = [runtime.staging(1 << power) for _ in range(num_buffers)]
        del buffers


def upload(runtime: Runtime, values: ArrayLike, out: Tensor | None = None) -> Tensor:
    """Copies values to the device as int32. torch keeps the staging buffer until that is done."""
    array = np.asarray(values, dtype=np.int32)
    staged = runtime.staging(array.size).view(array.shape)
    staged.numpy()[...] = array
    if out is None:
        return staged.to(runtime.device, non_blocking=True)
    return out.copy_(staged, non_blocking=True)


def upload_floats(runtime: Runtime, values: ArrayLike) -> Tensor:
    return upload(runtime, np.asarray(values, dtype=np.float32).view(np.int32)).view(torch.float32)


def download(runtime: Runtime, tensor: Tensor) -> Tensor:
    """A host copy of an int32 or fp32 tensor. It is valid once a later event has completed."""
    staged = runtime.staging(tensor.numel()).view(tensor.dtype).view(tensor.shape)
    return staged.copy_(tensor, non_blocking=True)
