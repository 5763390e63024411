"""Undoes what a GGUF converter did to a tensor's order and values."""

import torch
from torch import Tensor

from tgi_py.store.formats.tensors import Reorder, Undo, ValueChange


def stored_positions(order: Reorder) -> Tensor:
    """For each of the model's rows or columns, where it is stored."""
    moved = torch.zeros((), dtype=torch.long)
    for size, stride in zip(order.shape, order.strides, strict=True):
        moved = moved[..., None] + stride * torch.arange(size)
    return torch.cat([torch.arange(order.start), order.start + moved.flatten()])


def original_values(stored: Tensor, undo: Undo) -> Tensor:
    """Dense rows, with their columns in order and their values as the model had them."""
    if undo.columns:
        stored = stored[:, stored_positions(undo.columns)]
    if undo.values is ValueChange.PLUS_ONE:
        return stored.float() - 1
    if undo.values is ValueChange.NEGATIVE_EXP:
        return stored.double().neg().log().float()
    return stored
