"""Matmuls with packed matrices. A task is one tile of rows by one strip of output columns."""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.blocks import block_tile, quantize_span, read_row
from tgi_py.kernels.cpu.native.compact import compact_tile, read_compact_row
from tgi_py.kernels.cpu.native.constants import (
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    KIND,
    METHOD,
    PANEL,
    PREFETCH_BYTES,
    STAGES,
    STRIP,
    TILE_PANELS,
    TILE_ROWS,
)
from tgi_py.kernels.cpu.native.integer import integer_tile, quantize_group
from tgi_py.kernels.cpu.native.language import (
    Const,
    Floats,
    Ints,
    Scratch,
    function,
    inline,
    kernel,
)
from tgi_py.kernels.cpu.native.maths import copy, to_fp32
from tgi_py.kernels.cpu.native.staged import multiply_staged
from tgi_py.kernels.cpu.native.tiles import (
    MatrixArgs,
    PrefetchPlan,
    code_values,
    dense_tile,
    dequantize,
    dequantizing_tile,
    group_scales,
    panel_codes,
)
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    cast,
    load,
    prefetch,
    row,
    store,
    strided,
    times,
)
from tgi_py.kernels.cpu.native.words import quantize_row, widening_tile, word_tile


class RowTiling(NamedTuple):
    """How a matmul's input rows are divided.

    They form tiles, and a band of tiles stays in the L2 cache while every strip is multiplied by
    it.
    """

    rows: int
    tiles: int
    band: int  # tiles in a band


