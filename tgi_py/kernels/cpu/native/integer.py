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
UNPACKED_LINES = _QUADS + 1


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
def _codes(w: Ints, quad: int) -> Tile:
    """The codes of four inputs, as the bytes of a word."""
    if KIND == "nibble":
        return (load(w + quad // 2 * PANEL, 1, PANEL) >> quad % 2 * 4) & 0x0F0F0F0F
    return load(w + quad * PANEL, 1, PANEL)


@inline
def _first_sums(x: Floats, rows: Const) -> Tile:
    if DOT == "pairs" and KIND == "nibble":  # these are 16-bit sums, so _START is added last
        return full(0, "i32", rows, PANEL)
    return full(0, "i32", rows, PANEL) + load(cast(x, "i32") + _START, rows, 1)


@inline
def _add_quad(sums: Tile, codes: Tile, x: Floats, quad: int) -> Tile:
    inputs = cast(x, "i32") + quad
    if DOT != "pairs":
        return dot_rows(DOT, sums, codes, inputs)
    if KIND == "nibble":  # 16 products of a nibble and a byte fit in 16 bits
        return dot_rows("short pairs", sums, codes, inputs)
    return dot_rows("unsigned pairs", sums, codes, inputs)  # see `quantize_group`


@inline
def _add_group(sums: Tile, x: Floats, scales: Tile, out: Floats, rows: Const) -> None:
    """The fp32 sums are kept in `out`, which leaves the registers to a taller tile of integers."""
    if DOT == "pairs" and KIND == "nibble":
        sums = add_pairs(sums) + load(cast(x, "i32") + _START, rows, 1)
    scaled = fma(bits(sums, "f32"), load(x + _SCALE, rows, 1), load(x + _OFFSET, rows, 1))
    store(out, fma(scaled, scales, load(out, rows, PANEL)))


@inline
def integer_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, out: Floats, rows: Const
) -> Tile:
    """Multiplies one panel by inputs that come from `quantize_group`. `out` is its scratch."""
    w, scales = row(cast(matrix.weights, "i32"), panel), row(cast(matrix.scales, "f16"), panel)
    out, (ahead, lag) = strided(out, STRIP), prefetching
    line_quads = 2 if KIND == "nibble" else 1
    store(out, full(0, "f32", rows, PANEL))
    for _ in range(matrix.depth // INPUT_GROUP):
        sums = _first_sums(x, rows)
        for quad in unrolled(_QUADS):
            if quad % (2 * line_quads) == 0:
                line = quad // line_quads
                stream(w + line * PANEL, 1, times(2, PANEL), ahead - line * lag, STREAMS)
            sums = _add_quad(sums, _codes(w, quad), x, quad)
        prefetch(scales, 1, PANEL, PREFETCH_BYTES // 4)
        _add_group(sums, x, convert(load(scales, 1, PANEL), "f32"), out, rows)
        x, scales = x + INPUT_GROUP_WORDS, scales + PANEL
        w, ahead = w + _QUADS // line_quads * PANEL, ahead - _QUADS // line_quads * lag
    return load(out, rows, PANEL)


@inline
def unpack_nibbles(matrix: MatrixArgs, panel: int, start: int, end: int, out: Floats) -> None:
    """Writes UNPACKED_LINES for each group of these inputs: its codes as bytes, then its scales."""
    w = row(cast(matrix.weights, "i32"), panel) + start // 8 * PANEL
    scales = row(cast(matrix.scales, "f16"), panel) + start // INPUT_GROUP * PANEL
    groups = (end - start) // INPUT_GROUP
    for _ in range(groups):
        for quad in unrolled(_QUADS):
            store(out + quad * PANEL, _codes(w, quad))
        prefetch(scales + groups * PANEL, 1, PANEL)
        store(out + _QUADS * PANEL, convert(load(scales, 1, PANEL), "f32"))
        w, scales, out = w + _QUADS // 2 * PANEL, scales + PANEL, out + UNPACKED_LINES * PANEL


@inline
def add_unpacked_group(x: Floats, w: Floats, out: Floats, rows: Const) -> None:
    """Adds to `out` the products of one group of `unpack_nibbles`."""
    sums = _first_sums(x, rows)
    for quad in unrolled(_QUADS):
        sums = _add_quad(sums, load(cast(w, "i32") + quad * PANEL, 1, PANEL), x, quad)
    _add_group(sums, x, load(w + _QUADS * PANEL, 1, PANEL), out, rows)
