"""bf16 weights in 12 bits each, with no loss, so that a decode step reads a quarter less.

A bf16's high byte is its sign and most of its exponent, and nearly all of a matrix's weights have
one of 15 values there. A nibble indexes a table of those, and the low byte is kept as it is. Any
other weight is an "escape": it is stored as 0, and added from a list after the panel's products.

A panel of 16 outputs has 96 bytes for each 4 inputs: the nibbles, then the low bytes of two inputs,
then those of the next two.
"""

from tgi_py.kernels.cpu.native.constants import COMPACT_LINE, ISA, PANEL
from tgi_py.kernels.cpu.native.instructions import look_up_bytes
from tgi_py.kernels.cpu.native.language import (
    Bytes,
    Const,
    Floats,
    Ints,
    Scratch,
    Tile,
    inline,
    kernel,
    unrolled,
)
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, PrefetchPlan, bf16_values
from tgi_py.kernels.cpu.native.vector import (
    any_lane,
    bits,
    cast,
    convert,
    evens_first,
    flatten,
    fma,
    full,
    interleave,
    iota,
    load,
    prefetch,
    row,
    store,
    times,
    transpose,
    where,
    zip_bytes,
)


@inline
def _two_inputs(line: Bytes, table: Floats, pair: int, panels: Const) -> tuple[Tile, Tile]:
    """The bf16 weights of a line's first or second pair of inputs."""
    nibbles = bits(flatten(load(line, panels, 32)), "i32")
    high = look_up_bytes(ISA, table, (nibbles >> 4 * pair) & 0x0F0F0F0F)
    low = flatten(load(line + 32 * (1 + pair), panels, 32))
    return zip_bytes(low, bits(high, "u8"), 0), zip_bytes(low, bits(high, "u8"), 1)


@inline
def _escape(matrix: MatrixArgs, number: int) -> tuple[int, int, Tile]:
    """An escape's input, its output in the panel, and its value."""
    entry = row(matrix.escapes, number)
    return entry[0] // PANEL, entry[0] % PANEL, load(cast(entry + 1, "f32"), 1, 1)


@inline
def compact_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const, panels: Const
) -> Tile:
    line, table, inputs = row(matrix.weights, panel), row(matrix.table, panel), x
    sums, (ahead, lag) = full(0, "f32", rows, times(panels, PANEL)), prefetching
    for _ in range(matrix.depth // 4):
        prefetch(line, panels, COMPACT_LINE, ahead)
        for pair in unrolled(2):
            first, second = _two_inputs(line, table, pair, panels)
            sums = fma(load(inputs + 2 * pair, rows, 1), bf16_values(first), sums)
            sums = fma(load(inputs + 2 * pair + 1, rows, 1), bf16_values(second), sums)
        line, inputs, ahead = line + COMPACT_LINE, inputs + 4, ahead - lag
    sums, starts = interleave(sums), matrix.escape_starts + panel
    for p in range(panels):
        for number in range(starts[p], starts[p + 1]):
            k, lane, value = _escape(matrix, number)
            weights = where(iota(times(panels, PANEL)) == p * PANEL + lane, value, 0)
            sums = fma(load(x + k, rows, 1), weights, sums)
    return sums


@inline
def unpack_compact(matrix: MatrixArgs, panel: int, start: int, end: int, out: Floats) -> None:
    """A panel's weights for some inputs, in the order of `bf16_values`, without the escapes."""
    line, table = row(matrix.weights, panel) + start // 4 * COMPACT_LINE, row(matrix.table, panel)
    for _ in range((end - start) // 4):
        for pair in unrolled(2):
            first, second = _two_inputs(line, table, pair, 1)
            store(out + 2 * pair * PANEL, bf16_values(first))
            store(out + (2 * pair + 1) * PANEL, bf16_values(second))
        line, out = line + COMPACT_LINE, out + 4 * PANEL


@inline
def add_escapes(x: Floats, rows: int, matrix: MatrixArgs, panel: int, sums: Floats) -> None:
    """Finishes sums of `unpack_compact`'s weights, as `compact_tile` finishes its own."""
    for r in range(rows):
        store(row(sums, r), interleave(load(row(sums, r), 1, PANEL)))
    for number in range(matrix.escape_starts[panel], matrix.escape_starts[panel + 1]):
        k, lane, value = _escape(matrix, number)
        weights = where(iota(PANEL) == lane, value, 0)
        for r in range(rows):
            own = row(sums, r)
            store(own, fma(load(row(x, r) + k, 1, 1), weights, load(own, 1, PANEL)))


@inline
def read_compact_row(matrix: MatrixArgs, panel: int, lane: int, factor: float, out: Floats) -> None:
    """One output's weights, times `factor`."""
    table = cast(row(matrix.table, panel), "u8")
    for k in range(matrix.depth):
        line, pair = row(matrix.weights, panel) + k // 4 * COMPACT_LINE, k // 2 % 2
        at = lane // 8 * 16 + k % 2 * 8 + lane % 8  # the order that `zip_bytes` reads
        high, low = table[line[at] >> 4 * pair & 15], line[32 * (1 + pair) + at] & 255
        store(out + k, bits(full(high << 24 | low << 16, "i32", 1, 1), "f32") * factor)
    for number in range(matrix.escape_starts[panel], matrix.escape_starts[panel + 1]):
        k, escaped_lane, value = _escape(matrix, number)
        if escaped_lane == lane:
            store(out + k, value * factor)


@inline
def _in_zip_order(x: Tile) -> Tile:
    return bits(evens_first(bits(x, "i64"), 4), "i32")


@inline
def _transpose(rows: Bytes, count: int, depth: int, out: Bytes) -> None:
    """`count` rows of weights to [depth, PANEL]."""
    whole = depth - depth % 8 if count >= PANEL else 0
    for k in range(0, whole, 8):
        store(out + k * PANEL, transpose(load(rows + k, PANEL, 8)))
    for lane in range(PANEL):
        source = row(rows, min(lane, count - 1))  # the outputs that pad a panel are never used
        for k in range(whole, depth):
            out[k * PANEL + lane] = source[k]


@kernel
def compact_panel(
    panel: int,
    scratch: Scratch,
    dense: Bytes,
    outputs: int,
    depth: int,
    table: Bytes,
    out: Bytes,
    escapes: Ints,
    counts: Ints,
) -> None:
    """Encodes one panel's rows of a bf16 matrix. The table's first entry is 0."""
    source, found, count = cast(scratch, "i16"), row(escapes, panel), 0
    _transpose(row(cast(dense, "i16"), panel * PANEL), outputs - panel * PANEL, depth, source)
    for at in range(0, depth * PANEL, 2 * PANEL):
        weights = load(source + at, 1, times(2, PANEL))
        high, indices = convert(weights >> 8, "i8"), full(-1, "i8", 1, times(2, PANEL))
        for index in unrolled(16):
            indices = where(high == load(table + index, 1, 1), index, indices)
        low = convert(weights, "i8")
        if any_lane(indices < 0):
            for i in range(at, at + 2 * PANEL):
                if not any_lane(load(cast(table, "i8"), 1, 16) == source[i] >> 8):
                    found[2 * count], found[2 * count + 1] = i, source[i] << 16
                    count += 1
            low, indices = where(indices < 0, 0, low), where(indices < 0, 0, indices)
        line, pair = row(out, panel) + at // (4 * PANEL) * COMPACT_LINE, at // (2 * PANEL) % 2
        store(line, load(cast(line, "i32"), 1, 8) | _in_zip_order(indices) << 4 * pair)
        store(line + 32 * (1 + pair), _in_zip_order(low))
    counts[panel] = count
