"""Matmul micro-kernels: a few rows of inputs times a few panels of weights, in registers.

A panel is PANEL outputs wide and is stored transposed, so each step along the inputs reads the
next addresses. Integer codes are transposed in 32-bit words, of 4 or 8 consecutive codes.
Each output is one chain of multiply-adds in the order of the inputs, whatever the tile's shape.
"""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import (
    DOT,
    FAST_SUBNORMALS,
    ISA,
    KIND,
    METHOD,
    PANEL,
    STREAMS,
    UNROLL,
)
from tgi_py.kernels.cpu.native.instructions import look_up
from tgi_py.kernels.cpu.native.language import Bytes, Const, Floats, Ints, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.maths import to_fp32
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    bits,
    cast,
    convert,
    flatten,
    fma,
    full,
    interleave,
    join,
    load,
    prefetch,
    row,
    stream,
    strided,
    times,
)

FP16_SCALES, BF16_SCALES, FP32_SCALES = range(3)


class MatrixArgs(NamedTuple):
    """A packed matrix, as a kernel's argument."""

    weights: Bytes  # [panels, depth or words, PANEL]
    scales: Bytes  # [panels, groups, PANEL]
    zeros: Bytes  # the same
    table: Floats  # [panels, 16]
    bias: Floats
    outputs: int
    depth: int
    group: int
    scale_kind: int
    line_bytes: int  # of one row of a panel's weights
    panel_bytes: int
    escapes: Ints = None  # for `compact`: [count, 2], a place in a panel and a value
    escape_starts: Ints = None  # [panels + 1]


class PrefetchPlan(NamedTuple):
    """Which weights to prefetch, while a tile uses others."""

    ahead: int  # bytes beyond the panel's start, at first
    lag: int  # bytes by which that lead shrinks with each line of the panel


@inline
def bf16_values(weights: Tile) -> Tile:
    """The even lanes in fp32, by a shift, and then the odd, by a mask. `interleave` undoes that."""
    words = bits(weights, "i32")
    return bits(join(words << 16, words & -0x10000), "f32")


@inline
def _dense_step(x: Floats, w: Bytes, sums: Tile, rows: Const, panels: Const) -> Tile:
    weights = flatten(load(w, panels, PANEL))
    if KIND == "bf16":
        return fma(load(x, rows, 1), bf16_values(weights), sums)
    return fma(load(x, rows, 1), to_fp32(weights), sums)


