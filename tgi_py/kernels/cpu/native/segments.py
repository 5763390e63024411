"""Attention of a tile of queries over one segment of the context.

Each query gets a partial result: its weighted values, then its maximum score and its sum of
weights. An "i16" cache is multiplied as integers, two products a lane, and is more exact than fp16.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.cache import (
    INT16_MAX,
    MAX_TOTAL_WEIGHT,
    LayerArgs,
    block_data,
    block_scales,
    int16_scale,
    window_at,
)
from tgi_py.kernels.cpu.native.constants import (
    BLOCK,
    KIND,
    LANES,
    SEGMENT,
    STREAMS,
    TILE_KEYS,
    UNROLL,
    WORD_DOT,
)
from tgi_py.kernels.cpu.native.instructions import dot_words
from tgi_py.kernels.cpu.native.language import (
    Bytes,
    Const,
    Floats,
    Ints,
    Tile,
    function,
    inline,
    unrolled,
)
from tgi_py.kernels.cpu.native.maths import (
    LOG2_E,
    SHIFTER,
    copy,
    exp2,
    read,
    rough_exp2,
    soft_cap,
    to_fp32,
)
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    bits,
    cast,
    convert,
    fma,
    full,
    iota,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    row,
    store,
    strided,
    times,
    where,
)

_PREFETCH_BLOCKS = 2  # how far ahead of the block in use to prefetch
_HALF = BLOCK // 2
_SEGMENT_BLOCKS = SEGMENT // BLOCK
_PREFETCH_RUN_BYTES = 128  # prefetched from one block before going on to the next


class QueryTile(NamedTuple):
    """A tile of the queries that share a KV head: query i is token i // group, head i % group."""

    first: int
    rows: int
    position: int  # of query 0
    last_visible: Ints  # by token, from that of query 0
    kv_head: int
    blocks: Ints
    memory_bound: bool  # few other tiles read the same blocks, so they are not in the cache


@inline
def prepare_query(x: Floats, layer: LayerArgs, out: Floats) -> None:
    """Scales a query for `exp2`. For an "i16" cache it is quantised, and its scale follows it."""
    size, scale = layer.size, layer.scale * LOG2_E
    if KIND == "i16":
        quant_scale = int16_scale(x, size)
        for i in range(0, size, LANES):
            rounded = bits(fma(read(x, i, size, 0), 1 / quant_scale, SHIFTER), "i32")
            store(cast(out, "i16") + i, convert(rounded, "i16"))
        out[layer.padded] = quant_scale * scale
    else:
        copy(x, out, size, scale)


@inline
def _operands(layer: LayerArgs, block: int, kv_head: int, keys: int) -> Bytes:
    if KIND == "i16":
        return cast(block_data(layer, block, kv_head, keys), "i32")
    return block_data(layer, block, kv_head, keys)


