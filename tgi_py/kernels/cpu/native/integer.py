"""The matmul micro-kernel for `int8` and `int4`: dot products of bytes, in groups of 32 inputs.

The matrix has an fp16 scale for each group, and no zeros. Its codes are unsigned, as x86 wants
them, except for NEON's `sdot`. The groups are added in fp32 in the order of the inputs, whatever
the tile's shape.
"""

from tgi_py.kernels.cpu.native.constants import (
    DOT,
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    KIND,
    PANEL,
    PREFETCH_BYTES,
    STREAMS,
    STRIP,
)
from tgi_py.kernels.cpu.native.instructions import add_pairs, dot_rows
from tgi_py.kernels.cpu.native.language import Const, Floats, Ints, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.maths import SHIFTER
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, PrefetchPlan, default_zero
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    bits,
    cast,
    convert,
    evens_first,
    fma,
    full,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    round_nearest,
    row,
    store,
    stream,
    strided,
    swap_pairs,
    times,
)

# A group of rounded inputs is 8 words of bytes, and then these. Its integer sums begin at _START,
# which corrects for the codes' zero and adds the bits of SHIFTER. So a sum can be read as the float
# SHIFTER + sum, with no conversion, and one multiply-add by _SCALE and _OFFSET gives sum * scale.
_QUADS = INPUT_GROUP // 4
_START, _SCALE, _OFFSET = range(_QUADS, INPUT_GROUP_WORDS)


@inline
def quantize_group(x: Floats, out: Floats) -> None:
    values = load(x, 1, INPUT_GROUP)
    sizes = absolute(values)
    if DOT == "pairs" and KIND == "i8":
        # Without VNNI, two neighbours' products with codes of up to 255 are added in 16 bits.
        # They fit if the neighbours' sum is at most 128, after each has been rounded.
        sizes = maximum(absolute(values + swap_pairs(values)), sizes)
    out[_SCALE] = max(reduce_max(sizes), 1e-30) / 127
    cast(out, "i32")[_SCALE] &= -4  # so that its product with SHIFTER is exact
    scale = out[_SCALE]
    values = round_nearest(values * (1 / scale))
    codes = convert(convert(values, "i32"), "i8")
    if KIND == "nibble":  # a word's low nibbles are its even inputs
        codes = evens_first(codes, 8)
    store(cast(out, "i8"), codes)
    code_sum = reduce_sum(values)
    out[_START] = SHIFTER - code_sum * default_zero()
    out[_OFFSET] = 0 * code_sum - SHIFTER * scale  # the first term keeps a NaN from being lost


@inline
def _byte_products(w: Ints, x: Ints, ahead: int, lag: int, rows: Const) -> Tile:
    sums = full(0, "i32", rows, PANEL) + load(x + _START, rows, 1)
    for i in unrolled(_QUADS):
        if i % 2 == 0:
            stream(w + i * PANEL, 1, times(2, PANEL), ahead - i * lag, STREAMS)
        codes = load(w + i * PANEL, 1, PANEL)
        if DOT == "pairs":  # `quantize_group` keeps each pair's sum in range
            sums = dot_rows("unsigned pairs", sums, codes, x + i)
        else:
            sums = dot_rows(DOT, sums, codes, x + i)
    return sums


@inline
def _nibble_products(w: Ints, x: Ints, ahead: int, lag: int, rows: Const) -> Tile:
    sums = full(0, "i32", rows, PANEL)
    if DOT != "pairs":
        sums += load(x + _START, rows, 1)
    for i in unrolled(_QUADS):
        if i % 4 == 0:
            stream(w + i // 2 * PANEL, 1, times(2, PANEL), ahead - i // 2 * lag, STREAMS)
        codes = (load(w + i // 2 * PANEL, 1, PANEL) >> i % 2 * 4) & 0x0F0F0F0F
        if DOT == "pairs":  # 16 products of a nibble and a byte fit in 16 bits
            sums = dot_rows("short pairs", sums, codes, x + i)
        else:
            sums = dot_rows(DOT, sums, codes, x + i)
    return add_pairs(sums) + load(x + _START, rows, 1) if DOT == "pairs" else sums


@inline
def integer_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, out: Floats, rows: Const
) -> Tile:
    """Multiplies one panel by inputs that come from `quantize_group`.

    The fp32 sums are kept in `out`, which leaves all the registers to a taller tile of integers.
    """
    w, scales = row(cast(matrix.weights, "i32"), panel), row(cast(matrix.scales, "f16"), panel)
    out, (ahead, lag) = strided(out, STRIP), prefetching
    lines = _QUADS // 2 if KIND == "nibble" else _QUADS
    store(out, full(0, "f32", rows, PANEL))
    for _ in range(matrix.depth // INPUT_GROUP):
        if KIND == "nibble":
            products = _nibble_products(w, cast(x, "i32"), ahead, lag, rows)
        else:
            products = _byte_products(w, cast(x, "i32"), ahead, lag, rows)
        prefetch(scales, 1, PANEL, PREFETCH_BYTES // 4)
        scaled = fma(bits(products, "f32"), load(x + _SCALE, rows, 1), load(x + _OFFSET, rows, 1))
        store(out, fma(scaled, convert(load(scales, 1, PANEL), "f32"), load(out, rows, PANEL)))
        x, scales = x + INPUT_GROUP_WORDS, scales + PANEL
        w, ahead = w + lines * PANEL, ahead - lines * lag
    return load(out, rows, PANEL)
