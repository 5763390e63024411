"""Elementwise functions of tiles, and access to rows whose length is no multiple of a vector."""

import math

from tgi_py.kernels.cpu.native.constants import KIND, LANES
from tgi_py.kernels.cpu.native.language import Floats, Tile, inline
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    bits,
    convert,
    fma,
    iota,
    load,
    load_where,
    minimum,
    store,
    store_where,
    where,
)

LOG2_E = math.log2(math.e)
SHIFTER = 1.5 * 2**23  # adding it leaves an integer in the low bits
_ROUNDER = SHIFTER + 127  # the same, with fp32's bias
_MIN_ROUNDED = 0x4B400000 - 80  # the bits of SHIFTER - 80


@inline
def read(x: Floats, at: int, end: int, fill: float) -> Tile:
    """A vector from x[at:end], padded with `fill`."""
    if at + LANES <= end:
        return load(x + at, 1, LANES)
    return load_where(x + at, iota(LANES) < end - at, fill)


@inline
def write(x: Floats, at: int, end: int, values: Tile) -> None:
    """Stores a vector at x[at:end], leaving out the lanes beyond `end`."""
    if at + LANES <= end:
        store(x + at, values)
    else:
        store_where(x + at, iota(LANES) < end - at, values)


@inline
def copy(x: Floats, out: Floats, width: int, scale: float) -> None:
    for i in range(0, width, LANES):
        write(out, i, width, read(x, i, width, 0) * scale)


@inline
def exp2(x: Tile) -> Tile:
    """2**x for x up to 127. Tiny results are 0, since subnormal numbers are slow."""
    x = where(x < -80, -127, x)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    y = fma(fma(fma(f, 1.5353362e-4, 1.3398874e-3), f, 9.6184374e-3), f, 5.5503325e-2)
    y = fma(fma(fma(y, f, 2.4022648e-1), f, 6.9314720e-1), f, 1)
    return y * bits(bits(rounded, "i32") << 23, "f32")


@inline
def rough_exp2(x: Tile) -> Tile:
    """2**x for x up to 0, within 1e-4. Most of it leaves the multipliers free."""
    rounded = x + SHIFTER
    f = x - (rounded - SHIFTER)
    y = fma(fma(fma(f, 5.5171669e-2, 2.4261112e-1), f, 6.9326099e-1), f, 9.9992807e-1)
    exponent = bits(rounded, "i32")
    scaled = bits(y, "i32") + (exponent << 23)
    return bits(where(exponent < _MIN_ROUNDED, 0, scaled), "f32")


@inline
def sigmoid(x: Tile) -> Tile:
    return 1 / (exp2(minimum(126, x * -LOG2_E)) + 1)


@inline
def soft_cap(x: Tile, cap: float) -> Tile:
    """cap * tanh(x / cap)"""
    return (sigmoid(x * (2 / cap)) - 0.5) * (2 * cap)


@inline
def normal_cdf(x: Tile) -> Tile:
    """The standard normal CDF, by Abramowitz and Stegun's formula 7.1.26."""
    t = 1 / fma(absolute(x), 0.3275911 / math.sqrt(2), 1)
    y = fma(
        fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592
    )
    tail = y * t * exp2(x * x * (-0.5 * LOG2_E)) * 0.5
    return where(x < 0, tail, 1 - tail)


@inline
def to_fp32(x: Tile) -> Tile:
    """Values that are stored as KIND, in fp32."""
    if KIND == "e5m2":  # the high byte of an fp16
        return convert(bits(convert(x, "i16") << 8, "f16"), "f32")
    if KIND == "e4m3":  # as an fp16 with a shorter exponent, it reads 256 times too small
        return convert(bits((convert(x, "i16") << 7) & ~0x4000, "f16"), "f32") * 256
    if KIND == "bf16":
        return bits(convert(x, "i32") << 16, "f32")
    return convert(x, "f32")
