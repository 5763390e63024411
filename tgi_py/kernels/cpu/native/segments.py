"""A tile of queries against one segment of the context.

It gives each query a part: its weighted values, then its largest score and its sum of weights.
An "i16" cache is multiplied as integers, two products a lane, and is more exact than fp16.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.cache import (
    MOST,
    TOTAL_WEIGHT,
    Layer,
    cached,
    cached_scales,
    unit_of_key,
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
    widen,
)
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    bits,
    cast,
    convert,
    dot_words,
    fma,
    full,
    iota,
    largest,
    load,
    maximum,
    prefetch,
    row,
    store,
    strided,
    times,
    total,
    where,
)

_STEPS_AHEAD = 2  # blocks between those in use and those being fetched
_HALF = BLOCK // 2
_BLOCKS = SEGMENT // BLOCK
_RUN = 128  # bytes that are asked for in one block, before turning to the next


class Queries(NamedTuple):
    """A tile of the queries that share a KV head: query i is token i // group, head i % group."""

    first: int
    rows: int
    position: int  # of query 0
    kv_head: int
    blocks: Ints
    waits: bool  # on memory, since few other tiles share what this one reads


@inline
def prepare_query(x: Floats, layer: Layer, out: Floats) -> None:
    """Scales it for `exp2`. For an "i16" cache it is rounded, and its unit follows it."""
    size, scale = layer.size, layer.scale * LOG2_E
    if KIND == "i16":
        unit = unit_of_key(x, size)
        for i in range(0, size, LANES):
            rounded = bits(fma(read(x, i, size, 0), 1 / unit, SHIFTER), "i32")
            store(cast(out, "i16") + i, convert(rounded, "i16"))
        out[layer.padded] = unit * scale
    else:
        copy(x, out, size, scale)


@inline
def _operands(layer: Layer, block: int, kv_head: int, keys: int) -> Bytes:
    if KIND == "i16":
        return cast(cached(layer, block, kv_head, keys), "i32")
    return cached(layer, block, kv_head, keys)


