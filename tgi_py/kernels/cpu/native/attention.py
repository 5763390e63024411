"""Attention over the paged KV cache.

A block holds for each head its values, [BLOCK, size], and then its keys, transposed. The context
is cut into segments at fixed positions. Each segment gives a query a part: its weighted values,
then its largest score and its sum of weights. Parts are folded together in order, so the result
is the same whether one thread or many made them, and whatever other queries shared the tile.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import (
    BLOCK,
    KIND,
    LANES,
    LINE,
    SEGMENT,
    TILE_KEYS,
    TILE_ROWS,
)
from tgi_py.kernels.cpu.native.language import (
    Bytes,
    Const,
    Floats,
    Ints,
    Scratch,
    Tile,
    function,
    inline,
    kernel,
)
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2, soft_cap, widen
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    cast,
    convert,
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
    total,
    where,
)

_STEPS_AHEAD = 2  # blocks between those in use and those being fetched


class Layer(NamedTuple):
    """One layer's attention and cache."""

    blocks: Bytes  # [blocks, KV heads, 2, BLOCK * size]
    scales: Floats  # [blocks, KV heads, 2, BLOCK], for an 8-bit cache
    kv_heads: int
    group: int
    size: int
    padded: int  # the size, rounded up to BLOCK; a part has LINE more floats
    scale: float
    window: int
    cap: float
    slopes: Floats


class Tokens(NamedTuple):
    count: int  # type: ignore[assignment]
    slots: Ints
    positions: Ints
    block_table: Ints


class _Queries(NamedTuple):
    """A tile of the queries that share a KV head: query i is token i // group, head i % group."""

    first: int
    rows: int
    position: int  # of query 0
    kv_head: int
    blocks: Ints


@inline
def cached(layer: Layer, block: int, kv_head: int, keys: int) -> Bytes:
    return row(cast(layer.blocks, KIND), block) + (2 * kv_head + keys) * BLOCK * layer.size


@inline
def cached_scales(layer: Layer, block: int, kv_head: int, keys: int) -> Floats:
    return row(layer.scales, block) + (2 * kv_head + keys) * BLOCK


