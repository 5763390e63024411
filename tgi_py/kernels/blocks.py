"""Unpacks GGUF blocks with torch, on the device where they lie."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.operands import Blocks
from tgi_py.specs.block_formats import Field

_CHUNK_VALUES = 1 << 20  # dequantised at a time, so that the temporaries stay in cache


class BlockFields(NamedTuple):
    """A matrix's fields, each with a row for each output. See `specs.block_formats`."""

    codes: Tensor  # uint8 [outputs, width]
    scales: Tensor  # [outputs, blocks]: fp16, or bf16 for powers of two
    offsets: Tensor | None  # the same, negated if the format subtracts them
    subscales: Tensor | None  # int8 [outputs, groups], less their zero
    suboffsets: Tensor | None


@cache
def _locations(field: Field, count: int) -> list[Tensor]:
    """For each piece of a field, [4, count]: its byte, shift, mask, and place in the value."""
    values = [field(index) for index in range(count)]
    pieces = []
    for piece in range(max(map(len, values))):
        rows = [
            (*bits[piece][:2], (1 << bits[piece].width) - 1, sum(b.width for b in bits[:piece]))
            if piece < len(bits)
            else (0, 0, 0, 0)
            for bits in values
        ]
        pieces.append(torch.tensor(rows, dtype=torch.uint8).T)
    return pieces


def _read(blocks: Tensor, field: Field, count: int) -> Tensor:
    """uint8 [blocks, count], from uint8 [blocks, bytes]."""
    values = blocks.new_zeros(len(blocks), count)
    for piece in _locations(field, count):
        byte, shift, mask, position = piece.to(blocks.device)
        values |= (
            blocks.gather(1, byte.long().expand(len(blocks), -1)) >> shift & mask
        ) << position
    return values


def unpack(weight: Blocks) -> BlockFields:
    form, outputs = weight.format, len(weight.data)
    blocks = weight.data.reshape(-1, form.nbytes)

    def halves(at: int) -> Tensor:
        pairs = blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format)
        return pairs.view(torch.float16).view(outputs, -1)

    def by_group(field: Field) -> Tensor:
        return _read(blocks, field, form.size // form.group).view(torch.int8).view(outputs, -1)

    if form.exponent_scale:
        exponents = blocks[:, form.scale_at].to(torch.int16).view(outputs, -1)
        subnormals = 32 << exponents.clamp(max=1)
        scales = torch.where(exponents < 2, subnormals, (exponents - 1) << 7).view(torch.bfloat16)
    else:
        scales = halves(form.scale_at)
    offsets = None if form.offset_at is None else halves(form.offset_at)
    return BlockFields(
        _read(blocks, form.codes, form.size).view(outputs, -1),
        scales,
        -offsets if offsets is not None and form.suboffsets else offsets,
        by_group(form.subscales) - form.subscale_zero if form.subscales else None,
        by_group(form.suboffsets) if form.suboffsets else None,
    )


def _by_group(of_blocks: Tensor, factors: Tensor | None) -> Tensor:
    """fp32 [outputs, groups, 1]"""
    values = of_blocks.float()[..., None]
    if factors is not None:
        values = values * factors.view(*of_blocks.shape, -1)
    return values.flatten(1)[..., None]


def _stored_values(weight: Blocks) -> Tensor:
    form, fields = weight.format, unpack(weight)
    if form.table:
        values = torch.tensor(form.table, device=weight.data.device).float()[fields.codes.int()]
    else:
        values = fields.codes.view(torch.int8).float() - form.zero
    groups = values.view(len(values), -1, form.group)
    groups *= _by_group(fields.scales, fields.subscales)
    if fields.offsets is not None:
        groups += _by_group(fields.offsets, fields.suboffsets)
    return values


def dequantize_blocks(weight: Blocks) -> Tensor:
    """The weight as fp32 [outputs, inputs], with its columns in the inputs' order."""
    values = torch.empty(len(weight.data), weight.width, device=weight.data.device)
    rows = max(1, _CHUNK_VALUES // weight.width)
    for start in range(0, len(values), rows):
        chunk = Blocks(weight.format, weight.data[start : start + rows])
        values[start : start + rows] = _stored_values(chunk)
    if weight.columns is None:
        return values
    return values[:, weight.columns.argsort()[int((weight.columns < 0).sum()) :]]
