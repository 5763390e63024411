"""Rotates queries and keys, and stores keys and values. A task is one token."""

from tgi_py.kernels.cpu.native.cache import (
    MOST_VALUE,
    Layer,
    Tokens,
    cached,
    cached_scales,
    peak,
    unit_of_key,
)
from tgi_py.kernels.cpu.native.constants import BLOCK, KIND, LANES
from tgi_py.kernels.cpu.native.language import Bytes, Floats, Scratch, Tile, inline, kernel
from tgi_py.kernels.cpu.native.maths import read, write
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    address_of,
    bits,
    cast,
    convert,
    load,
    maximum,
    minimum,
    nearest,
    row,
    store,
)


@inline
def _rotate(x: Floats, angles: Floats, n: int, paired: int) -> None:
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
def _round_float(x: Tile, mantissa: int, smallest: float) -> Tile:
    """Rounds to `mantissa` bits, in a format whose least normal number is `smallest`."""
    binade = bits(bits(maximum(smallest, absolute(x)), "i32") & 0x7F800000, "f32")
    step = binade * (1 / (1 << mantissa))
    return nearest(x / step) * step


@inline
def _narrow(x: Tile) -> Tile:
    """The inverse of `widen`."""
    if KIND == "i8" or KIND == "i16":
        return convert(convert(nearest(x), "i32"), KIND)
    if KIND == "e5m2":
        return convert(bits(convert(_round_float(x, 2, 2.0**-14), "f16"), "i16") >> 8, KIND)
    if KIND == "e4m3":
        half = bits(convert(_round_float(x, 3, 2.0**-6) / 256, "f16"), "i16")
        return convert((half >> 7) & 0x7F | (half >> 8) & 0x80, KIND)
    if KIND == "bf16":
        return convert(bits(_round_float(x, 7, 2.0**-100), "i32") >> 16, KIND)
    return convert(x, KIND)


@inline
def _unit(x: Floats, size: int, keys: int, most: float) -> float:
    if KIND == "i16":
        return unit_of_key(x, size) if keys else peak(x, size) / MOST_VALUE
    return peak(x, size) / most


@inline
def _scatter(x: Bytes, count: int, to: Bytes, stride: int) -> None:
    for i in range(count):
        store(to + i * stride, load(x + i, 1, 1))


@inline
def _put(x: Bytes, size: int, keys: int, place: int, to: Bytes) -> None:
    if KIND == "i16":
        if keys:
            _scatter(cast(x, "i32"), size // 2, cast(to, "i32") + place, BLOCK)
        else:
            _scatter(x, size, to + place % (BLOCK // 2) * 2 * size + place // (BLOCK // 2), 2)
    elif keys:
        _scatter(x, size, to + place, BLOCK)
    else:
        _scatter(x, size, to + place * size, 1)


@kernel
def rope_store(
    t: int,
    scratch: Scratch,
    qkv: Floats,
    layer: Layer,
    tokens: Tokens,
    clip: float,
    angles: Floats,
    n: int,
    paired: int,
    most: float,
) -> None:
    """`most` is the largest value that the cache can hold."""
    x, size, heads = row(qkv, t), layer.size, layer.kv_heads * layer.group
    if clip:
        width = (heads + 2 * layer.kv_heads) * size
        for i in range(0, width, LANES):
            write(x, i, width, maximum(-clip, minimum(clip, read(x, i, width, 0))))
    for head in range(heads + layer.kv_heads):
        _rotate(x + head * size, row(angles, t), n, paired)
    if tokens.slots[t] < 0:
        return

    block = row(tokens.block_table, tokens.slots[t])[tokens.positions[t] // BLOCK]
    place, narrow = tokens.positions[t] % BLOCK, cast(scratch, KIND)
    for head in range(2 * layer.kv_heads):
        source, scale = x + (heads + head) * size, 1.0
        kv_head, keys = head % layer.kv_heads, head < layer.kv_heads
        if address_of(layer.scales):
            scale = _unit(source, size, keys, most)
            cached_scales(layer, block, kv_head, keys)[place] = scale
        for i in range(0, size, LANES):
            y = read(source, i, size, 0) * (1 / scale)
            store(narrow + i, _narrow(maximum(-most, minimum(most, y))))
        _put(narrow, size, keys, place, cached(layer, block, kv_head, keys))
