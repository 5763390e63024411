"""Multiplies many rows by weights that are costly to unpack, unpacking each only once.

A chunk of one panel is staged in the L1 cache, as floats or for `int4` as bytes, and then every
tile of rows uses it. The result has the bits that one row gets from its method's own tile: it is
the same chain of multiply-adds, which is only parked in memory between chunks.
"""

from tgi_py.kernels.cpu.native.compact import add_escapes, unpack_compact
from tgi_py.kernels.cpu.native.constants import (
    INPUT_GROUP,
    INPUT_GROUP_WORDS,
    METHOD,
    PANEL,
    STAGED_WORDS,
    STRIP,
    TILE_ROWS,
    UNROLL,
)
from tgi_py.kernels.cpu.native.integer import UNPACKED_LINES, add_unpacked_group, unpack_nibbles
from tgi_py.kernels.cpu.native.language import Bytes, Const, Floats, function, inline, unrolled
from tgi_py.kernels.cpu.native.tiles import (
    MatrixArgs,
    code_values,
    dequantize,
    is_scaled_last,
    matmul_scales,
    panel_codes,
    stored_scales,
)
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    fma,
    full,
    load,
    prefetch,
    row,
    store,
    strided,
    times,
)


@function
def _stage(matrix: MatrixArgs, panel: int, start: int, end: int, out: Floats) -> None:
    """Writes one panel's weights for the inputs from `start` to `end`."""
    if METHOD == "compact":
        unpack_compact(matrix, panel, start, end, out)
        return
    if METHOD == "integer":
        unpack_nibbles(matrix, panel, start, end, out)
        return
    w, table = panel_codes(matrix, panel), row(matrix.table, panel)
    for g in range(start // matrix.group, (end - 1) // matrix.group + 1):
        scales, offsets = matmul_scales(matrix, panel, g, 1)
        k, last = max(start, g * matrix.group), min(end, (g + 1) * matrix.group)
        while k + 8 <= last:
            for i in unrolled(8):
                values = code_values(w, (k & -8) + i, table, 1, PANEL)
                store(out + (k + i - start) * PANEL, dequantize(values, scales, offsets))
            k += 8
        for rest in range(k, last):
            values = code_values(w, rest, table, 1, PANEL)
            store(out + (rest - start) * PANEL, dequantize(values, scales, offsets))


@function
def _accumulate(
    x: Floats, w: Floats, depth: int, upcoming: Bytes, step: int, out: Floats, rows: Const
) -> None:
    """Meanwhile it prefetches from `upcoming`, `step` bytes for each UNROLL inputs."""
    if METHOD == "integer":
        for _ in range(depth // INPUT_GROUP):
            prefetch(upcoming, 1, times(8, PANEL))
            add_unpacked_group(x, w, out, rows)
            x, w = x + INPUT_GROUP_WORDS, w + UNPACKED_LINES * PANEL
            upcoming += INPUT_GROUP // UNROLL * step
        return
    sums = load(out, rows, PANEL)
    for _ in range(depth // UNROLL):
        prefetch(upcoming, 1, times(2, PANEL))
        for k in unrolled(UNROLL):
            sums = fma(load(x + k, rows, 1), load(w + k * PANEL, 1, PANEL), sums)
        x, w, upcoming = x + UNROLL, w + UNROLL * PANEL, upcoming + step
    for k in range(depth % UNROLL):
        sums = fma(load(x + k, rows, 1), load(w + k * PANEL, 1, PANEL), sums)
    store(out, sums)


@inline
def _multiply_chunk(
    x: Floats, rows: int, w: Floats, depth: int, upcoming: Bytes, input_bytes: int, out: Floats
) -> None:
    """Each tile prefetches its share of the next chunk. The rows are divided evenly."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    step = UNROLL * input_bytes // tiles + 1
    for tile in range(tiles):
        first, last = rows * tile // tiles, rows * (tile + 1) // tiles
        inputs, sums = row(x, first), row(out, first)
        share = upcoming + tile * depth * input_bytes // tiles
        if last - first == 3:
            _accumulate(inputs, w, depth, share, step, sums, 3)
        elif last - first == 4:
            _accumulate(inputs, w, depth, share, step, sums, 4)
        elif last - first == 5:
            _accumulate(inputs, w, depth, share, step, sums, 5)
        else:
            _accumulate(inputs, w, depth, share, step, sums, 6)


@function
def multiply_staged(x: Floats, rows: int, matrix: MatrixArgs, strip: int, out: Floats) -> None:
    """At least TILE_ROWS rows times a strip. The staged weights lie after `out`'s rows."""
    out, staged = strided(out, STRIP), out + rows * STRIP
    panels, chunk = STRIP // PANEL, STAGED_WORDS // PANEL
    if METHOD == "integer":
        chunk = chunk // UNPACKED_LINES * INPUT_GROUP
    input_bytes = matrix.panel_bytes // matrix.depth
    weights = strided(matrix.weights, matrix.panel_bytes)
    for r in range(rows):
        store(row(out, r), full(0, "f32", 1, STRIP))
    for start in range(0, matrix.depth, chunk):
        end = min(start + chunk, matrix.depth)
        inputs = x + (start // INPUT_GROUP * INPUT_GROUP_WORDS if METHOD == "integer" else start)
        for p in range(panels):
            panel = strip * panels + p
            _stage(matrix, panel, start, end, staged)
            if p + 1 < panels:
                upcoming = row(weights, panel + 1) + start * input_bytes
            elif end < matrix.depth:
                upcoming = row(weights, panel - p) + end * input_bytes
            else:
                upcoming = row(weights, panel + 1)
            _multiply_chunk(
                inputs, rows, staged, end - start, upcoming, input_bytes, out + p * PANEL
            )
    if METHOD == "compact":
        for p in range(panels):
            add_escapes(x, rows, matrix, strip * panels + p, out + p * PANEL)
    if is_scaled_last(matrix):
        for p in range(panels):
            scales = stored_scales(matrix, strip * panels + p, 0, 1, PANEL)
            for r in range(rows):
                store(row(out, r) + p * PANEL, load(row(out, r) + p * PANEL, 1, PANEL) * scales)
    if address_of(matrix.bias):
        bias = load(matrix.bias + strip * STRIP, 1, STRIP)
        for r in range(rows):
            store(row(out, r), load(row(out, r), 1, STRIP) + bias)
