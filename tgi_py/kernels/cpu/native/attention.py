"""Attention over the paged KV cache.

The context is cut into segments at fixed positions, and each gives a query a part. Parts are folded
together in order, so the result is the same whether one thread or many made them, and whatever
other queries shared the tile.
"""

from tgi_py.kernels.cpu.native.cache import Layer, Tokens
from tgi_py.kernels.cpu.native.constants import BLOCK, LANES, LINE, SEGMENT, TILE_ROWS
from tgi_py.kernels.cpu.native.language import Floats, Scratch, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import copy, exp2
from tgi_py.kernels.cpu.native.segments import Queries, fetch_share, prepare_query, segment_parts
from tgi_py.kernels.cpu.native.vector import fma, full, load, row, store, strided, total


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
        prepare_query(query, layer, row(queries, i))
        _reset(row(wholes, i), layer.padded)

    blocks = row(tokens.block_table, tokens.slots[t])
    for segment in range(begin, end):
        for first in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            low = max(segment * SEGMENT, position + first // group - layer.window + 1)
            high = min((segment + 1) * SEGMENT, position + (first + rows - 1) // group + 1)
            if low >= high:
                continue
            tile = Queries(
                first, rows, position, kv_head, blocks, count <= 2 * TILE_ROWS and first == 0
            )
            if segment == begin:
                fetch_share(layer, tile, low // BLOCK, 1, 0, 1)
            segment_parts(row(queries, first), layer, tile, low, high, scores, parts)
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
