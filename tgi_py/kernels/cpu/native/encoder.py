"""Bidirectional attention over ragged segments, RoPE without a cache, and pooling.

In attention a vector's lanes are queries, and keys and values are broadcast. So only Q and the
result are transposed, softmax needs no sum across lanes, and a query's result does not depend on
which others share its tile. Keys are taken in blocks that are counted from their segment's start.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import ISA, LANES
from tgi_py.kernels.cpu.native.language import (
    Const,
    Floats,
    Ints,
    Scratch,
    function,
    inline,
    kernel,
)
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2, read, soft_cap, write
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    fma,
    full,
    load,
    maximum,
    prefetch,
    row,
    store,
    strided,
    times,
    where,
)

CHUNK = 256  # queries in a task, which share one copy of each block of keys and values
KEYS = 64  # in a block
_LOWEST = -1e30  # below any score, and finite, so that a query that sees no key yet gets no NaN


class AttentionArgs(NamedTuple):
    """`BidirectionalParams`, as a kernel's argument."""

    heads: int
    kv_heads: int
    size: int
    padded: int  # `size`, rounded up to whole vectors and to the rows of a tile
    scale: float
    radius: int
    cap: float
    bias: Floats
    reach: int


class QueryRange(NamedTuple):
    """The segments, and the tokens [first, first + tokens) that are computed."""

    starts: Ints
    segments: int
    first: int
    tokens: int


@inline
def _num_before(queries: QueryRange, segment: int) -> int:
    return min(max(queries.starts[segment] - queries.first, 0), queries.tokens)


@inline
def _first_chunk(queries: QueryRange, segment: int) -> int:
    """Numbers the chunks so that each segment has enough, without a sum over the earlier ones."""
    return segment + _num_before(queries, segment) // CHUNK


@inline
def _find_segment(queries: QueryRange, chunk: int) -> int:
    low, high = 0, queries.segments
    while high - low > 1:
        middle = (low + high) // 2
        if _first_chunk(queries, middle) <= chunk:
            low = middle
        else:
            high = middle
    return low


@function
def _scores(q: Floats, keys: Floats, count: int, size: int, scores: Floats, rows: Const) -> None:
    """scores [keys, queries] = keys [keys, size] @ q [size, queries]"""
    for key in range(0, count, rows):
        sums = full(0, "f32", rows, times(2, LANES))
        for d in range(size):
            sums = fma(load(row(keys, key) + d, rows, 1), load(row(q, d), 1, times(2, LANES)), sums)
        store(row(scores, key), sums)


@function
def _add_values(
    weights: Floats,
    values: Floats,
    count: int,
    size: int,
    rescale: Floats,
    out: Floats,
    rows: Const,
) -> None:
    """out [size, queries] = out * rescale + values.T [size, keys] @ weights [keys, queries]"""
    for d in range(0, size, rows):
        sums = load(row(out, d), rows, times(2, LANES)) * load(rescale, 1, times(2, LANES))
        for key in range(count):
            dimensions = load(strided(row(values, key) + d, 1), rows, 1)
            sums = fma(dimensions, load(row(weights, key), 1, times(2, LANES)), sums)
        store(row(out, d), sums)


@inline
def _bias_and_mask(
    scores: Floats, count: int, layer: AttentionArgs, head: int, distance: int, terms: Floats
) -> None:
    """`distance` is from the tile's first query to the block's first key."""
    for i in range(count + 2 * LANES):  # a term depends only on key - query, which falls with i
        offset, term = distance + count - 1 - i, 0.0
        if address_of(layer.bias):
            column = layer.reach + min(max(offset, -layer.reach), layer.reach)
            term = row(layer.bias, head)[column] * LOG2_E
        terms[i] = term if -layer.radius <= offset <= layer.radius else -math.inf
    for key in range(count):
        y = load(row(scores, key), 1, times(2, LANES))
        store(row(scores, key), y + load(terms + (count - 1 - key), 1, times(2, LANES)))


@function
def _softmax(scores: Floats, count: int, state: Floats) -> None:
    """Turns scores into weights. The rows of `state`: the maximum, the total, and the rescale."""
    old = new = load(state, 1, times(2, LANES))
    for key in range(count):
        new = maximum(load(row(scores, key), 1, times(2, LANES)), new)
    rescale = exp2(old - new)
    total = load(row(state, 1), 1, times(2, LANES)) * rescale
    for key in range(count):
        weights = exp2(load(row(scores, key), 1, times(2, LANES)) - new)
        store(row(scores, key), weights)
        total += weights
    store(state, new)
    store(row(state, 1), total)
    store(row(state, 2), rescale)


@inline
def _attend_block(
    tile: Floats,
    block: Floats,
    count: int,
    layer: AttentionArgs,
    head: int,
    distance: int,
    scores: Floats,
    rows: Const,
) -> None:
    """Adds `count` keys to a tile's online softmax."""
    sums, state = row(tile, layer.padded), row(tile, 2 * layer.padded)
    _scores(tile, block, count, layer.size, scores, rows)
    if layer.cap:
        for key in range(count):
            y = load(row(scores, key), 1, times(2, LANES))
            store(row(scores, key), soft_cap(y, layer.cap * LOG2_E))
    if address_of(layer.bias) or max(distance + count, 2 * LANES - distance) > layer.radius:
        _bias_and_mask(scores, count, layer, head, distance, row(scores, KEYS))
    _softmax(scores, count, state)
    _add_values(scores, row(block, KEYS), count, layer.size, row(state, 2), sums, rows)


