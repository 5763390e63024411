"""The paged KV cache, as kernels see it.

A block holds for each head its values, [BLOCK, size], and then its keys, transposed. In an "i16"
cache each 32-bit word is a pair that one instruction multiplies and adds: two neighbouring
dimensions of a key, or one dimension of the values at offsets p and p + BLOCK / 2.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import BLOCK, KIND, LANES
from tgi_py.kernels.cpu.native.language import Bytes, Floats, Ints, inline
from tgi_py.kernels.cpu.native.maths import read
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    cast,
    fma,
    full,
    maximum,
    reduce_max,
    reduce_sum,
    row,
)

NO_WINDOW = 2**31 - 1

# Bounds on 16-bit operands, which keep every sum of products under 2**31.
INT16_MAX = 32767
MAX_NORM = 46000  # the Euclidean norm of a query or a key
MAX_VALUE = 16383  # an element of a value
MAX_TOTAL_WEIGHT = 130000  # the sum of a query's attention weights in one segment


class LayerArgs(NamedTuple):
    """One layer's KV cache and attention constants, as a kernel's argument."""

    blocks: Bytes  # [blocks, KV heads, 2, BLOCK * size]
    scales: Floats  # [blocks, KV heads, 2, BLOCK], for an integer or 8-bit cache
    kv_heads: int
    group: int  # query heads for each KV head
    size: int  # of a head
    padded: int  # the size, rounded up to BLOCK; a query or a partial has one more cache line
    scale: float
    window: int
    cap: float
    slopes: Floats
    chunked: int
    sinks: Floats


class TokenArgs(NamedTuple):
    """A step's tokens, as a kernel's argument: see `Batch`."""

    count: int  # type: ignore[assignment]
    slots: Ints
    positions: Ints
    block_table: Ints
    last_visible: Ints  # the positions again, where attention is causal


@inline
def block_data(layer: LayerArgs, block: int, kv_head: int, keys: int) -> Bytes:
    """A head's keys in a block if `keys` is 1, or its values if it is 0."""
    return row(cast(layer.blocks, KIND), block) + (2 * kv_head + keys) * BLOCK * layer.size


@inline
def block_scales(layer: LayerArgs, block: int, kv_head: int, keys: int) -> Floats:
    return row(layer.scales, block) + (2 * kv_head + keys) * BLOCK


@inline
def window_at(layer: LayerArgs, position: int) -> int:
    """The most positions that a token here sees, itself included."""
    return position % layer.window + 1 if layer.chunked else layer.window


@inline
def first_visible(layer: LayerArgs, position: int) -> int:
    return max(position - window_at(layer, position) + 1, 0)


@inline
def abs_max(x: Floats, size: int) -> float:
    maxima = full(1e-12, "f32", 1, LANES)
    for i in range(0, size, LANES):
        maxima = maximum(absolute(read(x, i, size, 0)), maxima)
    return reduce_max(maxima)


@inline
def int16_scale(x: Floats, size: int) -> float:
    """The scale with which a query or a key is quantised to 16 bits."""
    squares = full(0, "f32", 1, LANES)
    for i in range(0, size, LANES):
        y = read(x, i, size, 0)
        squares = fma(y, y, squares)
    return max(math.sqrt(reduce_sum(squares)) / MAX_NORM, abs_max(x, size) / INT16_MAX)
