"""Products with packed matrices. A task is one tile of rows and one strip of columns."""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import (
    AHEAD,
    KIND,
    METHOD,
    PANEL,
    SPAN,
    SPAN_WORDS,
    STRIP,
    TILE_PANELS,
)
from tgi_py.kernels.cpu.native.language import (
    Const,
    Floats,
    Ints,
    Scratch,
    function,
    inline,
    kernel,
)
from tgi_py.kernels.cpu.native.maths import copy, widen
from tgi_py.kernels.cpu.native.tiles import (
    Fetch,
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
    prefetch,
    row,
    store,
    strided,
    times,
    total,
)


class Cut(NamedTuple):
    """The rows form tiles. A band of those stays in the cache while all the strips pass."""

    rows: int
    tiles: int
    band: int


@function
def _strip(
    x: Floats, matrix: Panels, strip: int, fetch: Fetch, out: Floats, rows: Const, panels: Const
) -> None:
    for column in range(0, STRIP, panels * PANEL):
        output = strip * STRIP + column
        if METHOD == "dense":
            sums = dense_tile(x, matrix, output // PANEL, fetch, rows, panels)
        elif METHOD == "integer":
            sums = integer_tile(x, matrix, output // PANEL, fetch, rows, panels)
        else:
            sums = dequantizing_tile(x, matrix, output // PANEL, fetch, rows, panels)
        if address_of(matrix.bias):
            sums += load(matrix.bias + output, 1, times(panels, PANEL))
        store(strided(out + column, STRIP), sums)


@function
def _multiply(x: Floats, rows: int, matrix: Panels, strip: int, fetch: Fetch, to: Floats) -> None:
    if rows == 1:
        _strip(x, matrix, strip, fetch, to, 1, TILE_PANELS[0])
    elif rows == 2:
        _strip(x, matrix, strip, fetch, to, 2, TILE_PANELS[1])
    elif rows == 3:
        _strip(x, matrix, strip, fetch, to, 3, TILE_PANELS[2])
    elif rows == 4:
        _strip(x, matrix, strip, fetch, to, 4, TILE_PANELS[3])
    elif METHOD != "integer":
        if rows == 5:
            _strip(x, matrix, strip, fetch, to, 5, TILE_PANELS[4])
        else:
            _strip(x, matrix, strip, fetch, to, 6, TILE_PANELS[5])


@inline
def _deliver(sums: Floats, rows: int, width: int, out: Floats) -> None:
    for r in range(rows):
        if width >= STRIP:
            store(row(out, r), load(sums + r * STRIP, 1, STRIP))
        else:
            copy(sums + r * STRIP, row(out, r), width, 1)


@inline
def _fetch(matrix: Panels, tile: int, tiles: int) -> Fetch:
    """Tiles that use a strip in turn each fetch a share of the next, so memory never idles."""
    if tiles == 1:
        return Fetch(AHEAD, 0)
    next_strip = matrix.panel_bytes * (STRIP // PANEL)
    lag = matrix.line_bytes * (tiles - 1) // tiles
    return Fetch(next_strip + matrix.panel_bytes * tile // tiles, lag)


@inline
def _place(task: int, cut: Cut, outputs: int) -> tuple[int, int, int, int, int]:
    """A task's first row, its rows, its strip, and its turn among how many tiles."""
    per_band = cut.band * ((outputs + STRIP - 1) // STRIP)
    first_tile, within = task // per_band * cut.band, task % per_band
    turns = min(cut.band, cut.tiles - first_tile)
    tile = first_tile + within % turns
    first, end = cut.rows * tile // cut.tiles, cut.rows * (tile + 1) // cut.tiles
    return first, end - first, within // turns, within % turns, turns


@kernel
def linear(task: int, sums: Scratch, x: Floats, cut: Cut, matrix: Panels, out: Floats) -> None:
    """Leaves its result in scratch, for `deliver`."""
    first, rows, strip, turn, turns = _place(task, cut, matrix.outputs)
    for r in range(rows):
        prefetch(row(out, first + r) + strip * STRIP, 1, STRIP)
    _multiply(row(x, first), rows, matrix, strip, _fetch(matrix, turn, turns), sums)


@kernel
def deliver(task: int, sums: Scratch, x: Floats, cut: Cut, matrix: Panels, out: Floats) -> None:
    first, rows, strip, _, _ = _place(task, cut, matrix.outputs)
    _deliver(sums, rows, matrix.outputs - strip * STRIP, row(out, first) + strip * STRIP)


@kernel
def expert_linear(
    task: int, sums: Scratch, x: Floats, runs: Ints, tile: int, matrix: Panels, out: Floats
) -> None:
    """Rows are in the order of `routing.sort_rows`. A task is one strip of one expert."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    run, column = row(runs, task // strips), task % strips * STRIP
    turns = (run[2] - run[1] + tile - 1) // tile
    for turn in range(turns):
        first, strip = run[1] + turn * tile, run[0] * strips + task % strips
        rows = min(tile, run[2] - first)
        _multiply(row(x, first), rows, matrix, strip, _fetch(matrix, turn, turns), sums)
        _deliver(sums, rows, matrix.outputs - column, row(out, first) + column)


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
                value = fma(code_values(codes, k, row(matrix.table, panel), 1, 1), scales, offsets)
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
    """Rounds each span to bytes. Their scale follows, and what undoes unsigned codes' offset."""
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
        cast(span, "i32")[SPAN // 4 + 1] = added * (-8 if KIND == "nibble" else -128)