@inline
def _upcoming(layer: Layer, tile: Queries, first: int, end: int, step: int) -> Bytes:
    """What is read at a later step: these blocks' keys, their values, then the next keys."""
    keys = not end - first <= step < 2 * (end - first)
    b = first + (step if step < end - first else step - (end - first))
    block = tile.blocks[min(b, tile.position // BLOCK)]
    if address_of(layer.scales):
        prefetch(cached_scales(layer, block, tile.kv_head, 0), 1, times(2, BLOCK))
    return _operands(layer, block, tile.kv_head, keys)


@inline
def fetch_share(
    layer: Layer, tile: Queries, first: int, keys: int, share: int, shares: int
) -> None:
    """Asks for a share of each block from `first` to its segment's end, side by side."""
    if STREAMS == 1 or not tile.waits:
        return
    end = min(first + _BLOCKS - first % _BLOCKS, tile.position // BLOCK + 1)
    size = address_of(cached(layer, 0, 0, 1)) - address_of(cached(layer, 0, 0, 0))
    for at in range(size * share // shares, size * (share + 1) // shares, _RUN):
        for b in range(first, end):
            prefetch(cast(cached(layer, tile.blocks[b], tile.kv_head, keys), "u8"), 1, _RUN, at)


@inline
def _step(x: Floats, w: Bytes, sums: Tile, rows: Const, lanes: Const) -> Tile:
    if KIND == "i16":
        words = dot_words(
            WORD_DOT, bits(sums, "i32"), load(w, 1, lanes), load(cast(x, "i32"), rows, 1)
        )
        return bits(words, "f32")
    return fma(load(x, rows, 1), widen(load(w, 1, lanes)), sums)


@inline
def _product(
    x: Floats, w: Bytes, depth: int, fetch: Bytes, sums: Tile, rows: Const, lanes: Const
) -> Tile:
    for _ in range(depth // UNROLL):
        prefetch(fetch, 1, times(UNROLL, lanes))
        for k in unrolled(UNROLL):
            sums = _step(x + k, row(w, k), sums, rows, lanes)
        x, w, fetch = x + UNROLL, row(w, UNROLL), fetch + UNROLL * lanes
    for k in range(depth % UNROLL):
        sums = _step(x + k, row(w, k), sums, rows, lanes)
    return sums


@function
def _score(
    q: Floats,
    layer: Layer,
    tile: Queries,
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
        scales = cached_scales(layer, tile.blocks[b], tile.kv_head, 1)
        fetch = _upcoming(layer, tile, first, end, b - first + _STEPS_AHEAD)
        fetch_share(layer, tile, first, 0, b - first, end - first)
        for column in range(0, BLOCK, lanes):
            y = _product(q, keys + column, depth, fetch, full(0, "f32", rows, lanes), rows, lanes)
            if KIND == "i16":
                y = convert(bits(y, "i32"), "f32") * load(q + layer.padded, rows, 1)
            if address_of(layer.scales):
                y = y * load(scales + column, 1, lanes)
            store(out + b * BLOCK + column, y)
            fetch += depth * lanes


@function
def _moe_combine(
    weights: Floats,
    layer: Layer,
    tile: Queries,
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
        fetch = _upcoming(layer, tile, first, end, b + end - 2 * first + _STEPS_AHEAD)
        fetch_share(layer, tile, end, 1, b - first, end - first)
        if KIND == "i16":  # a weight of 0 cancels whatever an unused place holds
            start, depth = 0, _HALF
        else:
            start = max(low - b * BLOCK, 0)
            depth = min(high - b * BLOCK, BLOCK) - start
        x, w = weights + b * BLOCK + start, row(values, start)
        for column in range(0, layer.size, lanes):
            sums = full(0, "f32", rows, lanes) if b == first else load(out + column, rows, lanes)
            store(out + column, _product(x, w + column, depth, fetch, sums, rows, lanes))
            fetch += depth * lanes


@inline
def _weight(x: Tile) -> Tile:
    if KIND == "f32":
        return exp2(x)
    return rough_exp2(x)  # a narrower cache has already lost more than this does


@inline
def _adjust(scores: Floats, layer: Layer, tile: Queries, query: int, first: int, end: int) -> float:
    """Caps, biases and masks a query's scores. Returns the largest."""
    position = tile.position + query // layer.group
    head = tile.kv_head * layer.group + query % layer.group
    best = full(-math.inf, "f32", 1, BLOCK)
    seen = first  # blocks before this one lie whole in the query's view, and need no change
    if not (layer.cap or address_of(layer.slopes)) and position - first * BLOCK < layer.window:
        seen = max(first, min(end, (position + 1) // BLOCK))
    for b in range(first, seen):
        best = maximum(load(scores + b * BLOCK, 1, BLOCK), best)
    for b in range(seen, end):
        y = load(scores + b * BLOCK, 1, BLOCK)
        behind = position - b * BLOCK - iota(BLOCK)
        if layer.cap:
            y = soft_cap(y, layer.cap * LOG2_E)
        if address_of(layer.slopes):
            y = fma(convert(behind, "f32"), layer.slopes[head] * -LOG2_E, y)
        if not BLOCK - 1 <= position - b * BLOCK < layer.window:
            y = where((behind >= 0) & (behind < layer.window), y, -math.inf)
        store(scores + b * BLOCK, y)
        best = maximum(y, best)
    return max(largest(best), -1e30)


@inline
def _weigh(scores: Floats, layer: Layer, tile: Queries, first: int, end: int, part: Floats) -> None:
    """Turns a query's scores into weights, which take in the values' scales."""
    top, sums = part[layer.padded], full(0, "f32", 1, BLOCK)
    scaled, heaviest = sums, sums
    for b in range(first, end):
        y = _weight(load(scores + b * BLOCK, 1, BLOCK) - top)
        sums += y
        if address_of(layer.scales):  # an unused place's scale may be NaN
            y = maximum(
                y * load(cached_scales(layer, tile.blocks[b], tile.kv_head, 0), 1, BLOCK), 0
            )
        if KIND == "i16":
            scaled, heaviest = scaled + y, maximum(y, heaviest)
        store(scores + b * BLOCK, y)
    part[layer.padded + 1] = total(sums)
    if KIND == "i16":
        part[layer.padded + 2] = max(
            max(total(scaled) * (1 / TOTAL_WEIGHT), largest(heaviest) * (1 / MOST)), 1e-30
        )


@inline
def _round_weights(weights: Floats, first: int, end: int, unit: float) -> None:
    for b in range(first, end):
        low = bits(fma(load(weights + b * BLOCK, 1, _HALF), 1 / unit, SHIFTER), "i32")
        high = bits(fma(load(weights + b * BLOCK + _HALF, 1, _HALF), 1 / unit, SHIFTER), "i32")
        store(cast(weights, "i32") + b * BLOCK, low & 0xFFFF | high << 16)


@function
def _softmax(
    scores: Floats, layer: Layer, tile: Queries, first: int, end: int, parts: Floats
) -> None:
    """Stage by stage, so that one row's work hides the wait for another's sums."""
    for r in range(tile.rows):
        row(parts, r)[layer.padded] = _adjust(
            row(scores, r), layer, tile, tile.first + r, first, end
        )
    for r in range(tile.rows):
        _weigh(row(scores, r), layer, tile, first, end, row(parts, r))
    if KIND == "i16":
        for r in range(tile.rows):
            _round_weights(row(scores, r), first, end, row(parts, r)[layer.padded + 2])


@inline
def _segment(
    q: Floats,
    layer: Layer,
    tile: Queries,
    low: int,
    high: int,
    scores: Floats,
    parts: Floats,
    rows: Const,
    lanes: Const,
) -> None:
    first, end = low // BLOCK, (high + BLOCK - 1) // BLOCK
    _score(q, layer, tile, first, end, scores, rows, lanes)
    _softmax(scores, layer, tile, first, end, parts)
    _moe_combine(scores, layer, tile, low, high, parts, rows, lanes)


@function
def segment_parts(
    q: Floats, layer: Layer, tile: Queries, low: int, high: int, scores: Floats, parts: Floats
) -> None:
    """The tile's parts for the positions from `low` to `high`. No other place's value is used."""
    scores = scores + -(low // BLOCK) * BLOCK
    if tile.rows == 1:
        _segment(q, layer, tile, low, high, scores, parts, 1, TILE_KEYS[0])
    elif tile.rows == 2:
        _segment(q, layer, tile, low, high, scores, parts, 2, TILE_KEYS[1])
    elif tile.rows == 3:
        _segment(q, layer, tile, low, high, scores, parts, 3, TILE_KEYS[2])
    elif tile.rows == 4:
        _segment(q, layer, tile, low, high, scores, parts, 4, TILE_KEYS[3])
    elif tile.rows == 5:
        _segment(q, layer, tile, low, high, scores, parts, 5, TILE_KEYS[4])
    else:
        _segment(q, layer, tile, low, high, scores, parts, 6, TILE_KEYS[5])
    if KIND == "i16":
        for r in range(tile.rows):
            part = row(parts, r)
            for d in range(0, layer.padded, BLOCK):
                sums = convert(load(cast(part, "i32") + d, 1, BLOCK), "f32")
                store(part + d, sums * part[layer.padded + 2])
