"""The matmul micro-kernel for GGUF's block formats, in the layout of `block_layout`.

Inputs are rounded to bytes in spans of 32. A group's products are summed as integers, and the
groups are then added in fp32 in the order of the inputs, whatever the tile's shape.
"""

from tgi_py.kernels.cpu.native.constants import (
    BLOCK_DOT,
    BLOCK_SPANS,
    CODE_ZERO,
    EXPONENT_SCALE,
    HAS_OFFSETS,
    HAS_TABLE,
    HEADER_BYTES,
    HIGH_BITS,
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    ISA,
    LOW_BITS,
    PANEL,
    PREFETCH_BYTES,
    RUN_QUADS,
    SPAN_BYTES,
    SPAN_GROUPS,
    SPAN_PREFETCHES,
    STREAMS,
    SUB_LINES,
    SUBSCALE_ZERO,
)
from tgi_py.kernels.cpu.native.instructions import add_pairs, dot_rows, look_up_bytes
from tgi_py.kernels.cpu.native.language import Bytes, Const, Floats, Ints, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, PrefetchPlan
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    bits,
    cast,
    convert,
    fma,
    full,
    iota,
    load,
    reduce_max,
    reduce_sum,
    round_nearest,
    row,
    store,
    stream,
    times,
    touch,
    where,
)

# A span of rounded inputs is 8 words of bytes, their scale, and then a term for each group: the
# sum of its inputs if the format has offsets, or else the integer that corrects for CODE_ZERO.
_QUADS = INPUT_GROUP // 4
_SCALE, _TERMS = _QUADS, _QUADS + 1


@inline
def quantize_span(x: Floats, out: Floats) -> None:
    values = load(x, 1, INPUT_GROUP)
    scale = max(reduce_max(absolute(values)), 1e-30) / 127
    values = round_nearest(values * (1 / scale))
    store(cast(out, "i8"), convert(convert(values, "i32"), "i8"))
    out[_SCALE] = scale
    groups = iota(INPUT_GROUP) >> (6 - SPAN_GROUPS)
    for group in unrolled(SPAN_GROUPS):
        total = reduce_sum(where(groups == group, values, 0))
        out[_SCALE] += 0 * total  # so that a NaN is not lost
        if HAS_OFFSETS:
            out[_TERMS + group] = total * scale
        elif BLOCK_DOT == "short pairs":  # a term for each half of a lane
            is_low = (groups == group) & ((iota(INPUT_GROUP) & 2) == 0)
            low, halves = reduce_sum(where(is_low, values, 0)), cast(out + _TERMS + group, "i16")
            halves[0] = low * -CODE_ZERO
            halves[1] = (total - low) * -CODE_ZERO
        else:
            cast(out, "i32")[_TERMS + group] = total * -CODE_ZERO


@inline
def _block_float(block: Bytes, line: int, lane: int, lanes: Const) -> Tile:
    """A block's scales (line 0) or offsets (line 1)."""
    halves = load(cast(block, "i16") + (line * PANEL + lane), 1, lanes)
    if EXPONENT_SCALE:
        exponents = convert(halves, "i32")
        subnormals = (exponents + 1) << 21
        return bits(where(exponents < 2, subnormals, (exponents - 1) << 23), "f32")
    return convert(bits(halves, "f16"), "f32")


@inline
def _of_group(of_block: Tile, span: Bytes, line: int, zero: int, lanes: Const) -> Tile:
    """A group's scales or offsets: the block's, times the small integers in one line."""
    if SUB_LINES == 0:
        return of_block
    factors = convert(load(cast(span, "i8") + line * PANEL, 1, lanes), "i32") - zero
    return of_block * convert(factors, "f32")


@inline
def _low_word(span: Bytes, quad: int) -> Ints:
    before = quad * LOW_BITS // 8 + (quad * HIGH_BITS // 8 + 1 if HIGH_BITS else 0)
    return cast(span + (SUB_LINES + 4 * before) * PANEL, "i32")


@inline
def _high_word(span: Bytes, quad: int) -> Ints:
    before = quad * HIGH_BITS // 8 * (1 + LOW_BITS // max(HIGH_BITS, 1))
    return cast(span + (SUB_LINES + 4 * before) * PANEL, "i32")


@inline
def _codes(span: Bytes, quad: int, table: Floats, lane: int, lanes: Const) -> Tile:
    """The codes of four inputs, as the bytes of a word."""
    codes = load(_low_word(span, quad) + lane, 1, lanes)
    if LOW_BITS < 8:
        codes = (codes >> quad * LOW_BITS % 8) & ((1 << LOW_BITS) - 1) * 0x01010101
    if HIGH_BITS > 0:
        by = LOW_BITS - quad * HIGH_BITS % 8
        high = load(_high_word(span, quad) + lane, 1, lanes) << max(by, 0) >> max(-by, 0)
        codes = codes | (high & (((1 << HIGH_BITS) - 1) << LOW_BITS) * 0x01010101)
    if HAS_TABLE:
        return look_up_bytes(ISA, table, codes)
    return codes