@inline
def _prefetch_address(layer: LayerArgs, tile: QueryTile, first: int, end: int, step: int) -> Bytes:
    """What step `step` will read. The steps are these blocks' keys, their values, the next keys."""
    keys = not end - first <= step < 2 * (end - first)
    b = first + (step if step < end - first else step - (end - first))
    block = tile.blocks[min(b, tile.position // BLOCK)]
    if address_of(layer.scales):
        prefetch(block_scales(layer, block, tile.kv_head, 0), 1, times(2, BLOCK))
    return _operands(layer, block, tile.kv_head, keys)


@inline
def prefetch_piece(
    layer: LayerArgs, tile: QueryTile, first: int, keys: int, piece: int, num_pieces: int
) -> None:
    """Prefetches one of `num_pieces` of each block from `first` to its segment's end."""
    if STREAMS == 1 or not tile.memory_bound:
        return
    end = min(first + _SEGMENT_BLOCKS - first % _SEGMENT_BLOCKS, tile.position // BLOCK + 1)
    size = address_of(block_data(layer, 0, 0, 1)) - address_of(block_data(layer, 0, 0, 0))
    for at in range(
        size * piece // num_pieces, size * (piece + 1) // num_pieces, _PREFETCH_RUN_BYTES
    ):
        for b in range(first, end):
            prefetch(
                cast(block_data(layer, tile.blocks[b], tile.kv_head, keys), "u8"),
                1,
                _PREFETCH_RUN_BYTES,
                at,
            )


@inline
def _step(x: Floats, w: Bytes, sums: Tile, rows: Const, lanes: Const) -> Tile:
    if KIND == "i16":
        words = dot_words(
            WORD_DOT, bits(sums, "i32"), load(w, 1, lanes), load(cast(x, "i32"), rows, 1)
        )
        return bits(words, "f32")
    return fma(load(x, rows, 1), to_fp32(load(w, 1, lanes)), sums)


@inline
def _product(
    x: Floats, w: Bytes, depth: int, prefetch_from: Bytes, sums: Tile, rows: Const, lanes: Const
) -> Tile:
    """Adds x [rows, depth] times w [depth, lanes] to `sums`, prefetching from `prefetch_from`."""
    for _ in range(depth // UNROLL):
        prefetch(prefetch_from, 1, times(UNROLL, lanes))
        for k in unrolled(UNROLL):
            sums = _step(x + k, row(w, k), sums, rows, lanes)
        x, w, prefetch_from = x + UNROLL, row(w, UNROLL), prefetch_from + UNROLL * lanes
    for k in range(depth % UNROLL):
        sums = _step(x + k, row(w, k), sums, rows, lanes)
    return sums


@function
def _scores(
    q: Floats,
    layer: LayerArgs,
    tile: QueryTile,
    first: int,
    end: int,
    out: Floats,
    rows: Const,
    lanes: Const,
) -> None:
    """Queries times the keys of whole blocks."""
    depth = layer.size // 2 if KIND == "i16" else layer.size
    for b in range(first, end):
        keys = strided(_operands(layer, tile.blocks[b], tile.kv_head, 1), BLOCK)
        scales = block_scales(layer, tile.blocks[b], tile.kv_head, 1)
        prefetch_from = _prefetch_address(layer, tile, first, end, b - first + _PREFETCH_BLOCKS)
        prefetch_piece(layer, tile, first, 0, b - first, end - first)
        for column in range(0, BLOCK, lanes):
            y = _product(
                q, keys + column, depth, prefetch_from, full(0, "f32", rows, lanes), rows, lanes
            )
            if KIND == "i16":
                y = convert(bits(y, "i32"), "f32") * load(q + layer.padded, rows, 1)
            if address_of(layer.scales):
                y = y * load(scales + column, 1, lanes)
            store(out + b * BLOCK + column, y)
            prefetch_from += depth * lanes


@function
def _weighted_values(
    weights: Floats,
    layer: LayerArgs,
    tile: QueryTile,
    low: int,
    high: int,
    out: Floats,
    rows: Const,
    lanes: Const,
) -> None:
    """Weights times values. Lanes beyond the head's size are never used."""
    first, end = low // BLOCK, (high + BLOCK - 1) // BLOCK
    for b in range(first, end):
        values = strided(_operands(layer, tile.blocks[b], tile.kv_head, 0), layer.size)
        prefetch_from = _prefetch_address(
            layer, tile, first, end, b + end - 2 * first + _PREFETCH_BLOCKS
        )
        prefetch_piece(layer, tile, end, 1, b - first, end - first)
        if KIND == "i16":  # a weight of 0 cancels whatever an unused position holds
            start, depth = 0, _HALF
        else:
            start = max(low - b * BLOCK, 0)
            depth = min(high - b * BLOCK, BLOCK) - start
        x, w = weights + b * BLOCK + start, row(values, start)
        for column in range(0, layer.size, lanes):
            sums = full(0, "f32", rows, lanes) if b == first else load(out + column, rows, lanes)
            store(out + column, _product(x, w + column, depth, prefetch_from, sums, rows, lanes))
            prefetch_from += depth * lanes


@inline
def _weight(x: Tile) -> Tile:
    if KIND == "f32":
        return exp2(x)
    return rough_exp2(x)  # a narrower cache has already lost more than this does


@inline
def _mask_scores(
    scores: Floats, layer: LayerArgs, tile: QueryTile, query: int, first: int, end: int
) -> float:
    """Caps, biases and masks a query's scores. Returns the largest."""
    position = tile.position + query // layer.group
    last = tile.last_visible[query // layer.group]
    head = tile.kv_head * layer.group + query % layer.group
    window, maxima = window_at(layer, position), full(-math.inf, "f32", 1, BLOCK)
    first_masked = first  # blocks before this one are wholly visible to the query, and need no mask
    if not (layer.cap or address_of(layer.slopes)) and position - first * BLOCK < window:
        first_masked = max(first, min(end, (last + 1) // BLOCK))
    for b in range(first, first_masked):
        maxima = maximum(load(scores + b * BLOCK, 1, BLOCK), maxima)
    for b in range(first_masked, end):
        y = load(scores + b * BLOCK, 1, BLOCK)
        distance = position - b * BLOCK - iota(BLOCK)
        if layer.cap:
            y = soft_cap(y, layer.cap * LOG2_E)
        if address_of(layer.slopes):
            y = fma(convert(distance, "f32"), layer.slopes[head] * -LOG2_E, y)
        if last - b * BLOCK < BLOCK - 1 or position - b * BLOCK >= window:
            y = where((distance >= position - last) & (distance < window), y, -math.inf)
        store(scores + b * BLOCK, y)
        maxima = maximum(y, maxima)
    return max(reduce_max(maxima), -1e30)


@inline
def _scores_to_weights(
    scores: Floats, layer: LayerArgs, tile: QueryTile, first: int, end: int, partial: Floats
) -> None:
    """Turns a query's scores into weights, and multiplies them by the values' scales."""
    max_score, sums = partial[layer.padded], full(0, "f32", 1, BLOCK)
    scaled, max_weights = sums, sums
    for b in range(first, end):
        y = _weight(load(scores + b * BLOCK, 1, BLOCK) - max_score)
        sums += y
        if address_of(layer.scales):  # an unused position's scale may be NaN
            y = maximum(y * load(block_scales(layer, tile.blocks[b], tile.kv_head, 0), 1, BLOCK), 0)
        if KIND == "i16":
            scaled, max_weights = scaled + y, maximum(y, max_weights)
        store(scores + b * BLOCK, y)
    partial[layer.padded + 1] = reduce_sum(sums)
    if KIND == "i16":
        partial[layer.padded + 2] = max(
            max(
                reduce_sum(scaled) * (1 / MAX_TOTAL_WEIGHT),
                reduce_max(max_weights) * (1 / INT16_MAX),
            ),
            1e-30,
        )


@inline
def _quantize_weights(weights: Floats, first: int, end: int, quant_scale: float) -> None:
    """Quantises weights to 16 bits, paired as the values of an "i16" cache are."""
    for b in range(first, end):
        low = bits(fma(load(weights + b * BLOCK, 1, _HALF), 1 / quant_scale, SHIFTER), "i32")
        high = bits(
            fma(load(weights + b * BLOCK + _HALF, 1, _HALF), 1 / quant_scale, SHIFTER), "i32"
        )
        store(cast(weights, "i32") + b * BLOCK, low & 0xFFFF | high << 16)


@function
def _softmax(
    scores: Floats, layer: LayerArgs, tile: QueryTile, first: int, end: int, partials: Floats
) -> None:
    """Turns scores into weights.

    It goes stage by stage over all rows, so that one row's work hides the latency of another's
    sums.
    """
    for r in range(tile.rows):
        row(partials, r)[layer.padded] = _mask_scores(
            row(scores, r), layer, tile, tile.first + r, first, end
        )
    for r in range(tile.rows):
        _scores_to_weights(row(scores, r), layer, tile, first, end, row(partials, r))
    if KIND == "i16":
        for r in range(tile.rows):
            _quantize_weights(row(scores, r), first, end, row(partials, r)[layer.padded + 2])


@inline
def _segment(
    q: Floats,
    layer: LayerArgs,
    tile: QueryTile,
    low: int,
    high: int,
    scores: Floats,
    partials: Floats,
    rows: Const,
    lanes: Const,
) -> None:
    first, end = low // BLOCK, (high + BLOCK - 1) // BLOCK
    _scores(q, layer, tile, first, end, scores, rows, lanes)
    _softmax(scores, layer, tile, first, end, partials)
    _weighted_values(scores, layer, tile, low, high, partials, rows, lanes)


@function
def segment_partials(
    q: Floats,
    layer: LayerArgs,
    tile: QueryTile,
    low: int,
    high: int,
    scores: Floats,
    partials: Floats,
) -> None:
    """The tile's partials for the positions [low, high). No other position's value is used."""
    scores = scores + -(low // BLOCK) * BLOCK
    if tile.rows == 1:
        _segment(q, layer, tile, low, high, scores, partials, 1, TILE_KEYS[0])
    elif tile.rows == 2:
        _segment(q, layer, tile, low, high, scores, partials, 2, TILE_KEYS[1])
    elif tile.rows == 3:
        _segment(q, layer, tile, low, high, scores, partials, 3, TILE_KEYS[2])
    elif tile.rows == 4:
        _segment(q, layer, tile, low, high, scores, partials, 4, TILE_KEYS[3])
    elif tile.rows == 5:
        _segment(q, layer, tile, low, high, scores, partials, 5, TILE_KEYS[4])
    else:
        _segment(q, layer, tile, low, high, scores, partials, 6, TILE_KEYS[5])
    if KIND == "i16":
        for r in range(tile.rows):
            partial = row(partials, r)
            for d in range(0, layer.padded, BLOCK):
                sums = convert(load(cast(partial, "i32") + d, 1, BLOCK), "f32")
                store(partial + d, sums * partial[layer.padded + 2])
