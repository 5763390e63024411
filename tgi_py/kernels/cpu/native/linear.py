"""Products with packed matrices. A task is one tile of rows and one strip of columns."""

from tgi_py.kernels.cpu.native.constants import (
    KIND,
    METHOD,
    PANEL,
    SPAN,
    SPAN_WORDS,
    STRIP,
    TILE_PANELS,
)
from tgi_py.kernels.cpu.native.language import Const, Floats, Ints, Scratch, function, kernel
from tgi_py.kernels.cpu.native.maths import copy, widen
from tgi_py.kernels.cpu.native.tiles import (
    Panels,
    code_values,
    dense_tile,
    dequantizing_tile,
    group_line,
    integer_tile,
)
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    address_of,
    cast,
    convert,
    evens_first,
    fma,
    largest,
    load,
    nearest,
    row,
    store,
    strided,
    times,
    total,
)


@function
def _strip(x: Floats, matrix: Panels, strip: int, out: Floats, rows: Const, panels: Const) -> None:
    for column in range(0, STRIP, panels * PANEL):
        output = strip * STRIP + column
        if METHOD == "dense":
            sums = dense_tile(x, matrix, output // PANEL, rows, panels)
        elif METHOD == "integer":
            sums = integer_tile(x, matrix, output // PANEL, rows, panels)
        else:
            sums = dequantizing_tile(x, matrix, output // PANEL, rows, panels)
        if address_of(matrix.bias):
            sums += load(matrix.bias + output, 1, times(panels, PANEL))
        store(out + column, sums)


@function
def _multiply(
    x: Floats, rows: int, matrix: Panels, strip: int, out: Floats, width: int, spare: Floats
) -> None:
    """Writes the strip's first `width` columns."""
    to = out if width >= STRIP else strided(spare, STRIP)
    if rows == 1:
        _strip(x, matrix, strip, to, 1, TILE_PANELS[0])
    elif rows == 2:
        _strip(x, matrix, strip, to, 2, TILE_PANELS[1])
    elif rows == 3:
        _strip(x, matrix, strip, to, 3, TILE_PANELS[2])
    elif rows == 4:
        _strip(x, matrix, strip, to, 4, TILE_PANELS[3])
    elif METHOD != "integer":
        if rows == 5:
            _strip(x, matrix, strip, to, 5, TILE_PANELS[4])
        else:
            _strip(x, matrix, strip, to, 6, TILE_PANELS[5])
    if width < STRIP:
        for r in range(rows):
            copy(row(to, r), row(out, r), width, 1)


@kernel
def linear(
    task: int,
    spare: Scratch,
    x: Floats,
    rows: int,
    tiles: int,
    band: int,
    matrix: Panels,
    out: Floats,
) -> None:
    """The rows form `tiles` tiles. A `band` of those stays in the cache while all strips pass."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    first_tile, within = task // (band * strips) * band, task % (band * strips)
    band = min(band, tiles - first_tile)
    strip, tile = within // band, first_tile + within % band
    first, end, column = rows * tile // tiles, rows * (tile + 1) // tiles, strip * STRIP
    to = row(out, first) + column
    _multiply(row(x, first), end - first, matrix, strip, to, matrix.outputs - column, spare)


@kernel
def expert_linear(
    task: int, spare: Scratch, x: Floats, runs: Ints, tile: int, matrix: Panels, out: Floats
) -> None:
    """Rows are in the order of `routing.sort_rows`. A task is one strip of one expert."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    run, column = row(runs, task // strips), task % strips * STRIP
    for first in range(run[1], run[2], tile):
        rows, strip = min(tile, run[2] - first), run[0] * strips + task % strips
        to = row(out, first) + column
        _multiply(row(x, first), rows, matrix, strip, to, matrix.outputs - column, spare)


@kernel
def lookup(t: int, matrix: Panels, ids: Ints, scale: float, out: Floats) -> None:
    output = min(max(ids[t], 0), matrix.outputs - 1)
    panel, column = output // PANEL, output % PANEL
    if METHOD == "dense":
        w = row(cast(matrix.weights, KIND), panel) + column
        for k in range(matrix.depth):
            store(row(out, t) + k, widen(load(w + k * PANEL, 1, 1)) * scale)
    else:
        codes = row(cast(matrix.weights, "i32"), panel) + column
        for g in range(matrix.depth // matrix.group):
            scales, offsets = group_line(matrix, panel, g * PANEL + column, 1, 1)
            for k in range(g * matrix.group, (g + 1) * matrix.group):
                value = fma(code_values(codes, k, matrix.table, 1, 1), scales, offsets)
                store(row(out, t) + k, value * scale)


@kernel
def reorder_inputs(
    t: int, x: Floats, columns: Ints, experts: Ints, depth: int, out: Floats
) -> None:
    order = row(columns, experts[t] if address_of(experts) else 0)
    for k in range(depth):
        row(out, t)[k] = row(x, t)[order[k]]


@kernel
def round_inputs(t: int, x: Floats, depth: int, out: Floats) -> None:
    """Rounds each span to bytes, and follows them with their scale and their sum."""
    for g in range(depth // SPAN):
        values, span = load(row(x, t) + g * SPAN, 1, SPAN), row(out, t) + g * SPAN_WORDS
        scale = max(largest(absolute(values)), 1e-30) / 127
        values = nearest(values * (1 / scale))
        codes = convert(convert(values, "i32"), "i8")
        if KIND == "nibble":  # a word's low nibbles are its even inputs
            codes = evens_first(codes, 8)
        store(cast(span, "i8"), codes)
        added = total(values)
        span[SPAN // 4] = scale + 0 * added  # so that a NaN is not lost
        cast(span, "i32")[SPAN // 4 + 1] = added
