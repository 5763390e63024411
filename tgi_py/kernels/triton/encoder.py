"""Flash attention over ragged segments with no cache, RoPE in place, and pooling."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.encoder import BidirectionalParams, EncoderOps, Segments
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.splits import LOG2_E, LOWEST

_POOL_TOKENS, _POOL_COLUMNS = 16, 128  # in a tile


@triton.jit
def _attend_keys(
    state: tl.tuple,
    queries: tl.tuple,
    kv: tl.tuple,
    layer: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Adds a segment's keys [start, end) to the online softmax, whose scores are in base 2."""
    sums, max_score, total = state
    q, position = queries
    keys, values, stride = kv
    scale, cap, radius, bias, reach = layer
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, q.shape[1])[None, :]
    offsets = n[:, None] * stride + d
    for first in range(start, end, BLOCK_N):
        key = first + n
        # What lies past the end may be NaN, which a weight of 0 would not remove.
        written = key < end if MASKED else n >= 0
        readable, base = written[:, None] & (d < SIZE), tl.cast(first, tl.int64) * stride
        k = tl.load(keys + base + offsets, readable, other=0)
        v = tl.load(values + base + offsets, readable, other=0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        distance = key[None, :] - position[:, None]
        if bias is not None:
            scores += tl.load(bias + tl.minimum(tl.maximum(distance, -reach), reach)) * LOG2_E
        if MASKED:
            visible = written[None, :]
            if radius is not None:
                visible = visible & (tl.abs(distance) <= radius)
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        total = total * rescale + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), v, sums * rescale[:, None], input_precision="ieee")
        max_score = new_max
    return sums, max_score, total


@triton.jit(do_not_specialize=["starts", "tiles", "first", "count", "radius", "reach"])
def _bidirectional_attend(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    radius: tl.tensor,
    bias: tl.tensor,
    reach: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes one head, and one tile of one segment's queries."""
    segment, head = tl.program_id(0) // tiles, tl.program_id(1)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    low = tl.maximum(first - start, 0) + tl.program_id(0) % tiles * BLOCK_M
    length, high = end - start, tl.minimum(end, first + count) - start
    if low >= high:
        return

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    valid = (low + m < high)[:, None] & (d < SIZE)
    qkv += start.to(tl.int64) * qkv_stride
    q = qkv + low.to(tl.int64) * qkv_stride + head * SIZE
    queries = (tl.load(q + m[:, None] * qkv_stride + d, valid, other=0), low + m)
    keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * SIZE
    kv = (keys, keys + KV_HEADS * SIZE, qkv_stride)
    if bias is not None:
        bias += head * (2 * reach + 1) + reach
    layer = (scale, cap, radius, bias, reach)
    total = tl.zeros([BLOCK_M], tl.float32)
    state = (tl.zeros([BLOCK_M, BLOCK_D], tl.float32), total + LOWEST, total)

    if radius is None:
        masked = length // BLOCK_N * BLOCK_N
        state = _attend_keys(state, queries, kv, layer, 0, masked, False, SIZE, BLOCK_N)
    else:
        masked = tl.maximum(low - radius, 0)
        length = tl.minimum(low + BLOCK_M + radius, length)
    sums, _, total = _attend_keys(state, queries, kv, layer, masked, length, True, SIZE, BLOCK_N)

    out += (start + low - first).to(tl.int64) * out_stride + head * SIZE
    result = sums * (1 / tl.maximum(total, 1e-30))[:, None]  # a row past the end may see no key
    tl.store(out + m[:, None] * out_stride + d, result, valid)


@triton.jit
def _rope(
    x: tl.tensor,
    x_stride: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_P)[None, :]
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    cos = tl.load(angles + token * angles_stride + i, i < PAIRS, other=0)
    sin = tl.load(angles + token * angles_stride + PAIRS + i, i < PAIRS, other=0)
    valid = (head < HEADS) & (i < PAIRS)
    x += token * x_stride + head * SIZE + (i if STRIDE == PAIRS else i + i // STRIDE * STRIDE)
    a = tl.load(x, valid, other=0).to(tl.float32)
    b = tl.load(x + STRIDE, valid, other=0).to(tl.float32)
    tl.debug_barrier()  # a small tile is repeated across warps, and each must read it unchanged
    tl.store(x, a * cos - b * sin, valid)
    tl.store(x + STRIDE, b * cos + a * sin, valid)


@triton.jit(do_not_specialize=["spans"])
def _pool(
    x: tl.tensor,
    x_stride: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    MAXIMUM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    span, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    maxima = sums + float("-inf")
    for first in range(start, end, BLOCK_M):
        token = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        valid = (token < end) & (i < width)[None, :]
        y = tl.load(x + token * x_stride + i[None, :], valid, other=0).to(tl.float32)
        sums += y
        maxima = tl.where(valid & (y > maxima), y, maxima)
    result = tl.sum(sums, 0) / tl.maximum(end - start, 1)
    if MAXIMUM:  # the sum says whether there was a NaN, which a maximum would drop
        result = tl.where((result == result) & (start < end), tl.max(maxima, 0), result)
    tl.store(out + span * out_stride + i, result, i < width)


class TritonEncoderOps(EncoderOps):
    """The encoder ops of `TritonOps`."""

    runtime: TritonRuntime

    def rope(self, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
        heads, pairs = x.shape[1] // head_size, angles.shape[1] // 2
        block = min(triton.next_power_of_2(heads), 16)
        _rope[len(x), triton.cdiv(heads, block)](
            *(x, x.stride(0), angles, angles.stride(0), heads, head_size, pairs, stride),
            BLOCK_H=block,
            BLOCK_P=triton.next_power_of_2(pairs),
        )

    def bidirectional_attend(
        self,
        qkv: Tensor,
        attention: BidirectionalParams,
        segments: Segments,
        out: Tensor,
        first: int = 0,
    ) -> None:
        size, bias = attention.head_size, attention.distance_bias
        tile = self.runtime.tiles.attention_tile(size, 1, qkv.dtype, short=False)
        if bias is not None:  # each score needs an address too, and so more registers
            tile = tile._replace(rows=min(tile.rows, 64), columns=min(tile.columns, 32))
        tiles = triton.cdiv(min(segments.longest, len(out)), tile.rows)
        _bidirectional_attend[tiles * (len(segments.starts) - 1), attention.heads](
            *(qkv, qkv.stride(0), out, out.stride(0), segments.starts, tiles, first, len(out)),
            float(attention.scale),
            None if attention.cap is None else float(attention.cap),
            attention.radius,
            bias,
            0 if bias is None else bias.shape[1] // 2,
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            SIZE=size,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_D=max(16, triton.next_power_of_2(size)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def pool(self, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
        count, width = out.shape
        _pool[count, triton.cdiv(width, _POOL_COLUMNS)](
            *(x, x.stride(0), spans, out, out.stride(0), width, maximum),
            BLOCK_M=_POOL_TOKENS,
            BLOCK_N=_POOL_COLUMNS,
        )
