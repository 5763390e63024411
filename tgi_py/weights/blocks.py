"""Slices and fuses matrices of GGUF blocks. No block is decoded or changed."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tgi_py.kernels.operands import Blocks


def cut_columns(weight: Blocks, columns: range) -> Blocks:
    """The matrix for the given inputs alone: every block that holds one of them."""
    form = weight.format
    inputs = torch.arange(weight.width) if weight.columns is None else weight.columns
    wanted = (inputs >= columns.start) & (inputs < columns.stop)
    inputs = torch.where(wanted, inputs - columns.start, -1).view(-1, form.size)
    kept = (inputs >= 0).any(1)
    data, inputs = weight.data, inputs[kept].flatten()
    if not kept.all():
        data = data.unflatten(1, (-1, form.nbytes))[:, kept].flatten(1)
    in_order = torch.equal(inputs.long(), torch.arange(len(inputs)))
    return Blocks(form, data, None if in_order else inputs.int())


def stack_rows(parts: Sequence[Blocks]) -> Blocks:
    """Concatenates the rows of matrices that have one format and one order of columns."""
    if len(parts) == 1:
        return parts[0]
    return replace(parts[0], data=torch.cat([part.data for part in parts]))
