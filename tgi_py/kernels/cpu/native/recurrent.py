"""The recurrent ops. A task takes some channels, or one head, through all the tokens of a row.

Each token's arithmetic is the same wherever a row begins or ends. Tasks change their state in
place, so they have no second phase: another thread must not repeat them.
"""

import math
from typing import NamedTuple

from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.kernels.cpu.native.constants import LANES, LINE_WORDS
from tgi_py.kernels.cpu.native.language import (
    Const,
    Floats,
    Ints,
    Scratch,
    Tile,
    function,
    inline,
    kernel,
)
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2, read, sigmoid, write
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    address_of,
    fma,
    full,
    iota,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    row,
    store,
    store_where,
    strided,
)

CONV_CHANNELS = 512  # in a task, so that its part of the ring stays in the L1 cache
_CONV_TILE = 32
# A head's matrix is stored in blocks of this many columns, and perhaps a last of half as many. A
# block stays in the L1 cache while SPAN tokens go through it.
COLUMNS = 32
SPAN = 32

# The scalars that end a record. The log's first record also has the base position.
_DECAY, _GAIN, _KEY_DOT_QUERY, _BASE = range(4)
_BASE_MODULUS = 256  # so that a float holds any base exactly
_PREFETCH_BYTES = 2048


class RowArgs(NamedTuple):
    """A step's rows, as a kernel's argument: see `Batch`."""

    count: int  # type: ignore[assignment]
    starts: Ints
    slots: Ints
    lengths: Ints
    state_table: Ints


class ConvArgs(NamedTuple):
    """`ConvParams`, as a kernel's argument."""

    weight: Floats
    bias: Floats
    taps: int
    channels: int
    gated: int
    ring_size: int


class StateArgs(NamedTuple):
    """`ScanState`, as a kernel's argument."""

    matrices: Floats
    logs: Floats
    key_size: int
    columns: int
    record: int  # the floats in a record of the log


class HeadArgs(NamedTuple):
    """The inputs of `linear_attention`, and its `LinearAttentionParams`."""

    q: Floats
    k: Floats
    v: Floats
    dt: Floats
    beta: Floats
    group: int  # heads for each key head
    value_size: int
    rate: Floats
    step_bias: Floats
    skip: Floats
    min_step: float
    max_step: float
    l2_eps: float


@inline
def _entry(states: Floats, rows: RowArgs, r: int) -> Floats:
    return row(states, rows.state_table[rows.slots[r]])


@inline
def _scalars(record: Floats, state: StateArgs) -> Floats:
    return record + (state.record - LINE_WORDS)


@inline
def _softplus(x: Tile) -> Tile:
    """log(1 + exp(x)), from the series of log(1 + y) = 2 atanh(y / (2 + y))."""
    y = exp2(absolute(x) * -LOG2_E)
    z = y / (y + 2)
    square = z * z
    series = fma(fma(fma(square, 2 / 13, 2 / 11), square, 2 / 9), square, 2 / 7)
    return fma(fma(fma(fma(series, square, 2 / 5), square, 2 / 3), square, 2), z, maximum(0, x))