@inline
def _fetch(span: Bytes, quad: int, ahead: int, rows: int) -> None:
    """One quad's share of bringing weights from memory."""
    if PREFETCH_BYTES == 0:  # the hardware prefetches, and does best if lines are read in order
        if quad == 0:
            touch(span, times(SUB_LINES, PANEL))
        if HIGH_BITS > 0 and quad * HIGH_BITS % 8 == 0:
            touch(_high_word(span, quad), PANEL)
        if quad * LOW_BITS % 8 == 0:
            touch(_low_word(span, quad), PANEL)
        if rows == 1:  # so there is one tile, and no next strip to prefetch
            return
    if quad * SPAN_PREFETCHES % _QUADS < SPAN_PREFETCHES:
        piece = quad * SPAN_PREFETCHES // _QUADS
        stream(span + piece * 8 * PANEL, 1, times(8, PANEL), ahead, STREAMS)


@inline
def _products(span: Bytes, group: int, table: Floats, x: Floats, ahead: int, rows: Const) -> Tile:
    """A group's sums of (code - zero) * input."""
    words, sums = cast(x, "i32"), full(0, "i32", rows, PANEL)
    for run in unrolled(_QUADS // SPAN_GROUPS // RUN_QUADS):
        partial = full(0, "i32", rows, PANEL) if BLOCK_DOT == "short pairs" else sums
        if CODE_ZERO != 0:  # so the group is one run
            partial += load(words + (_TERMS + group), rows, 1)
        for step in unrolled(RUN_QUADS):
            quad = group * (_QUADS // SPAN_GROUPS) + run * RUN_QUADS + step
            _fetch(span, quad, ahead, rows)
            codes = _codes(span, quad, table, 0, PANEL)
            partial = dot_rows(BLOCK_DOT, partial, codes, words + quad)
        sums = sums + add_pairs(partial) if BLOCK_DOT == "short pairs" else partial
    return sums


@inline
def block_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const
) -> Tile:
    """Multiplies one panel by inputs that come from `quantize_span`."""
    w, sums = row(matrix.weights, panel), full(0, "f32", rows, PANEL)
    ahead, lag = prefetching
    for _ in range(matrix.depth // (BLOCK_SPANS * INPUT_GROUP)):
        if PREFETCH_BYTES == 0:
            touch(w, times(HEADER_BYTES, PANEL))
        scales, offsets = _block_float(w, 0, 0, PANEL), _block_float(w, HAS_OFFSETS, 0, PANEL)
        w += HEADER_BYTES * PANEL
        for _ in range(BLOCK_SPANS):
            for group in unrolled(SPAN_GROUPS):
                products = convert(_products(w, group, matrix.table, x, ahead, rows), "f32")
                scale = _of_group(scales, w, group, SUBSCALE_ZERO, PANEL)
                sums = fma(products * load(x + _SCALE, rows, 1), scale, sums)
                if HAS_OFFSETS:
                    offset = _of_group(offsets, w, SPAN_GROUPS + group, 0, PANEL)
                    sums = fma(load(x + (_TERMS + group), rows, 1), offset, sums)
            x, w, ahead = x + INPUT_GROUP_WORDS, w + SPAN_BYTES * PANEL, ahead - lag
    return sums


@inline
def read_row(matrix: MatrixArgs, panel: int, lane: int, factor: float, out: Floats) -> None:
    """One output's weights, times `factor`."""
    w = row(matrix.weights, panel)
    for _ in range(matrix.depth // (BLOCK_SPANS * INPUT_GROUP)):
        scales, offsets = _block_float(w, 0, lane, 1), _block_float(w, HAS_OFFSETS, lane, 1)
        w += HEADER_BYTES * PANEL
        for _ in range(BLOCK_SPANS):
            for quad in range(_QUADS):
                group = quad * SPAN_GROUPS // _QUADS
                codes = _codes(w, quad, matrix.table, lane, 1)
                integers = convert(bits(codes, "i8"), "i32")
                if CODE_ZERO != 0:  # so the codes are unsigned
                    integers = (integers & 255) - CODE_ZERO
                values = convert(integers, "f32")
                values = values * _of_group(scales, w + lane, group, SUBSCALE_ZERO, 1)
                if HAS_OFFSETS:
                    values += _of_group(offsets, w + lane, SPAN_GROUPS + group, 0, 1)
                store(out + 4 * quad, values * factor)
            w, out = w + SPAN_BYTES * PANEL, out + INPUT_GROUP
