"""Latent attention, and the write to its cache.

A block is [BLOCK, latent size + rotary size], and an integer or 8-bit one has a scale for each of
a token's two parts. All heads share these keys, so a task widens each block to fp32 once, and
multiplies it by `QUERIES` queries, one in each lane. No lane's result depends on another's.

In `LayerArgs`, `group` is the number of heads, and `size` that of the latent.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.cache import LayerArgs, TokenArgs, abs_max
from tgi_py.kernels.cpu.native.constants import BLOCK, KIND, LANES, LINE_WORDS, SEGMENT
from tgi_py.kernels.cpu.native.emit import Builder
from tgi_py.kernels.cpu.native.language import (
    Bytes,
    Const,
    Floats,
    Scratch,
    function,
    inline,
    kernel,
    primitive,
)
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2, to_fp32
from tgi_py.kernels.cpu.native.partials import accumulate, chunk_length, reset
from tgi_py.kernels.cpu.native.rope import from_fp32, rotate
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    cast,
    fma,
    full,
    load,
    maximum,
    minimum,
    prefetch,
    row,
    store,
    strided,
    times,
    where,
)

QUERIES = 16  # in a task
_STATE_ROWS = 4  # the vectors of `_Lanes`


class _Lanes(NamedTuple):
    """The online softmax's state: vectors with a lane for each of a task's queries."""

    positions: Floats
    maxima: Floats
    totals: Floats
    rescale: Floats  # what the last block's larger maximum did to the sums before it


def scratch_size(layer: LayerArgs, rotary: int) -> int:
    """The floats that a task of `latent_attend` needs."""
    keys = layer.padded + rotary + LINE_WORDS
    by_lane = layer.size + rotary + BLOCK + _STATE_ROWS + 2 * (layer.padded + LINE_WORDS)
    return BLOCK * keys + QUERIES * by_lane


@primitive
def _tile_rows(b: Builder, lanes: int) -> int:
    """The rows of a product's tile: with `QUERIES` lanes each, they fill eight registers."""
    return 8 * lanes // QUERIES


@inline
def _narrow(x: Floats, scale: float, max_value: float, out: Bytes, lanes: Const) -> None:
    y = load(x, 1, lanes) * (1 / scale)
    store(out, from_fp32(maximum(-max_value, minimum(max_value, y))))


@inline
def _write_part(x: Floats, size: int, scale: float, max_value: float, out: Bytes) -> None:
    whole = size - size % LANES
    for i in range(0, whole, LANES):
        _narrow(x + i, scale, max_value, out + i, LANES)
    for i in range(whole, size):
        _narrow(x + i, scale, max_value, out + i, 1)


