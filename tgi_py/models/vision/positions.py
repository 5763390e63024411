"""A patch's position: as a learned embedding, and as the angles of a 2-D RoPE."""

import math

import torch
from torch import Tensor

from tgi_py.models.vision.grid import PatchGrid
from tgi_py.specs.vision.spec import AxialRope, PositionTable, VisionTransformer


def learned_positions(
    table: Tensor, kind: PositionTable, grid: PatchGrid, tokens: Tensor
) -> Tensor:
    """fp32 [len(tokens), hidden], for tokens that are numbered within their tile."""
    if kind is PositionTable.FIXED:
        return table[grid.raster[tokens]]
    rows, columns = grid.rows[tokens], grid.columns[tokens]
    if kind is PositionTable.AXES_FIRST:
        return table[0, columns] + table[1, rows]
    if kind is PositionTable.AXES_SECOND:
        return table[columns, 0] + table[rows, 1]
    side = math.isqrt(len(table))
    square = table.view(side, side, -1)
    top, bottom, down = _neighbours(rows, grid.shape[0], side)
    left, right, across = _neighbours(columns, grid.shape[1], side)
    upper, lower = (
        square[row, left].lerp_(square[row, right], across.to(table.device))
        for row in (top, bottom)
    )
    return upper.lerp_(lower, down.to(table.device))


def _neighbours(index: Tensor, size: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The table's entries on each side of a point, corners aligned, and the latter's weight."""
    point = index.float() * (side - 1) / max(size - 1, 1)
    before = point.long()
    return before, (before + 1).clamp(max=side - 1), (point - before)[:, None]


def rope_angles(tower: VisionTransformer, grid: PatchGrid, tokens: Tensor) -> Tensor:
    """fp32 cos|sin [len(tokens), head size]."""
    pairs = tower.attention.head_size // 2
    frequencies = tower.theta ** -(torch.arange(pairs) / pairs)
    first, second = grid.rows[tokens, None], grid.columns[tokens, None]
    if tower.rope is AxialRope.SPLIT_HEAD:
        first, second = second, first
    offset = int(tower.rope is AxialRope.ALTERNATE_FREQUENCIES)
    angles = torch.cat([first * frequencies[::2], second * frequencies[offset::2]], dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
