"""Round-to-nearest quantisation of weights, for `--quantize`. A task is one row.

KIND is the codes' kind. The arithmetic is that of `weights.quantize`, which other devices use.
"""

from tgi_py.kernels.cpu.native.constants import KIND
from tgi_py.kernels.cpu.native.language import Bytes, Ints, Tile, inline, kernel
from tgi_py.kernels.cpu.native.rope import from_fp32
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    bits,
    cast,
    convert,
    full,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    round_nearest,
    row,
    store,
    where,
)

SPAN = 32  # weights in a tile; a group is a whole number of spans
FP16, BF16, FP32 = range(3)  # the types that weights may have
_MAX_E4M3 = 448
_MAX_FLOAT = 3.4e38


@inline
def _read(weights: Bytes, dtype: int, r: int, at: int) -> Tile:
    if dtype == FP16:
        return convert(load(row(cast(weights, "f16"), r) + at, 1, SPAN), "f32")
    if dtype == BF16:
        halves = load(row(cast(weights, "i16"), r) + at, 1, SPAN)
        return bits(convert(halves, "i32") << 16, "f32")
    return load(row(cast(weights, "f32"), r) + at, 1, SPAN)


@inline
def _one_lane(x: float) -> Tile:
    return full(x, "f32", 1, 1)


@inline
def _inverse(scale: Tile) -> Tile:
    """1 / scale, with 0 for a group of zeros."""
    inverse = 1 / scale
    return where(absolute(inverse) < _MAX_FLOAT, inverse, 0)


@inline
def _clamp(x: Tile, low: float, high: float) -> Tile:
    return minimum(maximum(x, low), high)


@inline
def _abs_max(weights: Bytes, dtype: int, r: int, start: int, end: int) -> Tile:
    """NaN if any weight is, so that a broken checkpoint does not look like a good one."""
    maxima = zeros = full(0, "f32", 1, SPAN)
    for at in range(start, end, SPAN):
        x = _read(weights, dtype, r, at)
        maxima, zeros = maximum(absolute(x), maxima), zeros + x * 0
    return _one_lane(reduce_max(maxima) + reduce_sum(zeros))


@inline
def _store_nibbles(codes: Bytes, at: int, values: Tile) -> None:
    pairs = bits(convert(values, "i8"), "i16")
    store(cast(codes, "i8") + at // 2, convert(pairs | pairs >> 4, "i8"))


@inline
def _int4(x: Tile, at: int, codes: Bytes) -> Tile:
    """Quantises a group of one span, and returns the least-squares scale for its codes."""
    high, depth = reduce_max(x), reduce_max(0 - x)
    largest = _one_lane(high if high > depth else -depth)
    rounded = _clamp(round_nearest(x * _inverse(largest / -8)), -8, 7)
    _store_nibbles(codes, at, convert(rounded + 8, "i32"))
    return _one_lane(reduce_sum(x * rounded)) / max(reduce_sum(rounded * rounded), 1.0)


@inline
def _table_codes(cells: Tile, first_cells: Ints) -> Tile:
    codes = full(0, "i32", 1, SPAN)
    for code in range(1, 16):
        codes = where(cells < first_cells[code], codes, code)
    return codes


@kernel
def quantize_weights(
    r: int,
    weights: Bytes,
    dtype: int,
    groups: int,
    group: int,
    first_cells: Ints,
    grid_steps: int,
    codes: Bytes,
    scales: Bytes,
    half_scales: int,
) -> None:
    """A table's code k has the cells from `first_cells[k]` on, in a grid over [-1, 1]."""
    out = row(codes, r)
    for g in range(groups):
        start, end = g * group, (g + 1) * group
        if KIND == "nibble":
            scale = _int4(_read(weights, dtype, r, start), start, out)
        else:
            scale = _abs_max(weights, dtype, r, start, end)
            if KIND != "table":
                scale = scale / (_MAX_E4M3 if KIND == "e4m3" else 127)
        if half_scales:
            store(row(cast(scales, "f16"), r) + g, convert(scale, "f16"))
            scale = convert(convert(scale, "f16"), "f32")
        else:
            store(row(cast(scales, "f32"), r) + g, scale)

        if KIND == "table":
            inverse = _inverse(scale) * grid_steps
            for at in range(start, end, SPAN):
                cells = _read(weights, dtype, r, at) * inverse + grid_steps
                whole = convert(_clamp(cells, 0, 2 * grid_steps), "i32")
                _store_nibbles(out, at, _table_codes(whole, first_cells))
        elif KIND != "nibble":
            inverse, limit = _inverse(scale), _MAX_E4M3 if KIND == "e4m3" else 127
            for at in range(start, end, SPAN):
                x = _clamp(_read(weights, dtype, r, at) * inverse, -limit, limit)
                store(cast(out, KIND) + at, from_fp32(x))
