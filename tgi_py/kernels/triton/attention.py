"""Flash attention over the paged pool, for prefill and for decode.

A program takes one row and one KV head. Its tile of queries runs over (token, head of the
group) pairs, so one `tl.dot` serves every head that shares those keys. When short rows are too
few to fill the GPU, each one's context is split among programs, and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams
from tgi_py.kernels.triton.cache import PagedCache, from_bytes
from tgi_py.kernels.triton.rows import row_groups
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import BLOCK_SIZE

_MOST_SPLITS = 64
_LOG2_E = tl.constexpr(1.4426950408889634)
# Not -inf, which would give NaN when a query sees no key of its first tile.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _sweep(
    state: tl.tuple,
    queries: tl.tuple,
    pool: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Folds the keys [start, end) into the running softmax. Scores are kept unscaled."""
    sums, top, total = state
    q, position, head, slopes = queries
    values, scales, pages, kv_head = pool
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, q.shape[1])
    inside = n[:, None] * SIZE + d[None, :]
    if slopes is not None:
        slope = tl.load(slopes + head) / scale
    for first in range(start, end, BLOCK_N):
        page = tl.load(pages + first // PAGE).to(tl.int64)
        k_place = (page * (2 * KV_HEADS) + kv_head) * PAGE + tl.multiple_of(first % PAGE, BLOCK_N)
        v_place = k_place + KV_HEADS * PAGE
        key = first + n
        # What lies past the end may be NaN, which a weight of 0 would not remove.
        written = key < end if MASKED else n >= 0
        readable = written[:, None] & (d < SIZE)[None, :]
        k = tl.load(values + k_place * SIZE + inside, readable, other=0)
        v = tl.load(values + v_place * SIZE + inside, readable, other=0)
        if FORMAT is not None:
            k, v = from_bytes(k, FORMAT), from_bytes(v, FORMAT)

        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if FORMAT is not None:
            scores *= tl.load(scales + k_place + n, written, other=0)[None, :]
        if cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap / scale)
        behind = position[:, None] - key[None, :]
        if slopes is not None:
            scores -= slope[:, None] * behind
        if MASKED:
            visible = behind >= 0
            if window is not None:
                visible &= behind < window
            scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores * (scale * _LOG2_E) - (new_top * (scale * _LOG2_E))[:, None])
        decay = tl.exp2((top - new_top) * (scale * _LOG2_E))
        total = total * decay + tl.sum(weights, 1)
        if FORMAT is not None:
            weights *= tl.load(scales + v_place + n, written, other=0)[None, :]
        sums = sums * decay[:, None]
        sums = tl.dot(weights.to(q.dtype), v.to(q.dtype), sums, input_precision="ieee")
        top = new_top
    return sums, top, total