@inline
def _zero(x: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        write(x, i, count, full(0, "f32", 1, LANES))


@function
def _dot(x: Floats, y: Floats, size: int) -> float:
    sums = full(0, "f32", 1, LANES)
    for i in range(0, size, LANES):
        sums = fma(read(x, i, size, 0), read(y, i, size, 0), sums)
    return reduce_sum(sums)


@function
def _copy(x: Floats, out: Floats, count: int, scale: float) -> None:
    copy(x, out, count, scale)


@inline
def _begin(matrix: Floats, log: Floats, state: StateArgs, position: int) -> int:
    """Returns how many of the log's tokens precede `position`. At 0, clears the matrix."""
    if position == 0:
        _zero(matrix, state.key_size * state.columns)
        return 0
    count, base = 0, _scalars(log, state)[_BASE]
    while count < SHORT_ROW and (position - count) % _BASE_MODULUS != base:
        count += 1
    return count


@inline
def _set_base(log: Floats, state: StateArgs, position: int) -> None:
    _scalars(log, state)[_BASE] = position % _BASE_MODULUS


@inline
def _convolve(
    x: Floats, conv: ConvArgs, ring: Floats, own: int, taps: int, i: int, out: Floats, width: Const
) -> None:
    """One token's `width` channels from i on. Its input goes to row `own` of the ring."""
    prefetch(row(x, 2) + i, 1, width)
    y = load(x + i, 1, width)
    if conv.gated:
        y = y * load(x + 2 * conv.channels + i, 1, width)
    store(row(ring, own) + i, y)
    y, at = y * load(row(conv.weight, conv.taps - 1) + i, 1, width), own
    for back in range(1, taps):
        at = at - 1 if at else conv.ring_size - 1
        weight = load(row(conv.weight, conv.taps - 1 - back) + i, 1, width)
        y = fma(load(row(ring, at) + i, 1, width), weight, y)
    if address_of(conv.bias):
        y += load(conv.bias + i, 1, width)
    store(out + i, y * (load(x + conv.channels + i, 1, width) if conv.gated else sigmoid(y)))


@kernel
def causal_conv(
    task: int, x: Floats, conv: ConvArgs, rings: Floats, rows: RowArgs, out: Floats
) -> None:
    r, first = task % rows.count, task // rows.count * CONV_CHANNELS
    count, end = min(CONV_CHANNELS, conv.channels - first), rows.starts[r + 1]
    whole = first + count - count % _CONV_TILE
    # The task's channels have a ring of their own, whose rows lie together.
    ring = strided(_entry(rings, rows, r) + first * (conv.ring_size - 1), count)
    for t in range(rows.starts[r], end):
        position = rows.lengths[r] - end + t
        own, taps = position % conv.ring_size, min(conv.taps, position + 1)
        for i in range(first, whole, _CONV_TILE):
            _convolve(row(x, t), conv, ring, own, taps, i, row(out, t), _CONV_TILE)
        for i in range(whole, first + count):
            _convolve(row(x, t), conv, ring, own, taps, i, row(out, t), 1)


@function
def _prepare(record: Floats, inputs: HeadArgs, state: StateArgs, t: int, head: int) -> None:
    """Writes a token's key | value | scalars | query. Its update will replace the value."""
    size, scalars = state.key_size, _scalars(record, state)
    q, k = (
        row(inputs.q, t) + head // inputs.group * size,
        row(inputs.k, t) + head // inputs.group * size,
    )
    step = _softplus(full(row(inputs.dt, t)[head] + inputs.step_bias[head], "f32", 1, 1))
    step = minimum(inputs.max_step, maximum(inputs.min_step, step))
    scalars[_DECAY] = reduce_sum(exp2(step * (inputs.rate[head] * LOG2_E)))
    if address_of(inputs.beta):
        scalars[_GAIN] = reduce_sum(sigmoid(full(row(inputs.beta, t)[head], "f32", 1, 1)))
        q_scale = 1 / math.sqrt((_dot(q, q, size) + inputs.l2_eps) * size)
        k_scale = 1 / math.sqrt(_dot(k, k, size) + inputs.l2_eps)
    else:
        scalars[_GAIN] = reduce_sum(step)
        q_scale = k_scale = 1.0
    _copy(k, record, size, k_scale)
    _copy(q, record + state.record, size, q_scale)
    scalars[_KEY_DOT_QUERY] = _dot(record, record + state.record, size)
    v = row(inputs.v, t) + head * inputs.value_size
    for i in range(0, state.columns, LANES):
        store(record + size + i, read(v, i, inputs.value_size, 0))


class _Span(NamedTuple):
    """Consecutive records: some whose updates are known, and then those of new tokens."""

    records: Floats
    known: int  # at least one
    end: int
    kept: int  # how many updates go into the stored matrix; the others go to `spare`
    spare: Floats


@function
def _scan_block(
    block: Floats,
    span: _Span,
    inputs: HeadArgs,
    state: StateArgs,
    head: int,
    column: int,
    out: Floats,
    width: Const,
) -> None:
    """Takes a span through one block of a matrix's columns, in one pass for each token.

    The pass applies the previous token's update, and multiplies the result by this token's key
    and query. This token's own update then adds only a multiple of itself to the output.
    """
    size, source, is_delta = state.key_size, block, address_of(inputs.beta)
    for j in range(1, span.end):
        previous, token = row(span.records, j - 1), row(span.records, max(j, span.known))
        target, query = block if j <= span.kept else span.spare, token + state.record
        decay = _scalars(previous, state)[_DECAY]
        update = load(previous + size + column, 1, width)
        y = recalled = full(0, "f32", 1, width)
        for i in range(size):
            if j == 1:
                prefetch(source + i * width, 1, width, _PREFETCH_BYTES)
            cells = fma(update, previous[i], load(source + i * width, 1, width) * decay)
            store(target + i * width, cells)
            y = fma(cells, query[i], y)
            if is_delta:
                recalled = fma(cells, token[i], recalled)
        source = target
        if j >= span.known:
            scalars, v = _scalars(token, state), load(token + size + column, 1, width)
            update = (v - recalled * scalars[_DECAY]) * scalars[_GAIN]
            store(token + size + column, update)
            y = fma(update, scalars[_KEY_DOT_QUERY], y * scalars[_DECAY])
            if address_of(inputs.skip):
                y = fma(v, inputs.skip[head], y)
            real = iota(width) < inputs.value_size - column
            store_where(row(out, j - span.known) + head * inputs.value_size + column, real, y)


@kernel
def linear_attention(
    task: int, scratch: Scratch, inputs: HeadArgs, state: StateArgs, rows: RowArgs, out: Floats
) -> None:
    """`Ops.linear_attention`. Scratch has a spare block, and then SHORT_ROW + SPAN records."""
    r, head, size = task % rows.count, task // rows.count, state.key_size
    start, end = rows.starts[r], rows.starts[r + 1]
    if start == end:
        return
    matrix = _entry(state.matrices, rows, r) + head * size * state.columns
    log = strided(_entry(state.logs, rows, r) + head * SHORT_ROW * state.record, state.record)
    records = strided(scratch + size * COLUMNS, state.record + size)

    known = _begin(matrix, log, state, rows.lengths[r] - (end - start))
    for j in range(known):
        _copy(row(log, j), row(records, j), state.record, 1)
    if known == 0:  # an update that changes nothing
        _zero(records, state.record)
        _scalars(records, state)[_DECAY], known = 1, 1

    for first in range(start, end, SPAN):
        count = min(SPAN, end - first)
        for j in range(count):
            _prepare(row(records, known + j), inputs, state, first + j, head)
        # The matrix gets no update of a short row. Of a long one, it lacks only the last.
        logged = count if end - start <= SHORT_ROW else 1
        span = _Span(records, known, known + count, known + count - logged, scratch)
        for column in range(0, state.columns, COLUMNS):
            block = matrix + column * size
            if column + COLUMNS <= state.columns:
                _scan_block(block, span, inputs, state, head, column, row(out, first), COLUMNS)
            else:
                _scan_block(block, span, inputs, state, head, column, row(out, first), LINE_WORDS)
        for j in range(logged):
            _copy(row(records, span.kept + j), row(log, j), state.record, 1)
        _set_base(log, state, rows.lengths[r] - end + first + count - logged)
        _copy(log, records, state.record, 1)
        known = 1


@function
def _selective_update(
    source: Floats,
    target: Floats,
    record: Floats,
    state: StateArgs,
    rate: Floats,
    c: Floats,
    width: int,
    y: Floats,
) -> None:
    """Applies one token's record to a matrix, and writes the product of C and the result to y."""
    size, columns = state.key_size, state.columns
    for i in range(0, width, LANES):
        update = load(record + size + i, 1, LANES)
        step = load(record + size + columns + i, 1, LANES) * LOG2_E
        sums = full(0, "f32", 1, LANES)
        for n in range(size):
            decay = exp2(step * read(row(rate, n), i, width, 0))
            cells = fma(update, record[n], load(source + n * columns + i, 1, LANES) * decay)
            store(target + n * columns + i, cells)
            sums = fma(cells, c[n], sums)
        store(y + i, sums)


@kernel
def selective_scan(
    task: int,
    scratch: Scratch,
    x: Floats,
    dt: Floats,
    b: Floats,
    c: Floats,
    channels: int,
    rate: Floats,
    skip: Floats,
    state: StateArgs,
    rows: RowArgs,
    out: Floats,
) -> None:
    """`Ops.selective_scan`. Scratch has a row of outputs, and then a spare matrix."""
    r, group, size, columns = task % rows.count, task // rows.count, state.key_size, state.columns
    start, end, first = rows.starts[r], rows.starts[r + 1], group * columns
    if start == end:
        return
    matrix = _entry(state.matrices, rows, r) + first * size
    log = strided(_entry(state.logs, rows, r) + group * SHORT_ROW * state.record, state.record)
    width, position = min(columns, channels - first), rows.lengths[r] - (end - start)

    for j in range(_begin(matrix, log, state, position)):
        _selective_update(matrix, matrix, row(log, j), state, rate + first, c, width, scratch)
    short = end - start <= SHORT_ROW
    source, target = matrix, scratch + columns if short else matrix
    for t in range(start, end):
        record, inputs = row(log, (t - start) % SHORT_ROW), row(x, t) + first
        _copy(row(b, t), record, size, 1)
        for i in range(0, width, LANES):
            step = _softplus(read(row(dt, t) + first, i, width, 0))
            store(record + size + i, step * read(inputs, i, width, 0))
            store(record + size + columns + i, step)
        _selective_update(source, target, record, state, rate + first, row(c, t), width, scratch)
        source = target
        for i in range(0, width, LANES):
            y = load(scratch + i, 1, LANES)
            y = fma(read(inputs, i, width, 0), read(skip + first, i, width, 0), y)
            write(row(out, t) + first, i, width, y)
    _set_base(log, state, position if short else rows.lengths[r])
