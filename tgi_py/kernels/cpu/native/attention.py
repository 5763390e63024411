"""Attention over the paged KV cache, a segment of the context at a time: see `partials`."""

from tgi_py.kernels.cpu.native.cache import LayerArgs, TokenArgs, first_visible
from tgi_py.kernels.cpu.native.constants import BLOCK, LINE_WORDS, SEGMENT, TILE_ROWS
from tgi_py.kernels.cpu.native.language import Floats, Scratch, kernel
from tgi_py.kernels.cpu.native.maths import copy
from tgi_py.kernels.cpu.native.partials import accumulate, chunk_length, reset
from tgi_py.kernels.cpu.native.segments import (
    QueryTile,
    prefetch_piece,
    prepare_query,
    segment_partials,
)
from tgi_py.kernels.cpu.native.vector import row, strided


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
    length = chunk_length(tokens, t, chunk)
    if length == 0:
        return
    position, group, width = tokens.positions[t], layer.group, layer.padded + LINE_WORDS
    first_segment = first_visible(layer, position) // SEGMENT
    last_visible = tokens.last_visible + t
    num_segments = last_visible[length - 1] // SEGMENT + 1 - first_segment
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
        head = kv_head * group + i % group
        prepare_query(row(q, t + i // group) + head * layer.size, layer, row(queries, i))
        reset(row(accs, i), layer, head)

    blocks = row(tokens.block_table, tokens.slots[t])
    for segment in range(begin, end):
        for first in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            low = max(segment * SEGMENT, first_visible(layer, position + first // group))
            high = min((segment + 1) * SEGMENT, last_visible[(first + rows - 1) // group] + 1)
            if low >= high:
                continue
            memory_bound = count <= 2 * TILE_ROWS and first == 0
            tile = QueryTile(first, rows, position, last_visible, kv_head, blocks, memory_bound)
            if segment == begin:
                prefetch_piece(layer, tile, low // BLOCK, 1, 0, 1)
            segment_partials(row(queries, first), layer, tile, low, high, scores, partials)
            for i in range(first, first + rows):
                if splits == 1:
                    accumulate(row(partials, i - first), layer.padded, row(accs, i))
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
