"""The paged KV cache, as kernels see it.

A block holds for each head its values, [BLOCK, size], and then its keys, transposed. In an "i16"
cache each 32-bit word is a pair that one instruction multiplies and adds: two neighbouring
dimensions of a key, or one dimension of the values at places p and p + BLOCK / 2.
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
    largest,
    maximum,
    row,
    total,
)

# Bounds on 16-bit operands, which keep every sum of products under 2**31.
MOST = 32767
LONGEST = 46000  # of a query or a key
MOST_VALUE = 16383
TOTAL_WEIGHT = 130000  # of a segment's values


class Layer(NamedTuple):
    """One layer's attention and cache."""

    blocks: Bytes  # [blocks, KV heads, 2, BLOCK * size]
    scales: Floats  # [blocks, KV heads, 2, BLOCK], for an integer or 8-bit cache
    kv_heads: int
    group: int
    size: int
    padded: int  # the size, rounded up to BLOCK; a query or a part has LINE more floats
    scale: float
    window: int
    cap: float
    slopes: Floats


class Tokens(NamedTuple):
    count: int  # type: ignore[assignment]
    slots: Ints
    positions: Ints
    block_table: Ints


@inline
def cached(layer: Layer, block: int, kv_head: int, keys: int) -> Bytes:
    return row(cast(layer.blocks, KIND), block) + (2 * kv_head + keys) * BLOCK * layer.size


@inline
def cached_scales(layer: Layer, block: int, kv_head: int, keys: int) -> Floats:
    return row(layer.scales, block) + (2 * kv_head + keys) * BLOCK


@inline
def peak(x: Floats, size: int) -> float:
    most = full(1e-12, "f32", 1, LANES)
    for i in range(0, size, LANES):
        most = maximum(absolute(read(x, i, size, 0)), most)
    return largest(most)


@inline
def unit_of_key(x: Floats, size: int) -> float:
    """What 1 stands for when a query or a key is rounded to 16 bits."""
    squares = full(0, "f32", 1, LANES)
    for i in range(0, size, LANES):
        y = read(x, i, size, 0)
        squares = fma(y, y, squares)
    return max(math.sqrt(total(squares)) / LONGEST, peak(x, size) / MOST)
