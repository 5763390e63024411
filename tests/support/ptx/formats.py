"""Floating-point formats that numpy lacks or is slow at, and rounding between them.

A 16-bit or 8-bit float is held as its bits, and computed with as a float32.
"""

import numba
import numpy as np

Array = np.ndarray

_EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)
_BYTES = np.arange(256, dtype=np.uint16)
_E4M3 = ((_BYTES & 0x80) << 8 | (_BYTES & 0x7F) << 7).view(np.float16).astype(np.float32) * 256

with np.errstate(invalid="ignore"):
    # The value of each bit pattern.
    VALUES: dict[str, Array] = {
        "f16": _EVERY_HALF.view(np.float16).astype(np.float32),
        "bf16": (_EVERY_HALF.astype(np.uint32) << 16).view(np.float32),
        "e5m2": (_BYTES << 8).view(np.float16).astype(np.float32),
        "e4m3": np.where(_BYTES & 0x7F == 0x7F, np.float32("nan"), _E4M3),
    }


@numba.vectorize(["uint16(float32)"], cache=True)
def _to_bf16(x: float) -> int | np.integer:
    bits = np.float32(x).view(np.uint32)
    return 0x7FFF if x != x else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@numba.vectorize(["uint16(float32)"], cache=True)
def _to_f16(x: float) -> int | np.integer:
    bits = np.int64(np.float32(x).view(np.uint32))
    sign, size = bits >> 16 & 0x8000, bits & 0x7FFFFFFF
    if x != x:
        return 0x7FFF
    if size >= 0x477FF000:  # 65520, halfway from the largest value to 2^16
        return sign | 0x7C00
    if size < 0x38800000:  # a subnormal, whose spacing is that of float32 at 0.5
        return sign | np.int64(np.float32(abs(x) + np.float32(0.5)).view(np.uint32)) - 0x3F000000
    return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13


@numba.vectorize(["float32(float64)"], cache=True)
def _to_odd_f32(x: float) -> np.float32:
    """Rounds an inexact value to its odd neighbour, so that rounding it again is still right."""
    nearest = np.float32(x)
    bits = np.int64(np.float32(nearest).view(np.uint32))
    if nearest != x and x == x:
        bits = (bits - (abs(nearest) > abs(x))) | 1
    return np.uint32(bits).view(np.float32)


@numba.vectorize(["float64(float32, float32, float32)"], cache=True)
def fused_multiply_add(x: float, y: float, z: float) -> float:
    """x * y + z, rounded to odd, so that any narrower format can round it correctly."""
    product = np.float64(x) * np.float64(y)  # exact
    total = product + z
    part = total - product
    error = (product - (total - part)) + (z - part)
    bits = np.float64(total).view(np.int64)
    if abs(error) > 0:
        bits = (bits - ((error < 0) != (total < 0))) | 1
    return np.int64(bits).view(np.float64)


@numba.vectorize(["float32(float32)", "float64(float64)"], cache=True)
def flush(x: float) -> float | np.floating:
    """What `.ftz` does: a float32 subnormal becomes a zero of the same sign."""
    return x * np.float32(0) if abs(x) < 2.0**-126 else x


def widen(bits: Array, kind: str) -> Array:
    if kind in ("f32", "f64"):
        return bits.view(np.float32 if kind == "f32" else np.float64)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return VALUES[kind].take(bits)


def narrow(x: Array, kind: str, rounding: str = "rn") -> Array:
    """The bits of x in a format: the nearest (rn), or towards zero (rz), -inf (rm) or +inf (rp)."""
    if kind == "f64":
        bits = x.astype(np.float64, copy=False).view(np.uint64)
    elif kind == "f32":
        bits = x.astype(np.float32, copy=False).view(np.uint32)
    else:
        single = x if x.dtype == np.float32 else _to_odd_f32(x.astype(np.float64, copy=False))
        bits = _to_bf16(single) if kind == "bf16" else _to_f16(single)
    if rounding == "rn":
        return bits
    nearest, size = np.abs(widen(bits, kind)), np.abs(x.astype(np.float64))
    outwards = x < 0 if rounding == "rm" else x > 0 if rounding == "rp" else False
    return np.where(outwards, bits + (nearest < size), bits - (nearest > size))


def narrow_to_fp8(x: Array, kind: str) -> Array:
    """Rounds to the nearest, ties to even. Beyond the range it saturates, as `.satfinite` does."""
    steps = VALUES[kind][:128]
    steps = steps[np.isfinite(steps)]
    middles = (steps[:-1] + steps[1:]) / 2
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    code = np.where(below % 2 == 0, below, above) | np.signbit(x) << 7
    return np.where(np.isnan(x), 0x7F, code).astype(np.uint16)
