"""Attention over the paged KV cache.

The context is divided into segments at fixed positions, and each gives a query a partial result
(see `segments`). Partials are accumulated in order, as in flash decoding, so the result is the same
whether one thread or many made them, and whatever other queries shared the tile.
"""

from tgi_py.kernels.cpu.native.cache import LayerArgs, TokenArgs
from tgi_py.kernels.cpu.native.constants import BLOCK, LANES, LINE_WORDS, SEGMENT, TILE_ROWS
from tgi_py.kernels.cpu.native.language import Floats, Scratch, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import copy, exp2
from tgi_py.kernels.cpu.native.segments import (
    QueryTile,
    prefetch_piece,
    prepare_query,
    segment_partials,
)
from tgi_py.kernels.cpu.native.vector import fma, full, load, reduce_sum, row, store, strided


@inline
def _reset(acc: Floats, padded: int) -> None:
    for d in range(0, padded + LINE_WORDS, LANES):
        store(acc + d, full(0, "f32", 1, LANES))
    acc[padded] = -1e30


@function
def _accumulate(partial: Floats, padded: int, acc: Floats) -> None:
    """Adds a partial to the accumulator, rescaling both to the larger maximum score."""
    if partial[padded + 1] == 0:  # the query sees nothing of this segment
        return
    max_score = max(partial[padded], acc[padded])
    acc_scale = reduce_sum(exp2(full(acc[padded] - max_score, "f32", 1, 1)))
    partial_scale = reduce_sum(exp2(full(partial[padded] - max_score, "f32", 1, 1)))
    for d in range(0, padded, BLOCK):
        store(
            acc + d,
            fma(load(partial + d, 1, BLOCK), partial_scale, load(acc + d, 1, BLOCK) * acc_scale),
        )
    acc[padded], acc[padded + 1] = (
        max_score,
        partial[padded + 1] * partial_scale + acc[padded + 1] * acc_scale,
    )


@inline
def _chunk_length(tokens: TokenArgs, t: int, chunk: int) -> int:
    """The tokens in t's task: none, unless t starts a row or a multiple of `chunk`."""
    slot, position = tokens.slots[t], tokens.positions[t]
    if slot < 0 or (t > 0 and tokens.slots[t - 1] == slot and position % chunk):
        return 0
    num_tokens, max_length = 1, min(tokens.count - t, chunk - position % chunk)
    while num_tokens < max_length and tokens.slots[t + num_tokens] == slot:
        num_tokens += 1
    return num_tokens


@kernel
def attend(
    task: int,
    scratch: Scratch,
    q: Floats,
    layer: LayerArgs,
    tokens: TokenArgs,
    chunk: int,
    splits: int,
    saved: Floats,
    out: Floats,
) -> None:
    """A task is a chunk of tokens, a KV head and one of `splits` ranges of the context.

    With several splits, the partials go to `saved` [tokens * heads, segments * width] for `merge`.
    """
    split, t, kv_head = task % splits, task // splits % tokens.count, task // splits // tokens.count
    length = _chunk_length(tokens, t, chunk)
    if length == 0:
        return
    position, group, width = tokens.positions[t], layer.group, layer.padded + LINE_WORDS
    first_segment = max(position - layer.window + 1, 0) // SEGMENT
    num_segments = (position + length - 1) // SEGMENT + 1 - first_segment
    begin, end = (
        first_segment + num_segments * split // splits,
        first_segment + num_segments * (split + 1) // splits,
    )
    if begin == end:
        return

    count = length * group
    scores = strided(scratch, SEGMENT + LINE_WORDS)
    partials = strided(row(scores, TILE_ROWS), width)
    queries = row(partials, TILE_ROWS)
    accs = row(queries, count)
    for i in range(count):
        query = row(q, t + i // group) + (kv_head * group + i % group) * layer.size
        prepare_query(query, layer, row(queries, i))
        _reset(row(accs, i), layer.padded)

    blocks = row(tokens.block_table, tokens.slots[t])
    for segment in range(begin, end):
        for first in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            low = max(segment * SEGMENT, position + first // group - layer.window + 1)
            high = min((segment + 1) * SEGMENT, position + (first + rows - 1) // group + 1)
            if low >= high:
                continue
            tile = QueryTile(
                first, rows, position, kv_head, blocks, count <= 2 * TILE_ROWS and first == 0
            )
            if segment == begin:
                prefetch_piece(layer, tile, low // BLOCK, 1, 0, 1)
            segment_partials(row(queries, first), layer, tile, low, high, scores, partials)
            for i in range(first, first + rows):
                if splits == 1:
                    _accumulate(row(partials, i - first), layer.padded, row(accs, i))
                else:
                    head = ((t + i // group) * layer.kv_heads + kv_head) * group + i % group
                    copy(
                        row(partials, i - first),
                        row(saved, head) + segment * width,
                        layer.padded + 2,
                        1,
                    )

    if splits == 1:
        for i in range(count):
            target = row(out, t + i // group) + (kv_head * group + i % group) * layer.size
            copy(row(accs, i), target, layer.size, 1 / row(accs, i)[layer.padded + 1])


@kernel
def merge(
    task: int, acc: Scratch, layer: LayerArgs, tokens: TokenArgs, saved: Floats, out: Floats
) -> None:
    """Accumulates the partials that `attend` saved. A task is one head of one token."""
    heads = layer.kv_heads * layer.group
    t, position = task // heads, tokens.positions[task // heads]
    if tokens.slots[t] < 0:
        return
    _reset(acc, layer.padded)
    for segment in range(max(position - layer.window + 1, 0) // SEGMENT, position // SEGMENT + 1):
        _accumulate(row(saved, task) + segment * (layer.padded + LINE_WORDS), layer.padded, acc)
    copy(acc, row(out, t) + task % heads * layer.size, layer.size, 1 / acc[layer.padded + 1])
