"""Multiplies many rows by quantised weights in fp32, dequantising each weight once for all rows.

The result has the bits of `tiles.dequantizing_tile`'s: the same chain of multiply-adds, which is
only parked in memory between chunks.
"""

from tgi_py.kernels.cpu.native.constants import DEQUANTIZED_INPUTS, PANEL, STRIP, TILE_ROWS, UNROLL
from tgi_py.kernels.cpu.native.language import Const, Floats, function, inline, unrolled
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, code_values, group_scales, panel_codes
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    fma,
    full,
    load,
    prefetch,
    row,
    store,
    strided,
)


@function
def _dequantize(matrix: MatrixArgs, panel: int, start: int, end: int, out: Floats) -> None:
    """Writes one panel's weights for the inputs from `start` to `end`."""
    w, table = panel_codes(matrix, panel), row(matrix.table, panel)
    input_bytes = matrix.panel_bytes // matrix.depth
    for g in range(start // matrix.group, (end - 1) // matrix.group + 1):
        scales, offsets = group_scales(matrix, panel, g * PANEL, 1, PANEL)
        for k in range(max(start, g * matrix.group), min(end, (g + 1) * matrix.group)):
            prefetch(w, 1, 1, (k + DEQUANTIZED_INPUTS) * input_bytes)
            values = fma(code_values(w, k, table, 1, PANEL), scales, offsets)
            store(out + (k - start) * PANEL, values)


@function
def _accumulate(x: Floats, w: Floats, depth: int, out: Floats, rows: Const) -> None:
    for column in range(0, STRIP, PANEL):
        target, inputs, weights = strided(out + column, STRIP), x, w + column * DEQUANTIZED_INPUTS
        sums = load(target, rows, PANEL)
        for _ in range(depth // UNROLL):
            for k in unrolled(UNROLL):
                sums = fma(load(inputs + k, rows, 1), load(weights + k * PANEL, 1, PANEL), sums)
            inputs, weights = inputs + UNROLL, weights + UNROLL * PANEL
        for k in range(depth % UNROLL):
            sums = fma(load(inputs + k, rows, 1), load(weights + k * PANEL, 1, PANEL), sums)
        store(target, sums)


@inline
def _accumulate_tile(x: Floats, rows: int, w: Floats, depth: int, out: Floats) -> None:
    """More than TILE_ROWS rows, divided evenly, give tiles of at least half as many."""
    if rows == 3:
        _accumulate(x, w, depth, out, 3)
    elif rows == 4:
        _accumulate(x, w, depth, out, 4)
    elif rows == 5:
        _accumulate(x, w, depth, out, 5)
    else:
        _accumulate(x, w, depth, out, 6)


@function
def multiply_dequantized(x: Floats, rows: int, matrix: MatrixArgs, strip: int, out: Floats) -> None:
    """More than TILE_ROWS rows times a strip. A chunk's weights are kept after `out`'s rows."""
    w, tiles = out + rows * STRIP, (rows + TILE_ROWS - 1) // TILE_ROWS
    for r in range(rows):
        store(out + r * STRIP, full(0, "f32", 1, STRIP))
    for start in range(0, matrix.depth, DEQUANTIZED_INPUTS):
        end = min(start + DEQUANTIZED_INPUTS, matrix.depth)
        for column in range(0, STRIP, PANEL):
            panel = (strip * STRIP + column) // PANEL
            _dequantize(matrix, panel, start, end, w + column * DEQUANTIZED_INPUTS)
        for tile in range(tiles):
            first, last = rows * tile // tiles, rows * (tile + 1) // tiles
            inputs = row(x, first) + start
            _accumulate_tile(inputs, last - first, w, end - start, out + first * STRIP)
    if address_of(matrix.bias):
        bias = load(matrix.bias + strip * STRIP, 1, STRIP)
        for r in range(rows):
            store(out + r * STRIP, load(out + r * STRIP, 1, STRIP) + bias)
