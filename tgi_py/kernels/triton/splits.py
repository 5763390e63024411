"""Attention's work list, which shares the keys evenly among programs, and the merge of its parts.

A tile of queries that has more keys than one program's share is split into parts, as in flash
decoding. The list is made on the device from the rows' lengths, so its grid is fixed by the step's
shape, and one long context among short ones is still spread over the GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.triton.rows import (
    LIST_BLOCK,
    RowGroup,
    count_at_most,
    once_per_pass,
    row_tiles,
)
from tgi_py.kernels.triton.tiles import TileConfig

LOG2_E = tl.constexpr(1.4426950408889634)
# The first maximum score. -inf would give NaN when a query sees no key of its first tile.
LOWEST = tl.constexpr(-1e30)
# The smallest share of keys. With less, writing and merging a part costs more than it saves.
_MIN_SHORT_KEYS, _MIN_LONG_KEYS = 128, 512
_MERGED_FLOATS = 4096  # that a program of the merge holds at a time
_WORK_FIELDS, _MERGE_FIELDS = tl.constexpr(6), tl.constexpr(4)


class Tiling(NamedTuple):
    """All that a layer's work list depends on, apart from the rows. Layers alike share one list."""

    rows: RowGroup
    tile: TileConfig  # its rows are (token, head) pairs
    group: int  # heads for each KV head
    kv_heads: int
    num_shares: int  # for all KV heads together
    window: int | None = None
    chunked: bool = False
    sees_ahead: bool = False