@inline
def _upcoming(layer: Layer, tile: _Queries, first: int, end: int, step: int) -> Bytes:
    """What is read at a later step: these blocks' keys, their values, then the next keys."""
    keys = not end - first <= step < 2 * (end - first)
    b = first + (step if step < end - first else step - (end - first))
    return cached(layer, tile.blocks[min(b, tile.position // BLOCK)], tile.kv_head, keys)


@inline
def _product(
    x: Floats, w: Bytes, depth: int, fetch: Bytes, sums: Tile, rows: Const, lanes: Const
) -> Tile:
    for k in range(depth):
        prefetch(fetch + k * lanes, 1, lanes)
        sums = fma(load(x + k, rows, 1), widen(load(row(w, k), 1, lanes)), sums)
    return sums


@function
def _pass(
    x: Floats,
    layer: Layer,
    tile: _Queries,
    keys: int,
    low: int,
    high: int,
    out: Floats,
    rows: Const,
    lanes: Const,
) -> None:
    """Queries times keys, or weights times values, for the positions from `low` to `high`."""
    first, end, size = low // BLOCK, (high + BLOCK - 1) // BLOCK, layer.size
    for b in range(first, end):
        w = cached(layer, tile.blocks[b], tile.kv_head, keys)
        fetch = _upcoming(
            layer, tile, first, end, b - first + _STEPS_AHEAD + (0 if keys else end - first)
        )
        if keys:
            inputs, w, depth, width, to = x, strided(w, BLOCK), size, BLOCK, out + b * BLOCK
        else:  # lanes beyond the head's size are never used
            start, stop = max(low, b * BLOCK), min(high, (b + 1) * BLOCK)
            w = row(strided(w, size), start - b * BLOCK)
            inputs, depth, width, to = x + start, stop - start, size, out
        for column in range(0, width, lanes):
            sums = (
                full(0, "f32", rows, lanes)
                if keys or b == first
                else load(to + column, rows, lanes)
            )
            store(to + column, _product(inputs, w + column, depth, fetch, sums, rows, lanes))
            fetch += depth * lanes


@inline
def _multiply(
    x: Floats, layer: Layer, tile: _Queries, keys: int, low: int, high: int, out: Floats
) -> None:
    if tile.rows == 1:
        _pass(x, layer, tile, keys, low, high, out, 1, TILE_KEYS[0])
    elif tile.rows == 2:
        _pass(x, layer, tile, keys, low, high, out, 2, TILE_KEYS[1])
    elif tile.rows == 3:
        _pass(x, layer, tile, keys, low, high, out, 3, TILE_KEYS[2])
    elif tile.rows == 4:
        _pass(x, layer, tile, keys, low, high, out, 4, TILE_KEYS[3])
    elif tile.rows == 5:
        _pass(x, layer, tile, keys, low, high, out, 5, TILE_KEYS[4])
    else:
        _pass(x, layer, tile, keys, low, high, out, 6, TILE_KEYS[5])


@inline
def _weigh(
    scores: Floats, layer: Layer, tile: _Queries, query: int, first: int, end: int, part: Floats
) -> None:
    """Turns a query's scores for the blocks from `first` to `end` into weights."""
    position = tile.position + query // layer.group
    head = tile.kv_head * layer.group + query % layer.group
    best = full(-math.inf, "f32", 1, BLOCK)
    for b in range(first, end):
        y = load(scores + b * BLOCK, 1, BLOCK)
        behind = position - b * BLOCK - iota(BLOCK)
        if address_of(layer.scales):
            y = y * load(cached_scales(layer, tile.blocks[b], tile.kv_head, 1), 1, BLOCK)
        if layer.cap:
            y = soft_cap(y, layer.cap * LOG2_E)
        if address_of(layer.slopes):
            y = fma(convert(behind, "f32"), layer.slopes[head] * -LOG2_E, y)
        if not BLOCK - 1 <= position - b * BLOCK < layer.window:
            y = where((behind >= 0) & (behind < layer.window), y, -math.inf)
        store(scores + b * BLOCK, y)
        best = maximum(y, best)
    top, sums = max(largest(best), -1e30), full(0, "f32", 1, BLOCK)
    for b in range(first, end):
        y = exp2(load(scores + b * BLOCK, 1, BLOCK) - top)
        sums += y
        if address_of(layer.scales):
            y = y * load(cached_scales(layer, tile.blocks[b], tile.kv_head, 0), 1, BLOCK)
        store(scores + b * BLOCK, y)
    part[layer.padded], part[layer.padded + 1] = top, total(sums)


@function
def _segment(
    q: Floats, layer: Layer, tile: _Queries, low: int, high: int, scores: Floats, parts: Floats
) -> None:
    """The tile's parts for the positions from `low` to `high`. No other place's value is used."""
    first, end = low // BLOCK, (high + BLOCK - 1) // BLOCK
    scores = scores + -first * BLOCK
    _multiply(q, layer, tile, 1, low, high, scores)
    for r in range(tile.rows):
        _weigh(row(scores, r), layer, tile, tile.first + r, first, end, row(parts, r))
    _multiply(scores, layer, tile, 0, low, high, parts)


@inline
def _reset(whole: Floats, padded: int) -> None:
    for d in range(0, padded + LINE, LANES):
        store(whole + d, full(0, "f32", 1, LANES))
    whole[padded] = -1e30


@function
def _fold(part: Floats, padded: int, whole: Floats) -> None:
    if part[padded + 1] == 0:  # the query sees nothing of this segment
        return
    top = max(part[padded], whole[padded])
    old = total(exp2(full(whole[padded] - top, "f32", 1, 1)))
    new = total(exp2(full(part[padded] - top, "f32", 1, 1)))
    for d in range(0, padded, BLOCK):
        store(whole + d, fma(load(part + d, 1, BLOCK), new, load(whole + d, 1, BLOCK) * old))
    whole[padded], whole[padded + 1] = top, part[padded + 1] * new + whole[padded + 1] * old


@inline
def _chunk_length(tokens: Tokens, t: int, chunk: int) -> int:
    """How many tokens t's task takes: none, unless it starts a row or a multiple of `chunk`."""
    slot, position = tokens.slots[t], tokens.positions[t]
    if slot < 0 or (t > 0 and tokens.slots[t - 1] == slot and position % chunk):
        return 0
    length, most = 1, min(tokens.count - t, chunk - position % chunk)
    while length < most and tokens.slots[t + length] == slot:
        length += 1
    return length


@kernel
def attend(
    task: int,
    scratch: Scratch,
    q: Floats,
    layer: Layer,
    tokens: Tokens,
    chunk: int,
    splits: int,
    saved: Floats,
    out: Floats,
) -> None:
    """A task is a chunk of tokens, a KV head and one of `splits` shares of the context.

    With several shares, the parts go to `saved` [tokens * heads, segments * part] for `merge`.
    """
    share, t, kv_head = task % splits, task // splits % tokens.count, task // splits // tokens.count
    length = _chunk_length(tokens, t, chunk)
    if length == 0:
        return
    position, group, width = tokens.positions[t], layer.group, layer.padded + LINE
    oldest = max(position - layer.window + 1, 0) // SEGMENT
    segments = (position + length - 1) // SEGMENT + 1 - oldest
    begin, end = oldest + segments * share // splits, oldest + segments * (share + 1) // splits
    if begin == end:
        return

    count = length * group
    scores = strided(scratch, SEGMENT + LINE)
    parts = strided(row(scores, TILE_ROWS), width)
    queries = row(parts, TILE_ROWS)
    wholes = row(queries, count)
    for i in range(count):
        query = row(q, t + i // group) + (kv_head * group + i % group) * layer.size
        copy(query, row(queries, i), layer.size, layer.scale * LOG2_E)
        _reset(row(wholes, i), layer.padded)

    blocks = row(tokens.block_table, tokens.slots[t])
    for segment in range(begin, end):
        for first in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            low = max(segment * SEGMENT, position + first // group - layer.window + 1)
            high = min((segment + 1) * SEGMENT, position + (first + rows - 1) // group + 1)
            if low >= high:
                continue
            tile = _Queries(first, rows, position, kv_head, blocks)
            _segment(row(queries, first), layer, tile, low, high, scores, parts)
            for i in range(first, first + rows):
                if splits == 1:
                    _fold(row(parts, i - first), layer.padded, row(wholes, i))
                else:
                    head = ((t + i // group) * layer.kv_heads + kv_head) * group + i % group
                    copy(
                        row(parts, i - first),
                        row(saved, head) + segment * width,
                        layer.padded + 2,
                        1,
                    )

    if splits == 1:
        for i in range(count):
            to = row(out, t + i // group) + (kv_head * group + i % group) * layer.size
            copy(row(wholes, i), to, layer.size, 1 / row(wholes, i)[layer.padded + 1])


@kernel
def merge(
    task: int, whole: Scratch, layer: Layer, tokens: Tokens, saved: Floats, out: Floats
) -> None:
    """A task is one head of one token."""
    heads = layer.kv_heads * layer.group
    t, position = task // heads, tokens.positions[task // heads]
    if tokens.slots[t] < 0:
        return
    _reset(whole, layer.padded)
    for segment in range(max(position - layer.window + 1, 0) // SEGMENT, position // SEGMENT + 1):
        _fold(row(saved, task) + segment * (layer.padded + LINE), layer.padded, whole)
    copy(whole, row(out, t) + task % heads * layer.size, layer.size, 1 / whole[layer.padded + 1])