@inline
def dense_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const, panels: Const
) -> Tile:
    w = row(cast(matrix.weights, KIND), panel)
    sums = full(0, "f32", rows, times(panels, PANEL))
    for iteration in range(matrix.depth // UNROLL):
        stream(
            w,
            panels,
            times(UNROLL, PANEL),
            prefetching.ahead - iteration * UNROLL * prefetching.lag,
            STREAMS,
        )
        for k in unrolled(UNROLL):
            sums = _dense_step(x + k, w + k * PANEL, sums, rows, panels)
        x, w = x + UNROLL, w + UNROLL * PANEL
    for k in range(matrix.depth % UNROLL):
        sums = _dense_step(x + k, w + k * PANEL, sums, rows, panels)
    if KIND == "bf16":
        return interleave(sums)
    return sums


@inline
def stored_scales(matrix: MatrixArgs, panel: int, at: int, panels: Const, lanes: Const) -> Tile:
    if matrix.scale_kind == FP16_SCALES:
        scales = convert(load(row(cast(matrix.scales, "f16"), panel) + at, panels, lanes), "f32")
    elif matrix.scale_kind == BF16_SCALES:
        halves = load(row(cast(matrix.scales, "i16"), panel) + at, panels, lanes)
        scales = bits(convert(halves, "i32") << 16, "f32")
    else:
        scales = load(row(cast(matrix.scales, "f32"), panel) + at, panels, lanes)
    return scales


@inline
def default_zero() -> int:
    """The code that stands for 0, in a matrix that has no zeros of its own."""
    if KIND == "nibble":
        return 8
    return 128 if METHOD == "integer" and DOT != "sdot" else 0


@inline
def group_zeros(matrix: MatrixArgs, panel: int, at: int, panels: Const, lanes: Const) -> Tile:
    if address_of(matrix.zeros):
        return convert(load(row(matrix.zeros, panel) + at, panels, lanes), "i32")
    return full(default_zero(), "i32", panels, lanes)


@inline
def group_scales(matrix: MatrixArgs, panel: int, at: int, panels: Const, lanes: Const) -> Tile:
    """A quantisation group's scales and offsets: a weight is `code_values` * scale + offset."""
    scales = stored_scales(matrix, panel, at, panels, lanes)
    offsets = convert(group_zeros(matrix, panel, at, panels, lanes), "f32") * scales * -1
    if KIND == "e4m3":  # `code_values` reads them with the exponent bias of an fp32 or an fp16
        scales = scales * (2.0**120 if FAST_SUBNORMALS else 2.0**8)
    return flatten(scales), flatten(offsets)


@inline
def panel_codes(matrix: MatrixArgs, panel: int) -> Bytes:
    if KIND == "e4m3" and not FAST_SUBNORMALS:
        return row(cast(matrix.weights, "i8"), panel)
    return row(cast(matrix.weights, "i32"), panel)


@inline
def code_values(w: Bytes, k: int, table: Floats, panels: Const, lanes: Const) -> Tile:
    """What the codes of input k stand for, before their zeros and scales."""
    if KIND == "nibble" or KIND == "table":
        codes = (flatten(load(w + (k >> 3) * PANEL, panels, lanes)) >> (k & 7) * 4) & 15
        if KIND == "table":
            return look_up(ISA, table, codes)
        return convert(codes, "f32")
    if KIND == "e4m3" and FAST_SUBNORMALS:  # shifts alone move its bits to their places in an fp32
        pairs = bits(flatten(load(w + (k >> 2) * PANEL, panels, lanes)), "i16")
        words = bits((pairs << (~k & 1) * 8) >> 4, "i32") << (~k & 2) * 8
        return bits(words & -0x78100000, "f32")  # the sign, and bits 26 to 20
    if KIND == "e4m3":
        halves = (convert(flatten(load(w + k * PANEL, panels, lanes)), "i16") << 7) & ~0x4000
        return convert(bits(halves, "f16"), "f32")
    codes = (flatten(load(w + (k >> 2) * PANEL, panels, lanes)) << (~k & 3) * 8) >> 24
    return convert(codes & 255 if default_zero() else codes, "f32")


@inline
def dequantize(values: Tile, scales: Tile, offsets: Tile) -> Tile:
    if KIND == "e4m3":  # it has no zeros, so the offsets need take no registers
        return values * scales
    return fma(values, scales, offsets)


@inline
def is_scaled_last(matrix: MatrixArgs) -> bool:
    """Whether it is fp8 with a scale for each output, which multiplies sums and not weights."""
    return KIND == "e4m3" and FAST_SUBNORMALS and matrix.group == matrix.depth


@inline
def matmul_scales(matrix: MatrixArgs, panel: int, g: int, panels: Const) -> tuple[Tile, Tile]:
    """As `group_scales`, but without a scale that `is_scaled_last`."""
    scales, offsets = group_scales(matrix, panel, g * PANEL, panels, PANEL)
    if is_scaled_last(matrix):
        scales = full(2.0**120, "f32", 1, times(panels, PANEL))
    return scales, offsets


@inline
def _fp8_row_sums(x: Floats, matrix: MatrixArgs, panel: int, ahead: int, panels: Const) -> Tile:
    """One row's sums, where `is_scaled_last` and the depth is whole words.

    The power of two multiplies each input, and not each weight. That changes no bit of the result.
    """
    w, sums = panel_codes(matrix, panel), full(0, "f32", 1, times(panels, PANEL))
    for _ in range(matrix.depth // 4):
        prefetch(w, panels, PANEL, ahead)
        for k in unrolled(4):
            values = code_values(w, k, matrix.table, panels, PANEL)
            sums = fma(load(x + k, 1, 1) * 2.0**80, values, sums)
        x, w = x + 4, w + PANEL
    return sums * 2.0**40


@inline
def dequantizing_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const, panels: Const
) -> Tile:
    """Multiplies in fp32, dequantising the weights as they are read."""
    w, table = panel_codes(matrix, panel), row(matrix.table, panel)
    stored = row(strided(matrix.weights, matrix.panel_bytes), panel)
    input_bytes = matrix.panel_bytes // matrix.depth
    run = 4 if KIND == "e4m3" or KIND == "i8" else 8  # the codes in a word
    sums = full(0, "f32", rows, times(panels, PANEL))
    if rows == 1 and is_scaled_last(matrix) and matrix.depth % 4 == 0:
        sums += _fp8_row_sums(x, matrix, panel, prefetching.ahead, panels)
        return sums * flatten(stored_scales(matrix, panel, 0, panels, PANEL))
    for g in range(matrix.depth // matrix.group):
        scales, offsets = matmul_scales(matrix, panel, g, panels)
        start, end = g * matrix.group, (g + 1) * matrix.group
        for first in range(start, end - run + 1, run):
            prefetch(stored, panels, times(4, PANEL), prefetching.ahead + first * input_bytes)
            for i in unrolled(4 if KIND == "e4m3" or KIND == "i8" else 8):
                k = (first & -run) + i  # the mask tells LLVM that each code's shift is a constant
                values = dequantize(code_values(w, k, table, panels, PANEL), scales, offsets)
                sums = fma(load(x + k, rows, 1), values, sums)
        for k in range(end - matrix.group % run, end):
            values = dequantize(code_values(w, k, table, panels, PANEL), scales, offsets)
            sums = fma(load(x + k, rows, 1), values, sums)
    if is_scaled_last(matrix):
        return sums * flatten(stored_scales(matrix, panel, 0, panels, PANEL))
    return sums