@function
def _strip(
    x: Floats,
    matrix: MatrixArgs,
    strip: int,
    prefetching: PrefetchPlan,
    out: Floats,
    rows: Const,
    panels: Const,
) -> None:
    for column in range(0, STRIP, panels * PANEL):
        output = strip * STRIP + column
        if METHOD == "dense":
            sums = dense_tile(x, matrix, output // PANEL, prefetching, rows, panels)
        elif METHOD == "compact":
            sums = compact_tile(x, matrix, output // PANEL, prefetching, rows, panels)
        elif METHOD == "integer":
            sums = integer_tile(x, matrix, output // PANEL, prefetching, out + column, rows)
        elif METHOD == "words" and KIND == "i16":
            sums = word_tile(x, matrix, output // PANEL, prefetching, rows)
        elif METHOD == "words":
            sums = widening_tile(x, matrix, output // PANEL, prefetching, rows)
        elif METHOD == "blocks":
            sums = block_tile(x, matrix, output // PANEL, prefetching, rows)
        else:
            sums = dequantizing_tile(x, matrix, output // PANEL, prefetching, rows, panels)
        if address_of(matrix.bias):
            sums += load(matrix.bias + output, 1, times(panels, PANEL))
        store(strided(out + column, STRIP), sums)


@function
def _multiply(
    x: Floats, rows: int, matrix: MatrixArgs, strip: int, prefetching: PrefetchPlan, out: Floats
) -> None:
    """A tile of rows times a strip. Each row count has its own compiled code."""
    if STAGES and rows >= TILE_ROWS:
        multiply_staged(x, rows, matrix, strip, out)
    elif rows == 1:
        _strip(x, matrix, strip, prefetching, out, 1, TILE_PANELS[0])
    elif rows == 2:
        _strip(x, matrix, strip, prefetching, out, 2, TILE_PANELS[1])
    elif rows == 3:
        _strip(x, matrix, strip, prefetching, out, 3, TILE_PANELS[2])
    elif rows == 4:
        _strip(x, matrix, strip, prefetching, out, 4, TILE_PANELS[3])
    elif METHOD == "compact" or METHOD == "dequantizing" or METHOD == "integer":
        _strip(x, matrix, strip, prefetching, out, 5, TILE_PANELS[4])
    elif METHOD == "dense" or KIND == "i16":
        if rows == 5:
            _strip(x, matrix, strip, prefetching, out, 5, TILE_PANELS[4])
        else:
            _strip(x, matrix, strip, prefetching, out, 6, TILE_PANELS[5])


@inline
def _write_out(sums: Floats, rows: int, width: int, out: Floats) -> None:
    for r in range(rows):
        if width >= STRIP:
            store(row(out, r), load(sums + r * STRIP, 1, STRIP))
        else:
            copy(sums + r * STRIP, row(out, r), width, 1)


@inline
def _plan_prefetch(matrix: MatrixArgs, tile: int, tiles: int) -> PrefetchPlan:
    """The tiles that use a strip each prefetch a piece of the next, so memory never idles."""
    if tiles == 1:
        return PrefetchPlan(PREFETCH_BYTES, 0)
    next_strip = matrix.panel_bytes * (STRIP // PANEL)
    lag = matrix.line_bytes * (tiles - 1) // tiles
    return PrefetchPlan(next_strip + matrix.panel_bytes * tile // tiles, lag)


@inline
def _locate(task: int, tiling: RowTiling, outputs: int) -> tuple[int, int, int, int, int]:
    """A task's first row, row count and strip; its tile's index in the band; the band's size."""
    per_band = tiling.band * ((outputs + STRIP - 1) // STRIP)
    first_tile, within = task // per_band * tiling.band, task % per_band
    num_tiles = min(tiling.band, tiling.tiles - first_tile)
    tile = first_tile + within % num_tiles
    first, end = tiling.rows * tile // tiling.tiles, tiling.rows * (tile + 1) // tiling.tiles
    return first, end - first, within // num_tiles, within % num_tiles, num_tiles


@kernel
def linear(
    task: int, sums: Scratch, x: Floats, tiling: RowTiling, matrix: MatrixArgs, out: Floats
) -> None:
    """The first phase of a matmul. It leaves its result in scratch, for `commit`."""
    first, rows, strip, tile_index, num_tiles = _locate(task, tiling, matrix.outputs)
    for r in range(rows):
        prefetch(row(out, first + r) + strip * STRIP, 1, STRIP)
    _multiply(
        row(x, first), rows, matrix, strip, _plan_prefetch(matrix, tile_index, num_tiles), sums
    )


@kernel
def commit(
    task: int, sums: Scratch, x: Floats, tiling: RowTiling, matrix: MatrixArgs, out: Floats
) -> None:
    """The second phase of a matmul: copies the result from scratch to `out`."""
    first, rows, strip, _, _ = _locate(task, tiling, matrix.outputs)
    _write_out(sums, rows, matrix.outputs - strip * STRIP, row(out, first) + strip * STRIP)


class ExpertRows(NamedTuple):
    """How `routing.sort_rows` ordered a mixture's rows."""

    runs: Ints
    sources: Ints
    tile: int  # rows in a tile
    longest: int  # the most rows that one expert can have


@kernel
def expert_linear(
    task: int, sums: Scratch, x: Floats, order: ExpertRows, matrix: MatrixArgs, out: Floats
) -> None:
    """The first phase of one strip of one expert. It leaves all its rows' results in scratch."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    run = row(order.runs, task // strips)
    # A thread that lost the race for this task may read `runs` while a later op rewrites it.
    strip, start, rows = run[0] * strips + task % strips, run[1], run[2]
    rows = min(rows - start, order.longest)
    num_tiles = (rows + order.tile - 1) // order.tile
    for tile in range(num_tiles):
        first, end = rows * tile // num_tiles, rows * (tile + 1) // num_tiles
        prefetching = _plan_prefetch(matrix, tile, num_tiles)
        _multiply(
            row(x, start + first), end - first, matrix, strip, prefetching, sums + first * STRIP
        )


@kernel
def expert_commit(
    task: int, sums: Scratch, x: Floats, order: ExpertRows, matrix: MatrixArgs, out: Floats
) -> None:
    """The second phase: copies each row from scratch to its place before the sort."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    run, column = row(order.runs, task // strips), task % strips * STRIP
    for i in range(run[2] - run[1]):
        target = row(out, order.sources[run[1] + i]) + column
        _write_out(sums + i * STRIP, 1, matrix.outputs - column, target)


@kernel
def head_linear(
    task: int, sums: Scratch, x: Floats, tokens: int, matrix: MatrixArgs, out: Floats
) -> None:
    """Each head of x times its own dense matrix. A task is one strip of one head."""
    strips = (matrix.outputs + STRIP - 1) // STRIP
    head, column = task // strips, task % strips * STRIP
    x, out = x + head * matrix.depth, out + head * matrix.outputs + column
    num_tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
    for tile_index in range(num_tiles):
        first = tile_index * TILE_ROWS
        rows, prefetching = (
            min(TILE_ROWS, tokens - first),
            _plan_prefetch(matrix, tile_index, num_tiles),
        )
        _multiply(row(x, first), rows, matrix, task, prefetching, sums)
        _write_out(sums, rows, matrix.outputs - column, row(out, first))


@kernel
def lookup(
    t: int, matrix: MatrixArgs, ids: Ints, first: int, scale: float, width: int, out: Floats
) -> None:
    output = ids[t] - first
    panel, column = output // PANEL, output % PANEL
    if output < 0 or output >= matrix.outputs:
        for k in range(width):
            row(out, t)[k] = 0
    elif METHOD == "dense":
        w = row(cast(matrix.weights, KIND), panel) + column
        for k in range(matrix.depth):
            store(row(out, t) + k, to_fp32(load(w + k * PANEL, 1, 1)) * scale)
    elif METHOD == "compact":
        read_compact_row(matrix, panel, column, scale, row(out, t))
    elif METHOD == "blocks":
        read_row(matrix, panel, column, scale, row(out, t))
    elif KIND != "i16":
        codes = panel_codes(matrix, panel) + column
        for g in range(matrix.depth // matrix.group):
            scales, offsets = group_scales(matrix, panel, g * PANEL + column, 1, 1)
            for k in range(g * matrix.group, (g + 1) * matrix.group):
                value = code_values(codes, k, row(matrix.table, panel), 1, 1)
                store(row(out, t) + k, dequantize(value, scales, offsets) * scale)


@kernel
def reorder_inputs(
    t: int, x: Floats, columns: Ints, experts: Ints, depth: int, out: Floats
) -> None:
    """Gathers a row's inputs in the order of a weight's `columns`."""
    order = row(columns, experts[t] if address_of(experts) else 0)
    for k in range(depth):
        row(out, t)[k] = row(x, t)[order[k]] if order[k] >= 0 else 0


@kernel
def quantize_inputs(t: int, x: Floats, depth: int, out: Floats) -> None:
    """Rounds a row's inputs to the integers that METHOD multiplies."""
    if METHOD == "words":
        quantize_row(row(x, t), depth, row(out, t))
        return
    for g in range(depth // INPUT_GROUP):
        values, group = row(x, t) + g * INPUT_GROUP, row(out, t) + g * INPUT_GROUP_WORDS
        if METHOD == "blocks":
            quantize_span(values, group)
        else:
            quantize_group(values, group)