@kernel
def latent_store(
    t: int,
    q_rotary: Floats,
    kv: Floats,
    layer: LayerArgs,
    rotary: int,
    tokens: TokenArgs,
    angles: Floats,
    paired: int,
    max_value: float,
) -> None:
    """`Ops.latent_store`. A task is one token. The cache holds up to `max_value`."""
    latent, key = row(kv, t), row(kv, t) + layer.size
    for head in range(layer.group):
        rotate(row(q_rotary, t) + head * rotary, row(angles, t), rotary // 2, paired)
    rotate(key, row(angles, t), rotary // 2, paired)
    if tokens.slots[t] < 0:
        return

    block = row(tokens.block_table, tokens.slots[t])[tokens.positions[t] // BLOCK]
    offset, latent_scale, key_scale = tokens.positions[t] % BLOCK, 1.0, 1.0
    if address_of(layer.scales):
        scales = row(layer.scales, block) + 2 * offset
        scales[0] = abs_max(latent, layer.size) / max_value
        scales[1] = abs_max(key, rotary) / max_value
        latent_scale, key_scale = scales[0], scales[1]
    target = row(cast(layer.blocks, KIND), block) + offset * (layer.size + rotary)
    _write_part(latent, layer.size, latent_scale, max_value, target)
    _write_part(key, rotary, key_scale, max_value, target + layer.size)


@inline
def _read_part(x: Bytes, size: int, scale: float, out: Floats) -> None:
    whole = size - size % LANES
    for i in range(0, whole, LANES):
        store(out + i, to_fp32(load(x + i, 1, LANES)) * scale)
    for i in range(whole, size):
        store(out + i, to_fp32(load(x + i, 1, 1)) * scale)


@function
def _read_block(layer: LayerArgs, rotary: int, block: int, count: int, keys: Floats) -> None:
    """Widens a block's first `count` tokens into the rows of `keys`."""
    stored = strided(row(cast(layer.blocks, KIND), block), layer.size + rotary)
    for p in range(count):
        latent_scale, key_scale = 1.0, 1.0
        if address_of(layer.scales):
            scales = row(layer.scales, block) + 2 * p
            latent_scale, key_scale = scales[0], scales[1]
        _read_part(row(stored, p), layer.size, latent_scale, row(keys, p))
        _read_part(row(stored, p) + layer.size, rotary, key_scale, row(keys, p) + layer.size)


@function
def _scores(
    keys: Floats, count: int, queries: Floats, depth: int, upcoming: Bytes, out: Floats
) -> None:
    """out [count, QUERIES] = keys times queries [depth, QUERIES]. It prefetches `upcoming`."""
    rows = _tile_rows(LANES)
    for p in range(0, count, rows):
        sums, tile = full(0, "f32", rows, QUERIES), row(keys, p)
        for d in range(0, depth, 2):  # the latent's and the key's sizes are even
            prefetch(upcoming + p * depth + d * rows, 1, times(2, rows))
            sums = fma(load(tile + d, rows, 1), load(row(queries, d), 1, QUERIES), sums)
            sums = fma(load(tile + d + 1, rows, 1), load(row(queries, d + 1), 1, QUERIES), sums)
        store(row(out, p), sums)


@function
def _softmax(scores: Floats, first_position: int, count: int, lanes: _Lanes) -> None:
    """Turns a block's scores into weights, relative to the largest score so far."""
    positions = load(cast(lanes.positions, "i32"), 1, QUERIES)
    maxima = previous = load(lanes.maxima, 1, QUERIES)
    for p in range(count):
        y = where(positions >= first_position + p, load(row(scores, p), 1, QUERIES), -math.inf)
        store(row(scores, p), y)
        maxima = maximum(y, maxima)
    rescale = exp2(previous - maxima)
    totals = load(lanes.totals, 1, QUERIES) * rescale
    for p in range(count):
        y = exp2(load(row(scores, p), 1, QUERIES) - maxima)
        store(row(scores, p), y)
        totals += y
    store(lanes.maxima, maxima)
    store(lanes.totals, totals)
    store(lanes.rescale, rescale)


@function
def _add_values(
    weights: Floats, keys: Floats, count: int, rescale: Floats, queries: int, size: int, out: Floats
) -> None:
    """out [queries, size] = rescale * out + weights.T times the keys' first `size` columns."""
    rows, width = _tile_rows(LANES), times(2, LANES)
    for column in range(0, size, width):
        for i in range(0, queries, rows):
            sums = load(row(out, i) + column, rows, width) * load(strided(rescale + i, 1), rows, 1)
            for p in range(count):
                by_query = load(strided(row(weights, p) + i, 1), rows, 1)
                sums = fma(by_query, load(row(keys, p) + column, 1, width), sums)
            store(row(out, i) + column, sums)


@inline
def _copy_to_lane(x: Floats, size: int, scale: float, lane: Floats) -> None:
    for d in range(size):
        store(row(lane, d), load(x + d, 1, 1) * scale)


@kernel
def latent_attend(
    task: int,
    scratch: Scratch,
    q_latent: Floats,
    q_rotary: Floats,
    layer: LayerArgs,
    rotary: int,
    tokens: TokenArgs,
    chunk: int,
    splits: int,
    saved: Floats,
    out: Floats,
) -> None:
    """A task is `QUERIES` of a chunk's (token, head) pairs, and one of `splits` of the context.

    With several splits, the partials go to `saved` [tokens * heads, segments * width] for `merge`.
    """
    heads, depth, width = layer.group, layer.size + rotary, layer.padded + LINE_WORDS
    tiles = (chunk * heads + QUERIES - 1) // QUERIES
    split, first, t = task % splits, task // splits % tiles * QUERIES, task // splits // tiles
    count = min(chunk_length(tokens, t, chunk) * heads - first, QUERIES)
    if count <= 0:
        return
    stop = tokens.positions[t] + (first + count - 1) // heads + 1
    num_segments = (stop + SEGMENT - 1) // SEGMENT
    begin, end = num_segments * split // splits, num_segments * (split + 1) // splits
    if begin == end:
        return

    queries = strided(scratch, QUERIES)  # transposed
    scores = row(queries, depth)
    state = row(scores, BLOCK)
    lanes = _Lanes(state, row(state, 1), row(state, 2), row(state, 3))
    partials = strided(row(state, _STATE_ROWS), width)
    accs = row(partials, QUERIES)
    keys = strided(row(accs, QUERIES), layer.padded + rotary + -rotary % LINE_WORDS)
    scale = layer.scale * LOG2_E
    for lane in range(QUERIES):
        pair = first + min(lane, count - 1)  # spare lanes repeat the last query
        token, head = t + pair // heads, pair % heads
        _copy_to_lane(row(q_latent, token) + head * layer.size, layer.size, scale, queries + lane)
        rotated = row(q_rotary, token) + head * rotary
        _copy_to_lane(rotated, rotary, scale, row(queries, layer.size) + lane)
        cast(lanes.positions, "i32")[lane] = tokens.positions[token]
        reset(row(accs, lane), layer, head)

    blocks = row(tokens.block_table, tokens.slots[t])
    for segment in range(begin, end):
        store(lanes.maxima, full(-1e30, "f32", 1, QUERIES))
        store(lanes.totals, full(0, "f32", 1, QUERIES))
        for lane in range(QUERIES):
            reset(row(partials, lane), layer, 0)
        for position in range(segment * SEGMENT, min((segment + 1) * SEGMENT, stop), BLOCK):
            length = min(stop - position, BLOCK)
            upcoming = row(
                cast(layer.blocks, KIND), blocks[min(position + BLOCK, stop - 1) // BLOCK]
            )
            _read_block(layer, rotary, blocks[position // BLOCK], length, keys)
            _scores(keys, length, queries, depth, upcoming, scores)
            _softmax(scores, position, length, lanes)
            _add_values(scores, keys, length, lanes.rescale, count, layer.size, partials)
        for lane in range(count):
            partial = row(partials, lane)
            partial[layer.padded] = lanes.maxima[lane]
            partial[layer.padded + 1] = lanes.totals[lane]
            if splits == 1:
                accumulate(partial, layer.padded, row(accs, lane))
            else:
                copy(partial, row(saved, t * heads + first + lane) + segment * width, width, 1)

    if splits == 1:
        for lane in range(count):
            target = row(out, t + (first + lane) // heads) + (first + lane) % heads * layer.size
            copy(row(accs, lane), target, layer.size, 1 / row(accs, lane)[layer.padded + 1])
