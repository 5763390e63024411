"""The matmul micro-kernels for 16-bit integers, which x86 multiplies twice as fast as floats.

Each row of the inputs and of the weights has one scale, which bounds its Euclidean norm. So by
Cauchy-Schwarz a whole dot product fits in 32 bits, and it is exact in any order. The rounding
costs about as much as fp16's does. A 32-bit word holds two inputs.

Quantised weights keep their codes and their groups' scales, and are widened in registers. Their
norms are small enough already.
"""

from tgi_py.kernels.cpu.native.cache import int16_scale
from tgi_py.kernels.cpu.native.constants import (
    ISA,
    KIND,
    LANES,
    LINE_WORDS,
    PANEL,
    STREAMS,
    UNROLL,
    WORD_DOT,
)
from tgi_py.kernels.cpu.native.instructions import dot_words, look_up_bytes
from tgi_py.kernels.cpu.native.language import Const, Floats, Ints, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.maths import read
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, PrefetchPlan, group_zeros, stored_scales
from tgi_py.kernels.cpu.native.vector import (
    bits,
    cast,
    convert,
    evens_first,
    fma,
    full,
    load,
    round_nearest,
    row,
    store,
    stream,
    times,
)

PADDED_TO = 2 * LINE_WORDS  # rows are padded with zeros to a multiple of this many inputs
# After a table's 16 floats come its entries as 16-bit integers, in two planes, and their scale.
TABLE_LOW_BYTES, TABLE_HIGH_BYTES, TABLE_STEP = 16, 20, 24


@inline
def quantize_row(x: Floats, depth: int, out: Floats) -> None:
    """Writes a cache line that starts with the row's scale, and then the rounded inputs."""
    out[0] = scale = int16_scale(x, depth)
    words = cast(out + LINE_WORDS, "i16")
    for i in range(0, (depth + PADDED_TO - 1) // PADDED_TO * PADDED_TO, LANES):
        values = round_nearest(read(x, i, depth, 0) * (1 / scale))
        shorts = convert(convert(values, "i32"), "i16")
        # Codes that lie 16 bits apart in a word are widened together, so their inputs are paired.
        if KIND == "i8":
            shorts = evens_first(shorts, 4)
        elif KIND != "i16":
            shorts = evens_first(evens_first(shorts, 8), 8)
        store(words + i, shorts)


@inline
def word_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const
) -> Tile:
    """Multiplies one panel. x comes from `quantize_row`."""
    w, inputs = row(cast(matrix.weights, "i32"), panel), cast(x, "i32") + LINE_WORDS
    sums = full(0, "i32", rows, PANEL)
    for iteration in range(matrix.group // (2 * UNROLL)):
        ahead = prefetching.ahead - iteration * UNROLL * prefetching.lag
        stream(w, 1, times(UNROLL, PANEL), ahead, STREAMS)
        for k in unrolled(UNROLL):
            sums = dot_words(
                WORD_DOT, sums, load(w + k * PANEL, 1, PANEL), load(inputs + k, rows, 1)
            )
        inputs, w = inputs + UNROLL, w + UNROLL * PANEL
    scales = load(row(cast(matrix.scales, "f32"), panel), 1, PANEL)
    return convert(sums, "f32") * load(x, rows, 1) * scales


@inline
def _add_products(sums: Tile, shorts: Tile, inputs: Ints, rows: Const) -> Tile:
    return dot_words(WORD_DOT, sums, bits(shorts, "i32"), load(inputs, rows, 1))


@inline
def _eight_products(w: Ints, zeros: Tile, table: Floats, x: Ints, sums: Tile, rows: Const) -> Tile:
    """Adds the products of eight inputs: one word of nibbles, or two of bytes."""
    if KIND == "i8":
        for i in unrolled(2):
            codes = bits(load(w + i * PANEL, 1, PANEL), "i16")
            sums = _add_products(sums, ((codes << 8) >> 8) - zeros, x + 2 * i, rows)
            sums = _add_products(sums, (codes >> 8) - zeros, x + 2 * i + 1, rows)
    elif KIND == "nibble":
        for i in unrolled(4):
            codes = bits(load(w, 1, PANEL), "i16")
            sums = _add_products(sums, ((codes >> 4 * i) & 15) - zeros, x + i, rows)
    else:
        for i in unrolled(2):
            indices = (load(w, 1, PANEL) >> 4 * i) & 0x0F0F0F0F
            low = bits(look_up_bytes(ISA, table + TABLE_LOW_BYTES, indices), "i16")
            high = bits(look_up_bytes(ISA, table + TABLE_HIGH_BYTES, indices), "i16")
            sums = _add_products(sums, (low & 255) | (high << 8), x + i, rows)
            sums = _add_products(sums, ((low >> 8) & 255) | (high & -256), x + i + 2, rows)
    return sums


@inline
def widening_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const
) -> Tile:
    """Multiplies one panel of quantised weights, whose group is a multiple of 16 inputs."""
    w, inputs = row(cast(matrix.weights, "i32"), panel), cast(x, "i32") + LINE_WORDS
    table, (ahead, lag) = row(matrix.table, panel), prefetching
    sums, lines = full(0, "f32", rows, PANEL), 2 if KIND == "i8" else 1
    for g in range(matrix.depth // matrix.group):
        zeros = group_zeros(matrix, panel, g * PANEL, 1, PANEL)
        zeros_twice, products = bits(zeros | (zeros << 16), "i16"), full(0, "i32", rows, PANEL)
        for _ in range(matrix.group // 16):
            for i in unrolled(2 if KIND == "i8" else 1):
                stream(w + 2 * i * PANEL, 1, times(2, PANEL), ahead - 2 * i * lag, STREAMS)
            for _half in unrolled(2):
                products = _eight_products(w, zeros_twice, table, inputs, products, rows)
                w, inputs, ahead = w + lines * PANEL, inputs + 4, ahead - lines * lag
        scales = stored_scales(matrix, panel, g * PANEL, 1, PANEL)
        sums = fma(convert(products, "f32"), scales, sums)
    if KIND == "table":
        sums = sums * table[TABLE_STEP]
    return sums * load(x, rows, 1)
