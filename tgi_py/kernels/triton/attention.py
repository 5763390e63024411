"""Flash attention over the paged pool, for prefill and for decode.

A program takes one row and one KV head. Its tile of queries runs over (token, head of the
group) pairs, so one `tl.dot` serves every head that shares those keys. When decode rows are too
few to fill the GPU, each one's context is split among programs, and a second kernel merges them.
"""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams
from tgi_py.kernels.triton.cache import TritonKvCache, from_bytes
from tgi_py.kernels.triton.rows import row_groups
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.splits import LOG2_E, LOWEST, ContextSplits
from tgi_py.kernels.triton.tiles import BLOCK_SIZE


@triton.jit
def _first_visible(position: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    return position - position % window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit
def _attend_range(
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
    """Adds the keys [start, end) to the online softmax. Scores are kept unscaled."""
    sums, max_score, total = state
    q, position, last, head, slopes = queries
    values, scales, pages, kv_head = pool
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, q.shape[1])
    offsets = n[:, None] * SIZE + d[None, :]
    if slopes is not None:
        slope = tl.load(slopes + head) / scale
    for first in range(start, end, BLOCK_N):
        page = tl.load(pages + first // PAGE).to(tl.int64)
        k_index = (page * (2 * KV_HEADS) + kv_head) * PAGE + tl.multiple_of(first % PAGE, BLOCK_N)
        v_index = k_index + KV_HEADS * PAGE
        key = first + n
        # What lies past the end may be NaN, which a weight of 0 would not remove.
        written = key < end if MASKED else n >= 0
        readable = written[:, None] & (d < SIZE)[None, :]
        k = tl.load(values + k_index * SIZE + offsets, readable, other=0)
        v = tl.load(values + v_index * SIZE + offsets, readable, other=0)
        if FORMAT is not None:
            k, v = from_bytes(k, FORMAT), from_bytes(v, FORMAT)

        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if FORMAT is not None:
            scores *= tl.load(scales + k_index + n, written, other=0)[None, :]
        if cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap / scale)
        distance = position[:, None] - key[None, :]
        if slopes is not None:
            scores -= slope[:, None] * distance
        if MASKED:
            visible = distance >= 0 if last is None else key[None, :] <= last[:, None]
            if window is not None:
                visible &= distance < window
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores * (scale * LOG2_E) - (new_max * (scale * LOG2_E))[:, None])
        rescale = tl.exp2((max_score - new_max) * (scale * LOG2_E))
        total = total * rescale + tl.sum(weights, 1)
        if FORMAT is not None:
            weights *= tl.load(scales + v_index + n, written, other=0)[None, :]
        sums = sums * rescale[:, None]
        sums = tl.dot(weights.to(q.dtype), v.to(q.dtype), sums, input_precision="ieee")
        max_score = new_max
    return sums, max_score, total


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
    last_visible: tl.tensor,
    first_row: tl.tensor,
    row_tokens: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    CHUNKED: tl.constexpr,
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
    num_computed = tl.load(row_lengths + row) - count
    pages = block_table + tl.load(row_slots + row) * table_stride
    if first_pair >= count * GROUP:
        return

    pair, d = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    valid = (token < count)[:, None] & (d < SIZE)
    q += first_token.to(tl.int64) * q_stride
    tile = tl.load(q + (token.to(tl.int64) * q_stride + head * SIZE)[:, None] + d, valid, other=0)
    if FORMAT is not None and tile.dtype == tl.bfloat16:
        tile = tile.to(tl.float16)  # the type that `from_bytes` gives
    last = None
    if last_visible is not None:
        last = tl.load(last_visible + first_token + tl.minimum(token, count - 1))
    queries = (tile, num_computed + token, last, head, slopes)
    pool = (values, scales, pages, kv_head)
    total = tl.zeros([BLOCK_M], tl.float32)
    max_score = total + LOWEST
    if sinks is not None:  # a score of weight 1 whose value is 0, which the first split holds
        max_score = tl.where(split == 0, tl.load(sinks + head) / scale, max_score)
        total += tl.where(split == 0, 1.0, 0.0)
    state = (tl.zeros([BLOCK_M, BLOCK_D], tl.float32), max_score, total)

    earliest = num_computed + first_pair // GROUP
    end = num_computed + tl.minimum((first_pair + BLOCK_M - 1) // GROUP + 1, count)
    start = 0
    if window is not None:
        start = _first_visible(earliest, window, CHUNKED) // BLOCK_N * BLOCK_N
        shared = _first_visible(end - 1, window, CHUNKED)  # no query's window starts later
        if CHUNKED:  # each query's window reaches back to the start of its chunk
            window = ((num_computed + token) % window + 1)[:, None]
    seen_by_all = earliest
    if last_visible is not None:
        seen_by_all, end = tl.min(last), tl.max(last) + 1
    if SHORT:
        split_size = tl.cdiv(tl.cdiv(end - start, BLOCK_N), splits) * BLOCK_N
        start += split * split_size
        end = tl.minimum(start + split_size, end)
    else:
        # Every query of the tile sees the keys [unmasked, diagonal), so those need no mask.
        diagonal = (seen_by_all + 1) // BLOCK_N * BLOCK_N
        unmasked = start
        if window is not None:
            unmasked = tl.minimum(tl.cdiv(shared, BLOCK_N) * BLOCK_N, diagonal)
            state = _attend_range(
                state, queries, pool, scale, cap, window, start, unmasked,
                True, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
            )  # fmt: skip
        state = _attend_range(
            state, queries, pool, scale, cap, window, unmasked, diagonal,
            False, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
        )  # fmt: skip
        start = diagonal
    sums, max_score, total = _attend_range(
        state, queries, pool, scale, cap, window, start, end,
        True, KV_HEADS, SIZE, FORMAT, PAGE, BLOCK_N,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that a query sees
    result = sums * (1 / total)[:, None]
    if SHORT and splits > 1:
        partial = ((row * row_tokens + token) * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(partials + partial[:, None] * SIZE + d, result, valid)
        tl.store(
            partial_lse + partial, max_score * (scale * LOG2_E) + tl.log2(total), token < count
        )
    else:
        out_offsets = (first_token + token).to(tl.int64) * out_stride + head * SIZE
        tl.store(out + out_offsets[:, None] + d, result, valid)


def attend(
    runtime: TritonRuntime,
    q: Tensor,
    attention: AttentionParams,
    cache: TritonKvCache,
    batch: Batch,
    out: Tensor,
) -> None:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    group, padded_size = heads // kv_heads, max(16, triton.next_power_of_2(size))
    for rows in row_groups(batch.shape):
        tile = runtime.tiles.attention_tile(size, group, q.dtype, rows.short)
        tiles = triton.cdiv(rows.max_tokens * group, tile.rows)
        splits = ContextSplits(runtime, rows, tiles * kv_heads, heads, size)
        _attend[tiles, kv_heads * splits.count, rows.num_rows](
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
            batch.last_visible if attention.sees_ahead else None,
            rows.first,
            rows.max_tokens,
            splits.partials,
            splits.partial_lse,
            splits.count,
            float(attention.scale),
            None if attention.cap is None else float(attention.cap),
            attention.window,
            attention.slopes,
            attention.sinks,
            CHUNKED=attention.chunked,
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
        splits.merge(batch, out)
