"""Flash attention over the paged pool, for prefill and for decode.

A program takes one KV head, a tile of one row's queries, and a range of keys from the work list
(`splits`). The tile runs over (token, head of the group) pairs, so one `tl.dot` serves every head
that shares those keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams
from tgi_py.kernels.triton.cache import TritonKvCache, from_bytes
from tgi_py.kernels.triton.rows import row_groups
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.splits import (
    LOG2_E,
    LOWEST,
    Tiling,
    WorkList,
    first_visible,
    partial_index,
    read_work,
)
from tgi_py.kernels.triton.tiles import BLOCK_SIZE

# Shares of the keys for each multiprocessor: about twice the programs that it runs at once, so that
# those with a full share do not end long after the rest.
_SHORT_SHARES_PER_SM, _LONG_SHARES_PER_SM = 8, 2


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
            visible = key[None, :] <= last[:, None]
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


@triton.jit(do_not_specialize=["table_stride", "window"])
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
    work: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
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
    row, first_pair, start, end, part, slot = read_work(work)
    if row < 0:
        return
    kv_head = tl.program_id(1)
    first_token = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - first_token
    num_computed = tl.load(row_lengths + row) - count
    pages = block_table + tl.load(row_slots + row) * table_stride

    pair, d = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    valid = (token < count)[:, None] & (d < SIZE)
    q += first_token.to(tl.int64) * q_stride
    tile = tl.load(q + (token.to(tl.int64) * q_stride + head * SIZE)[:, None] + d, valid, other=0)
    if FORMAT is not None and tile.dtype == tl.bfloat16:
        tile = tile.to(tl.float16)  # the type that `from_bytes` gives
    last = num_computed + token
    if last_visible is not None:
        last = tl.load(last_visible + first_token + tl.minimum(token, count - 1))
    queries = (tile, num_computed + token, last, head, slopes)
    pool = (values, scales, pages, kv_head)
    total = tl.zeros([BLOCK_M], tl.float32)
    max_score = total + LOWEST
    if sinks is not None:  # a score of weight 1 whose value is 0, which the first part holds
        max_score = tl.where(part == 0, tl.load(sinks + head) / scale, max_score)
        total += tl.where(part == 0, 1.0, 0.0)
    state = (tl.zeros([BLOCK_M, BLOCK_D], tl.float32), max_score, total)

    if window is not None:
        latest = num_computed + tl.minimum((first_pair + BLOCK_M - 1) // GROUP, count - 1)
        shared = first_visible(latest, window, CHUNKED)  # no query's window starts later
        if CHUNKED:  # each query's window reaches back to the start of its chunk
            window = ((num_computed + token) % window + 1)[:, None]
    if not SHORT:
        # Every query of the tile sees the keys [unmasked, diagonal), so those need no mask.
        seen_by_all = num_computed + first_pair // GROUP if last_visible is None else tl.min(last)
        diagonal = tl.minimum(tl.maximum((seen_by_all + 1) // BLOCK_N * BLOCK_N, start), end)
        unmasked = start
        if window is not None:
            unmasked = tl.minimum(tl.maximum(tl.cdiv(shared, BLOCK_N) * BLOCK_N, start), diagonal)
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

    total = tl.maximum(total, 1e-30)  # a part may hold no key that a query sees
    result = sums * (1 / total)[:, None]
    if slot >= 0:
        partial = partial_index(slot, tl.arange(0, BLOCK_M), BLOCK_M)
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
        shares = runtime.num_sms * (_SHORT_SHARES_PER_SM if rows.short else _LONG_SHARES_PER_SM)
        mask = attention.window, attention.chunked, attention.sees_ahead
        work_list = WorkList(batch, Tiling(rows, tile, group, kv_heads, shares, *mask), size)
        _attend[work_list.grid](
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
            work_list.work,
            work_list.partials,
            work_list.partial_lse,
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
        work_list.merge(out)
