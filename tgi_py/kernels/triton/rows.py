"""A step's short (decode) and long (prefill) rows, which are launched apart, and their tiles.

A CUDA graph fixes each grid, while the rows change from replay to replay. So a grid is sized for
the most tiles that its shape can have, and a list on the device says which tile a program takes.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch, BatchShape

T = TypeVar("T")

LIST_BLOCK = 256  # entries that the one program that writes a list handles at a time


class RowGroup(NamedTuple):
    """Those of a step's rows that have `min_tokens` to `max_tokens` tokens."""

    max_rows: int
    min_tokens: int
    max_tokens: int

    @property
    def short(self) -> bool:
        return self.max_tokens <= SHORT_ROW


def all_rows(shape: BatchShape) -> RowGroup:
    return RowGroup(shape.rows, 1, max(shape.short_tokens, shape.long_tokens))


def row_groups(shape: BatchShape) -> Iterator[RowGroup]:
    """The short rows and the long ones, for kernels that have a variant for each."""
    if shape.short_rows and shape.short_tokens:
        yield RowGroup(shape.short_rows, 1, shape.short_tokens)
    if shape.long_tokens:
        # A graph for prefill takes any mix of rows, so only its tokens bound the long ones.
        max_rows = min(shape.rows - shape.short_rows or shape.rows, shape.tokens // (SHORT_ROW + 1))
        yield RowGroup(max_rows, SHORT_ROW + 1, shape.long_tokens)


def once_per_pass(batch: Batch, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave an earlier layer of this forward pass."""
    if batch.memo is None:
        return make()
    if key not in batch.memo:
        batch.memo[key] = make()
    result: T = batch.memo[key]
    return result


@triton.jit
def count_at_most(values: tl.tensor, length: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """For each of `limits`, how many of the ascending `values` do not exceed it."""
    counts, left = tl.zeros_like(limits), length + 1
    while left > 1:
        probe = counts + left // 2
        counts = tl.where(tl.load(values + probe - 1) <= limits, probe, counts)
        left -= left // 2
    return counts


@triton.jit(
    do_not_specialize=[
        *("row_starts", "num_rows", "min_tokens", "max_tokens"),
        *("per_token", "tile_size", "num_tiles"),
    ]
)
def _list_tiles(
    row_starts: tl.tensor,
    num_rows: tl.tensor,
    min_tokens: tl.tensor,
    max_tokens: tl.tensor,
    per_token: tl.tensor,
    tile_size: tl.tensor,
    tile_ends: tl.tensor,
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    total = tl.zeros([], tl.int32)
    for first in range(0, num_rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        count = tl.load(row_starts + row + 1, row < num_rows, other=0)
        count -= tl.load(row_starts + row, row < num_rows, other=0)
        is_in_group = (count >= min_tokens) & (count <= max_tokens)
        own = tl.where(is_in_group, tl.cdiv(count * per_token, tile_size), 0)
        tl.store(tile_ends + row, total + tl.cumsum(own, 0), row < num_rows)
        total += tl.sum(own)
    tl.debug_barrier()
    for first in range(0, num_tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        row = count_at_most(tile_ends, num_rows, tile)
        offset = (tile - tl.load(tile_ends + row - 1, row > 0, other=0)) * tile_size
        tl.store(tiles + 2 * tile, tl.where(tile < total, row, -1), tile < num_tiles)
        tl.store(tiles + 2 * tile + 1, offset, tile < num_tiles)


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    """An entry of `row_tiles`."""
    return tl.load(tiles + 2 * index), tl.load(tiles + 2 * index + 1)


def row_tiles(batch: Batch, rows: RowGroup, tile_size: int, per_token: int = 1) -> Tensor:
    """Cuts each of the group's rows, with `per_token` items for each token, into tiles of items.

    Returns int32 [the most tiles, 2]: each tile's row and its first item there, in order. The
    entries that are left over have row -1.
    """

    def make() -> Tensor:
        shape = batch.shape
        num_tiles = min(
            rows.max_rows * triton.cdiv(rows.max_tokens * per_token, tile_size),
            (shape.tokens * per_token + rows.max_rows * (tile_size - 1)) // tile_size,
        )
        tile_ends = batch.row_starts.new_empty(shape.rows)
        tiles = batch.row_starts.new_empty(num_tiles, 2)
        _list_tiles[(1,)](
            *(batch.row_starts, shape.rows, rows.min_tokens, rows.max_tokens, per_token, tile_size),
            *(tile_ends, tiles, num_tiles),
            BLOCK=LIST_BLOCK,
        )
        return tiles

    return once_per_pass(batch, (row_tiles, rows, tile_size, per_token), make)