@triton.jit(do_not_specialize=["table_stride", "first_row", "row_tokens", "splits", "window"])
def _attend(
    q: tl.tensor,
    q_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    first_row: tl.tensor,
    row_tokens: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    SHORT: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The last tile has the most keys, so it goes first.
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M
    kv_head, split = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    row = first_row + tl.program_id(2)
    first_token = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - first_token
    before = tl.load(row_lengths + row) - count
    pages = block_table + tl.load(row_slots + row) * table_stride
    if first_pair >= count * GROUP:
        return

    pair, d = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    real = (token < count)[:, None] & (d < SIZE)
    q += first_token.to(tl.int64) * q_stride
    tile = tl.load(q + (token.to(tl.int64) * q_stride + head * SIZE)[:, None] + d, real, other=0)
    if FORMAT is not None and tile.dtype == tl.bfloat16:
        tile = tile.to(tl.float16)  # as the bytes widen to
    queries = (tile, before + token, head, slopes)
    pool = (values, scales, pages, kv_head)
    total = tl.zeros([BLOCK_M], tl.float32)
    state = (tl.zeros([BLOCK_M, BLOCK_D], tl.float32), total + _LOWEST, total)

    earliest = before + first_pair // GROUP
    end = before + tl.minimum((first_pair + BLOCK_M - 1) // GROUP + 1, count)
    start = 0
    if window is not None:
        start = tl.maximum(earliest - window + 1, 0) // BLOCK_N * BLOCK_N
    if SHORT:
        share = tl.cdiv(tl.cdiv(end - start, BLOCK_N), splits) * BLOCK_N
        start += split * share
        end = tl.minimum(start + share, end)
    else:
        # Every query of the tile sees the keys [clear, diagonal), so those need no mask.
        diagonal = (earliest + 1) // BLOCK_N * BLOCK_N
        clear = start
        if window is not None:
            clear = tl.minimum(tl.cdiv(tl.maximum(end - window, 0), BLOCK_N) * BLOCK_N, diagonal)
            state = _sweep(
                state, queries, pool, scale, cap, window, start, clear,
                True, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
            )  # fmt: skip
        state = _sweep(
            state, queries, pool, scale, cap, window, clear, diagonal,
            False, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
        )  # fmt: skip
        start = diagonal
    sums, top, total = _sweep(
        state, queries, pool, scale, cap, window, start, end,
        True, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that a query sees
    result = sums * (1 / total)[:, None]
    if SHORT and splits > 1:
        part = ((row * row_tokens + token) * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(parts + part[:, None] * SIZE + d, result, real)
        tl.store(part_weights + part, top * (scale * _LOG2_E) + tl.log2(total), token < count)
    else:
        places = (first_token + token).to(tl.int64) * out_stride + head * SIZE
        tl.store(out + places[:, None] + d, result, real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    part_weights: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_starts: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, token, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = tl.load(row_starts + row) + token
    if place >= tl.load(row_starts + row + 1):
        return
    split, d = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = ((row * tl.num_programs(1) + token) * tl.num_programs(0) + head) * splits + split
    logs = tl.load(part_weights + part, split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    real = (split < splits)[:, None] & (d < SIZE)[None, :]
    results = tl.load(parts + part[:, None] * SIZE + d[None, :], real, other=0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + place.to(tl.int64) * out_stride + head * SIZE + d, merged, d < SIZE)


def attend(
    runtime: TritonRuntime,
    q: Tensor,
    attention: AttentionParams,
    cache: PagedCache,
    batch: Batch,
    out: Tensor,
) -> None:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    group, padded_size = heads // kv_heads, max(16, triton.next_power_of_2(size))
    for rows in row_groups(batch.shape):
        tile = runtime.tiles.attention_tile(size, group, q.dtype, rows.short)
        tiles = triton.cdiv(rows.most_tokens * group, tile.rows)
        splits = runtime.splits(tiles * kv_heads * rows.number, _MOST_SPLITS if rows.short else 1)
        parts = part_weights = None
        if rows.short:
            count = rows.number * rows.most_tokens * heads * splits if splits > 1 else 1
            parts = torch.empty(count, size, device=q.device)
            part_weights = torch.empty(count, device=q.device)
        _attend[tiles, kv_heads * splits, rows.number](
            q,
            q.stride(0),
            out,
            out.stride(0),
            cache.values,
            cache.scales,
            batch.block_table,
            batch.block_table.stride(0),
            batch.row_starts,
            batch.row_slots,
            batch.row_lengths,
            rows.first,
            rows.most_tokens,
            parts,
            part_weights,
            splits,
            float(attention.scale),
            None if attention.cap is None else float(attention.cap),
            attention.window,
            attention.slopes,
            SHORT=rows.short,
            GROUP=group,
            KV_HEADS=kv_heads,
            SIZE=size,
            FORMAT=cache.format.name,
            PAGE=BLOCK_SIZE,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_D=padded_size,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            _merge[heads, rows.most_tokens, rows.number](
                parts,
                part_weights,
                splits,
                out,
                out.stride(0),
                batch.row_starts,
                SIZE=size,
                BLOCK_S=_MOST_SPLITS,
                BLOCK_D=padded_size,
            )
