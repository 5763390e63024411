"""RoPE on queries and keys, and the write to the KV cache. A task is one token."""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.cache import (
    MAX_VALUE,
    LayerArgs,
    TokenArgs,
    abs_max,
    block_data,
    block_scales,
    int16_scale,
)
from tgi_py.kernels.cpu.native.constants import BLOCK, KIND, LANES
from tgi_py.kernels.cpu.native.language import Bytes, Floats, Scratch, Tile, inline, kernel
from tgi_py.kernels.cpu.native.maths import copy, read, write
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    address_of,
    bits,
    cast,
    convert,
    load,
    maximum,
    minimum,
    round_nearest,
    row,
    store,
)


class ScalingArgs(NamedTuple):
    """`QueryScaling`, as a kernel's argument. A `beta` of 0 is off."""

    beta: float
    period: int
    offset: int


@inline
def rotate(x: Floats, angles: Floats, n: int, paired: int) -> None:
    if paired:
        for i in range(n):
            a, b, cos, sin = x[2 * i], x[2 * i + 1], angles[i], angles[n + i]
            x[2 * i], x[2 * i + 1] = a * cos - b * sin, b * cos + a * sin
    else:
        for i in range(0, n, LANES):
            low, high = read(x, i, n, 0), read(x + n, i, n, 0)
            cosines, sines = read(angles, i, n, 0), read(angles + n, i, n, 0)
            write(x, i, n, low * cosines - high * sines)
            write(x + n, i, n, high * cosines + low * sines)


@inline
def _round_float(x: Tile, mantissa: int, min_normal: float) -> Tile:
    """Rounds to `mantissa` bits, in a format whose smallest normal number is `min_normal`."""
    binade = bits(bits(maximum(min_normal, absolute(x)), "i32") & 0x7F800000, "f32")
    step = binade * (1 / (1 << mantissa))
    return round_nearest(x / step) * step


@inline
def from_fp32(x: Tile) -> Tile:
    """fp32 values as KIND: the inverse of `to_fp32`."""
    if KIND == "i8" or KIND == "i16":
        return convert(convert(round_nearest(x), "i32"), KIND)
    if KIND == "e5m2":
        return convert(bits(convert(_round_float(x, 2, 2.0**-14), "f16"), "i16") >> 8, KIND)
    if KIND == "e4m3":
        half = bits(convert(_round_float(x, 3, 2.0**-6) / 256, "f16"), "i16")
        return convert((half >> 7) & 0x7F | (half >> 8) & 0x80, KIND)
    if KIND == "bf16":
        return convert(bits(_round_float(x, 7, 2.0**-100), "i32") >> 16, KIND)
    return convert(x, KIND)


@inline
def _quant_scale(x: Floats, size: int, keys: int, max_value: float) -> float:
    """The scale with which a key or a value is quantised."""
    if KIND == "i16":
        return int16_scale(x, size) if keys else abs_max(x, size) / MAX_VALUE
    return abs_max(x, size) / max_value


@inline
def _scatter(x: Bytes, count: int, target: Bytes, stride: int) -> None:
    for i in range(count):
        store(target + i * stride, load(x + i, 1, 1))


@inline
def _write_head(x: Bytes, size: int, keys: int, offset: int, target: Bytes) -> None:
    """Writes one head's key or value at its offset in a block: see `cache` for the layout."""
    if KIND == "i16":
        if keys:
            _scatter(cast(x, "i32"), size // 2, cast(target, "i32") + offset, BLOCK)
        else:
            _scatter(x, size, target + offset % (BLOCK // 2) * 2 * size + offset // (BLOCK // 2), 2)
    elif keys:
        _scatter(x, size, target + offset, BLOCK)
    else:
        _scatter(x, size, target + offset * size, 1)


@kernel
def rope_store(
    t: int,
    scratch: Scratch,
    qkv: Floats,
    layer: LayerArgs,
    tokens: TokenArgs,
    clip: float,
    angles: Floats,
    n: int,
    paired: int,
    scaling: ScalingArgs,
    kv_heads: int,
    max_value: float,
) -> None:
    """`Ops.rope_store`. `kv_heads` are those in `qkv`; the cache holds up to `max_value`."""
    x, size, heads = row(qkv, t), layer.size, layer.kv_heads * layer.group
    if clip:
        width = (heads + 2 * kv_heads) * size
        for i in range(0, width, LANES):
            write(x, i, width, maximum(-clip, minimum(clip, read(x, i, width, 0))))
    for head in range(heads + kv_heads):
        rotate(x + head * size, row(angles, t), n, paired)
    if scaling.beta:
        periods = (tokens.positions[t] + scaling.offset) // scaling.period
        copy(x, x, heads * size, 1 + scaling.beta * math.log(1.0 + periods))
    if tokens.slots[t] < 0:
        return

    block = row(tokens.block_table, tokens.slots[t])[tokens.positions[t] // BLOCK]
    offset, converted = tokens.positions[t] % BLOCK, cast(scratch, KIND)
    for head in range(2 * kv_heads):
        source, scale = x + (heads + head) * size, 1.0
        kv_head, keys = head % layer.kv_heads, head < layer.kv_heads
        if address_of(layer.scales):
            scale = _quant_scale(source, size, keys, max_value)
            block_scales(layer, block, kv_head, keys)[offset] = scale
        for i in range(0, size, LANES):
            y = read(source, i, size, 0) * (1 / scale)
            store(converted + i, from_fp32(maximum(-max_value, minimum(max_value, y))))
        _write_head(converted, size, keys, offset, block_data(layer, block, kv_head, keys))