@triton.jit
def first_visible(position: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    return position - position % window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit
def _key_range(
    tile: tl.tensor, tiling: tl.tuple, rows: tl.tuple, CHUNKED: tl.constexpr
) -> tl.tuple:
    """These tiles' rows and first pairs, their keys [start, end), and how many steps those take."""
    tiles, num_tiles, tile_size, group, step = tiling
    row_starts, row_lengths, last_visible, window = rows
    row = tl.load(tiles + 2 * tile, tile < num_tiles, other=-1)
    used = row >= 0
    pair = tl.load(tiles + 2 * tile + 1, used, other=0)
    first_token = tl.load(row_starts + row, used, other=0)
    count = tl.load(row_starts + row + 1, used, other=0) - first_token
    num_computed = tl.load(row_lengths + row, used, other=0) - count
    last_token = tl.minimum((pair + tile_size - 1) // group, count - 1)
    start, end = tl.zeros_like(tile), num_computed + last_token + 1
    if window is not None:
        start = first_visible(num_computed + pair // group, window, CHUNKED) // step * step
    if last_visible is not None:
        end = tl.load(last_visible + first_token + last_token, used, other=-1) + 1
    return row, pair, start, end, tl.cdiv(end - start, step)


@triton.jit(
    do_not_specialize=[
        *("num_tiles", "tile_size", "group", "step", "window"),
        *("num_shares", "min_share", "num_merges"),
    ]
)
def _list_work(
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    tile_size: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    row_starts: tl.tensor,
    row_lengths: tl.tensor,
    last_visible: tl.tensor,
    window: tl.tensor,
    num_shares: tl.tensor,
    min_share: tl.tensor,
    work_ends: tl.tensor,
    work: tl.tensor,
    merges: tl.tensor,
    num_merges: tl.tensor,
    CHUNKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keys are counted in steps of the attention loop. Each part of a split tile gets a slot."""
    tiling = (tiles, num_tiles, tile_size, group, step)
    rows = (row_starts, row_lengths, last_visible, window)
    first_slots, i = work_ends + num_tiles, tl.arange(0, BLOCK)
    total = tl.zeros([], tl.int64)
    for first in range(0, num_tiles, BLOCK):
        total += tl.sum(_key_range(first + i, tiling, rows, CHUNKED)[4].to(tl.int64))
    share = tl.maximum(tl.cdiv(total, num_shares).to(tl.int32), min_share)

    listed, slots, merged = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, num_tiles, BLOCK):
        row, pair, start, end, steps = _key_range(first + i, tiling, rows, CHUNKED)
        parts = tl.cdiv(steps, share)
        is_split = parts > 1
        own_slots = tl.where(is_split, parts, 0)
        first_slot = slots + tl.cumsum(own_slots, 0) - own_slots
        tl.store(work_ends + first + i, listed + tl.cumsum(parts, 0), first + i < num_tiles)
        tl.store(first_slots + first + i, first_slot, first + i < num_tiles)
        entry = merges + (merged + tl.cumsum(is_split.to(tl.int32), 0) - 1) * _MERGE_FIELDS
        tl.store(entry, row, is_split)
        tl.store(entry + 1, pair, is_split)
        tl.store(entry + 2, first_slot, is_split)
        tl.store(entry + 3, parts, is_split)
        listed += tl.sum(parts)
        slots += tl.sum(own_slots)
        merged += tl.sum(is_split.to(tl.int32))
    for first in range(merged, num_merges, BLOCK):
        tl.store(merges + (first + i) * _MERGE_FIELDS, -1, first + i < num_merges)
    tl.debug_barrier()

    for first in range(0, num_tiles + num_shares, BLOCK):
        index = first + i
        tile = count_at_most(work_ends, num_tiles, index)
        row, pair, start, end, steps = _key_range(tile, tiling, rows, CHUNKED)
        used = row >= 0
        parts = tl.maximum(tl.cdiv(steps, share), 1)
        part = index - tl.load(work_ends + tile, used, other=0) + parts
        slot = tl.load(first_slots + tile, used, other=0) + part
        entry = work + index * _WORK_FIELDS
        tl.store(entry, row, index < num_tiles + num_shares)
        tl.store(entry + 1, pair, used)
        tl.store(entry + 2, start + steps * part // parts * step, used)
        tl.store(entry + 3, tl.minimum(start + steps * (part + 1) // parts * step, end), used)
        tl.store(entry + 4, part, used)
        tl.store(entry + 5, tl.where(parts > 1, slot, -1), used)


@triton.jit
def read_work(work: tl.tensor) -> tl.tuple:
    """This program's row or -1, first pair, keys [start, end), part, and slot or -1 if unsplit."""
    # A row's last tile has the most keys, so it goes first.
    entry = work + (tl.num_programs(0) - 1 - tl.program_id(0)) * _WORK_FIELDS
    row, pair = tl.load(entry), tl.load(entry + 1)
    return row, pair, tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)


@triton.jit
def partial_index(slot: tl.tensor, pair: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Where a part keeps the result for a pair of its tile. The grid's axis 1 is the KV head."""
    return (slot * tl.num_programs(1) + tl.program_id(1)) * BLOCK_M + pair


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_starts: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PAIRS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Combines the parts of a split tile by their log-sum-exp, as [PARTS, PAIRS, head size]."""
    entry = merges + tl.program_id(0) * _MERGE_FIELDS
    row = tl.load(entry)
    if row < 0:
        return
    first_pair, first_slot, parts = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    first_token = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - first_token
    num_pairs, d = tl.minimum(count * GROUP - first_pair, BLOCK_M), tl.arange(0, BLOCK_D)
    for first in range(tl.program_id(2) * PAIRS, num_pairs, tl.num_programs(2) * PAIRS):
        m = first + tl.arange(0, PAIRS)
        sums, total = tl.zeros([PAIRS, BLOCK_D], tl.float32), tl.zeros([PAIRS], tl.float32)
        max_lse = total + float("-inf")
        for first_part in range(0, parts, PARTS):
            part = first_part + tl.arange(0, PARTS)[:, None]
            at = partial_index(first_slot + part, tl.minimum(m, num_pairs - 1)[None, :], BLOCK_M)
            lse = tl.load(partial_lse + at, part < parts, other=float("-inf"))
            written = (part < parts)[:, :, None] & (d < SIZE)[None, None, :]
            results = tl.load(partials + at[:, :, None] * SIZE + d[None, None, :], written, other=0)
            new_max = tl.maximum(max_lse, tl.max(lse, 0))
            weights, rescale = tl.exp2(lse - new_max[None, :]), tl.exp2(max_lse - new_max)
            sums = sums * rescale[:, None] + tl.sum(results * weights[:, :, None], 0)
            total = total * rescale + tl.sum(weights, 0)
            max_lse = new_max
        token = (first_token + (first_pair + m) // GROUP).to(tl.int64)
        head = tl.program_id(1) * GROUP + (first_pair + m) % GROUP
        valid = (m < num_pairs)[:, None] & (d < SIZE)[None, :]
        offsets = (token * out_stride + head * SIZE)[:, None] + d[None, :]
        tl.store(out + offsets, sums / total[:, None], valid)


def _work_and_merges(batch: Batch, tiling: Tiling, num_shares: int) -> tuple[Tensor, Tensor]:
    """Rounding each tile's parts up adds at most one, and a split tile has more than a share."""
    rows, tile = tiling.rows, tiling.tile
    tiles = row_tiles(batch, rows, tile.rows, tiling.group)
    work = tiles.new_empty(len(tiles) + num_shares, _WORK_FIELDS.value)
    merges = tiles.new_empty(min(len(tiles), num_shares), _MERGE_FIELDS.value)
    _list_work[(1,)](
        *(tiles, len(tiles), tile.rows, tiling.group, tile.columns),
        *(batch.row_starts, batch.row_lengths),
        *(batch.last_visible if tiling.sees_ahead else None, tiling.window),
        *(num_shares, (_MIN_SHORT_KEYS if rows.short else _MIN_LONG_KEYS) // tile.columns),
        *(torch.empty_like(tiles), work, merges, len(merges)),
        CHUNKED=tiling.chunked,
        BLOCK=LIST_BLOCK,
    )
    return work, merges


class WorkList:
    """The programs of one attention launch, and buffers for the results of split tiles."""

    def __init__(self, batch: Batch, tiling: Tiling, head_size: int) -> None:
        self._batch, self._tiling, self._head_size = batch, tiling, head_size
        num_shares = max(1, tiling.num_shares // tiling.kv_heads)
        self.work, self._merges = once_per_pass(
            batch, tiling, lambda: _work_and_merges(batch, tiling, num_shares)
        )
        self.grid = len(self.work), tiling.kv_heads
        num_results = (num_shares + len(self._merges)) * tiling.kv_heads * tiling.tile.rows
        self.partials = torch.empty(num_results, head_size, device=self.work.device)
        self.partial_lse = torch.empty(num_results, device=self.work.device)

    def merge(self, out: Tensor) -> None:
        """Writes the split tiles to `out`. Attention wrote the others there itself."""
        tiling, tile_size = self._tiling, self._tiling.tile.rows
        padded_size = max(16, triton.next_power_of_2(self._head_size))
        # Decode has few pairs in many parts, and prefill the reverse.
        pairs = 1 if tiling.rows.short else min(16, _MERGED_FLOATS // padded_size)
        programs = min(tiling.group, tile_size) if tiling.rows.short else tile_size // pairs
        _merge[len(self._merges), tiling.kv_heads, programs](
            *(self._merges, self.partials, self.partial_lse),
            *(out, out.stride(0), self._batch.row_starts),
            GROUP=tiling.group,
            SIZE=self._head_size,
            BLOCK_M=tile_size,
            PAIRS=pairs,
            PARTS=min(32, _MERGED_FLOATS // (pairs * padded_size)),
            BLOCK_D=padded_size,
        )
