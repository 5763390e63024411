"""Matmul micro-kernels: a few rows of inputs times a few panels of weights, in registers.

A panel is PANEL outputs wide and is stored transposed, so each step along the inputs reads the
next addresses. Quantised panels are transposed in 32-bit words, of 4 or 8 consecutive codes.
Each output is one chain of multiply-adds in the order of the inputs, whatever the tile's shape.
"""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import (
    DOT,
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    ISA,
    KIND,
    PANEL,
    PREFETCH_BYTES,
    STREAMS,
    UNROLL,
)
from tgi_py.kernels.cpu.native.language import Bytes, Const, Floats, Ints, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.maths import to_fp32
from tgi_py.kernels.cpu.native.vector import (
    add_pairs,
    address_of,
    bits,
    cast,
    convert,
    dot,
    flatten,
    fma,
    full,
    interleave,
    join,
    load,
    look_up,
    prefetch,
    row,
    stream,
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


class PrefetchPlan(NamedTuple):
    """Which weights to prefetch, while a tile uses others."""

    ahead: int  # bytes beyond the panel's start, at first
    lag: int  # bytes by which that lead shrinks with each line of the panel


@inline
def _dense_step(x: Floats, w: Bytes, sums: Tile, rows: Const, panels: Const) -> Tile:
    weights = flatten(load(w, panels, PANEL))
    if KIND == "bf16":  # two to a word: a shift gives the even outputs, and a mask the odd
        words = bits(weights, "i32")
        values = bits(join(words << 16, words & -0x10000), "f32")
    else:
        values = to_fp32(weights)
    return fma(load(x, rows, 1), values, sums)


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
def group_scales(matrix: MatrixArgs, panel: int, at: int, panels: Const, lanes: Const) -> Tile:
    """A quantisation group's scales and offsets: a weight is code * scale + offset."""
    if matrix.scale_kind == FP16_SCALES:
        scales = convert(load(row(cast(matrix.scales, "f16"), panel) + at, panels, lanes), "f32")
    elif matrix.scale_kind == BF16_SCALES:
        halves = load(row(cast(matrix.scales, "i16"), panel) + at, panels, lanes)
        scales = bits(convert(halves, "i32") << 16, "f32")
    else:
        scales = load(row(cast(matrix.scales, "f32"), panel) + at, panels, lanes)
    zeros = full(8 if KIND == "nibble" else 0, "i32", panels, lanes)
    if address_of(matrix.zeros):
        zeros = convert(load(row(matrix.zeros, panel) + at, panels, lanes), "i32")
    return flatten(scales), flatten(convert(zeros, "f32") * scales * -1)


@inline
def code_values(w: Ints, k: int, table: Floats, panels: Const, lanes: Const) -> Tile:
    """What the codes of input k stand for, before their zeros and scales."""
    if KIND == "nibble" or KIND == "table":
        codes = (flatten(load(w + (k >> 3) * PANEL, panels, lanes)) >> (k & 7) * 4) & 15
        if KIND == "table":
            return look_up(ISA, table, codes)
        return convert(codes, "f32")
    codes = (flatten(load(w + (k >> 2) * PANEL, panels, lanes)) << (~k & 3) * 8) >> 24
    return to_fp32(codes)


@inline
def dequantizing_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const, panels: Const
) -> Tile:
    """Multiplies in fp32, dequantising the weights as they are read."""
    w = row(cast(matrix.weights, "i32"), panel)
    sums = full(0, "f32", rows, times(panels, PANEL))
    for g in range(matrix.depth // matrix.group):
        scales, offsets = group_scales(matrix, panel, g * PANEL, panels, PANEL)
        for k in range(g * matrix.group, (g + 1) * matrix.group):
            if k & 3 == 0:
                line = k >> 3 if KIND == "nibble" or KIND == "table" else k >> 2
                prefetch(
                    w + line * PANEL, panels, PANEL, prefetching.ahead - line * prefetching.lag
                )
            values = fma(
                code_values(w, k, row(matrix.table, panel), panels, PANEL), scales, offsets
            )
            sums = fma(load(x + k, rows, 1), values, sums)
    return sums


@inline
def _byte_products(w: Ints, x: Ints, ahead: int, lag: int, rows: Const) -> Tile:
    sums = full(0, "i32", rows, PANEL)
    signed = DOT == "sdot" or DOT == "pairs"
    if not signed:
        sums += load(x + INPUT_GROUP // 4 + 1, rows, 1)
    for i in unrolled(INPUT_GROUP // 4):
        if i % 2 == 0:
            stream(w + i * PANEL, 1, times(2, PANEL), ahead - i * lag, STREAMS)
        codes = load(w + i * PANEL, 1, PANEL)
        sums = dot(DOT, sums, codes if signed else codes ^ -0x7F7F7F80, load(x + i, rows, 1))
    return sums


@inline
def _nibble_products(w: Ints, x: Ints, ahead: int, lag: int, rows: Const) -> Tile:
    sums = full(0, "i32", rows, PANEL)
    correction = load(x + INPUT_GROUP // 4 + 1, rows, 1)
    if DOT != "pairs":
        sums += correction
    for i in unrolled(INPUT_GROUP // 8):
        if i % 2 == 0:
            stream(w + i * PANEL, 1, times(2, PANEL), ahead - i * lag, STREAMS)
        codes = load(w + i * PANEL, 1, PANEL)
        low, high = codes & 0x0F0F0F0F, (codes >> 4) & 0x0F0F0F0F
        evens, odds = load(x + 2 * i, rows, 1), load(x + 2 * i + 1, rows, 1)
        if DOT == "pairs":  # 16 products of a nibble and a byte fit in 16 bits
            sums = dot("short pairs", dot("short pairs", sums, low, evens), high, odds)
        else:
            sums = dot(DOT, dot(DOT, sums, low, evens), high, odds)
    return add_pairs(sums) + correction if DOT == "pairs" else sums


@inline
def integer_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const
) -> Tile:
    """Multiplies one panel in int8.

    x comes from `linear.quantize_inputs`. The matrix has an fp16 scale for each group of inputs,
    and no zeros.
    """
    w, scales = row(cast(matrix.weights, "i32"), panel), row(cast(matrix.scales, "f16"), panel)
    sums = full(0, "f32", rows, PANEL)
    ahead, lag = prefetching
    for _ in range(matrix.depth // INPUT_GROUP):
        if KIND == "nibble":
            products = _nibble_products(w, cast(x, "i32"), ahead, lag, rows)
            w, ahead = w + INPUT_GROUP // 8 * PANEL, ahead - INPUT_GROUP // 8 * lag
        else:
            products = _byte_products(w, cast(x, "i32"), ahead, lag, rows)
            w, ahead = w + INPUT_GROUP // 4 * PANEL, ahead - INPUT_GROUP // 4 * lag
        prefetch(scales, 1, PANEL, PREFETCH_BYTES // 4)
        scaled = convert(products, "f32") * load(x + INPUT_GROUP // 4, rows, 1)
        sums = fma(scaled, convert(load(scales, 1, PANEL), "f32"), sums)
        x, scales = x + INPUT_GROUP_WORDS, scales + PANEL
    return sums