@function
def _start_tile(q: Floats, count: int, layer: AttentionArgs, tile: Floats) -> None:
    """A tile's rows are its transposed queries, then its transposed sums, then softmax's state."""
    for d in range(2 * layer.padded + 2):
        store(
            row(tile, d), full(_LOWEST if d == 2 * layer.padded else 0.0, "f32", 1, times(2, LANES))
        )
    for i in range(count):
        for d in range(layer.size):
            row(tile, d)[i] = row(q, i)[d]
    for d in range(layer.size):
        store(row(tile, d), load(row(tile, d), 1, times(2, LANES)) * (layer.scale * LOG2_E))


@function
def _finish_tile(tile: Floats, count: int, layer: AttentionArgs, out: Floats) -> None:
    sums = row(tile, layer.padded)
    scale = 1 / load(row(tile, 2 * layer.padded + 1), 1, times(2, LANES))
    for d in range(layer.size):
        store(row(sums, d), load(row(sums, d), 1, times(2, LANES)) * scale)
    for i in range(count):
        for d in range(layer.size):
            row(out, i)[d] = row(sums, d)[i]


@function
def _copy_block(keys: Floats, count: int, layer: AttentionArgs, block: Floats) -> None:
    """Keys, then values. In Q|K|V they lie so far apart that they would evict each other."""
    values = keys + layer.kv_heads * layer.size
    for key in range(count):
        for d in range(0, layer.padded, LANES):
            prefetch(row(keys, key + KEYS) + d, 1, LANES)
            prefetch(row(values, key + KEYS) + d, 1, LANES)
            store(row(block, key) + d, read(row(keys, key), d, layer.size, 0))
            store(row(block, KEYS + key) + d, read(row(values, key), d, layer.size, 0))
    for key in range(count, min(count + 8, KEYS)):  # what a tile reads may not be subnormal
        for d in range(0, layer.padded, LANES):
            store(row(block, key) + d, full(0, "f32", 1, LANES))


@kernel
def bidirectional_attend(
    task: int, scratch: Scratch, qkv: Floats, layer: AttentionArgs, queries: QueryRange, out: Floats
) -> None:
    """A task is one head, and a chunk of one segment's queries."""
    chunk, head, width = task // layer.heads, task % layer.heads, 2 * LANES
    segment = _find_segment(queries, chunk)
    first = _num_before(queries, segment) + (chunk - _first_chunk(queries, segment)) * CHUNK
    count = min(_num_before(queries, segment + 1) - first, CHUNK)
    if count <= 0:
        return
    start = queries.starts[segment]
    length, position = queries.starts[segment + 1] - start, queries.first + first - start
    qkv, out = row(qkv, start), row(out, first) + head * layer.size
    keys = qkv + (layer.heads + head // (layer.heads // layer.kv_heads)) * layer.size

    block = strided(scratch, layer.padded)
    scores = strided(row(block, 2 * KEYS), width)
    tiles, tile_rows = row(scores, 2 * KEYS), 2 * layer.padded + 3
    for i in range(0, count, width):
        q = row(qkv, position + i) + head * layer.size
        _start_tile(q, min(count - i, width), layer, row(tiles, i // width * tile_rows))
    low = max(position - layer.radius, 0) // KEYS * KEYS
    for key in range(low, min(position + count + layer.radius, length), KEYS):
        num_keys = min(length - key, KEYS)
        _copy_block(row(keys, key), num_keys, layer, block)
        for i in range(0, count, width):
            tile, distance = row(tiles, i // width * tile_rows), key - position - i
            if distance - width >= layer.radius or distance + num_keys <= -layer.radius:
                continue
            if ISA == "avx2":  # it has half as many registers
                _attend_block(tile, block, num_keys, layer, head, distance, scores, 4)
            else:
                _attend_block(tile, block, num_keys, layer, head, distance, scores, 8)
    for i in range(0, count, width):
        _finish_tile(row(tiles, i // width * tile_rows), min(count - i, width), layer, row(out, i))


@kernel
def rope(t: int, x: Floats, width: int, size: int, angles: Floats, pairs: int, stride: int) -> None:
    for head in range(0, width, size):
        for run in range(0, pairs, stride):
            low, cos = row(x, t) + head + 2 * run, row(angles, t) + run
            for i in range(0, stride, LANES):
                a, b = read(low, i, stride, 0), read(low + stride, i, stride, 0)
                c, s = read(cos, i, stride, 0), read(cos + pairs, i, stride, 0)
                write(low, i, stride, a * c - b * s)
                write(low + stride, i, stride, b * c + a * s)


@kernel
def pool(index: int, x: Floats, width: int, spans: Ints, is_maximum: int, out: Floats) -> None:
    start, end, out = row(spans, index)[0], row(spans, index)[1], row(out, index)
    for i in range(0, width, LANES):
        write(out, i, width, read(row(x, start), i, width if start < end else 0, 0))
    for t in range(start + 1, end):
        for i in range(0, width, LANES):
            y, so_far = read(row(x, t), i, width, 0), read(out, i, width, 0)
            if is_maximum:  # which keeps a NaN, as a sum does
                write(out, i, width, where(y == y, maximum(y, so_far), y))
            else:
                write(out, i, width, so_far + y)
    if not is_maximum:
        copy(out, out, width, 1 / max(end - start, 1))
