"""How attention's work is divided, and how its partial results are combined.

The context is divided into segments at fixed positions, and each gives a query a partial result:
its weighted values, then its maximum score and its sum of weights. Partials are accumulated in
order, as in flash decoding, so the result is the same whether one thread or many made them, and
whatever other queries shared the tile.
"""

from tgi_py.kernels.cpu.native.cache import LayerArgs, TokenArgs, first_visible
from tgi_py.kernels.cpu.native.constants import BLOCK, LANES, LINE_WORDS, SEGMENT
from tgi_py.kernels.cpu.native.language import Floats, Scratch, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2
from tgi_py.kernels.cpu.native.vector import address_of, fma, full, load, reduce_sum, row, store


@inline
def reset(acc: Floats, layer: LayerArgs, head: int) -> None:
    """Empties an accumulator. A sink is a score of weight 1, whose value is 0."""
    for d in range(0, layer.padded + LINE_WORDS, LANES):
        store(acc + d, full(0, "f32", 1, LANES))
    acc[layer.padded] = -1e30
    if address_of(layer.sinks):
        acc[layer.padded], acc[layer.padded + 1] = layer.sinks[head] * LOG2_E, 1


@function
def accumulate(partial: Floats, padded: int, acc: Floats) -> None:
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
def chunk_length(tokens: TokenArgs, t: int, chunk: int) -> int:
    """The tokens in t's task: none, unless t starts a row or a multiple of `chunk`."""
    slot, position = tokens.slots[t], tokens.positions[t]
    if slot < 0 or (t > 0 and tokens.slots[t - 1] == slot and position % chunk):
        return 0
    num_tokens, max_length = 1, min(tokens.count - t, chunk - position % chunk)
    while num_tokens < max_length and tokens.slots[t + num_tokens] == slot:
        num_tokens += 1
    return num_tokens


@kernel
def merge(
    task: int, acc: Scratch, layer: LayerArgs, tokens: TokenArgs, saved: Floats, out: Floats
) -> None:
    """Accumulates the partials that attention saved. A task is one head of one token."""
    heads = layer.kv_heads * layer.group
    t, position = task // heads, tokens.positions[task // heads]
    if tokens.slots[t] < 0:
        return
    reset(acc, layer, task % heads)
    first, last = first_visible(layer, position), tokens.last_visible[t]
    for segment in range(first // SEGMENT, last // SEGMENT + 1):
        accumulate(row(saved, task) + segment * (layer.padded + LINE_WORDS), layer.padded, acc)
    copy(acc, row(out, t) + task % heads * layer.size, layer.size, 1 / acc[layer.padded + 1])
