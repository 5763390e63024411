"""Copies between host and device that never wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tgi_py.kernels.ops import Ops


def upload(ops: Ops, values: ArrayLike, out: Tensor | None = None) -> Tensor:
    """int32 values to the device. torch keeps the staging buffer until the copy is done."""
    array = np.asarray(values, dtype=np.int32)
    staged = ops.staging(array.size).view(array.shape)
    staged.numpy()[...] = array
    if out is None:
        return staged.to(ops.device, non_blocking=True)
    return out.copy_(staged, non_blocking=True)


def upload_floats(ops: Ops, values: ArrayLike) -> Tensor:
    return upload(ops, np.asarray(values, dtype=np.float32).view(np.int32)).view(torch.float32)


def download(ops: Ops, tensor: Tensor) -> Tensor:
    """A host copy of an int32 or fp32 tensor, to be read after the next fence."""
    staged = ops.staging(tensor.numel()).view(tensor.dtype).view(tensor.shape)
    return staged.copy_(tensor, non_blocking=True)
