"""The gated delta rule and Mamba-2: token by token in short rows, and by chunks in long ones.

A head's matrix is stored transposed, [value size, key size]. A record of its log is
key | update | decay | base. Every record has the base position, so that each program of a long row,
which has only some of a head's values, reads and writes a copy of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.recurrent import L2_EPS, LinearAttentionParams, ScanState
from tgi_py.kernels.triton.rows import read_tile, row_groups, row_tiles
from tgi_py.kernels.triton.scans import LOG_TOKENS, as_base, num_accepted, softplus

_CHUNK_BITS = tl.constexpr(5)
_CHUNK = tl.constexpr(32)  # tokens of a long row that share one update of the matrix
_VALUE_TILE = 32  # values in a program of a long row
_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _matrix_at(
    cells: tl.tensor,
    log: tl.tensor,
    position: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    copy: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """Loads these values' rows of a matrix, and applies the logged updates before `position`."""
    valid = (value[:, None] < VALUES) & (key[None, :] < KEYS)
    matrix = tl.load(cells, valid & (position > 0), other=0)
    for index in range(num_accepted(log + copy * RECORD + KEYS + VALUES + 1, position)):
        record = log + index * RECORD
        k = tl.load(record + key, key < KEYS, other=0)
        update = tl.load(record + KEYS + value, value < VALUES, other=0)
        matrix = matrix * tl.load(record + KEYS + VALUES) + update[:, None] * k[None, :]
    return matrix


@triton.jit
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    steps: tl.tensor,
    gains: tl.tensor,
    rate: tl.tensor,
    skip: tl.tensor,
    count: tl.tensor,
    matrix: tl.tensor,
    log: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    DELTA: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """Runs a short row, and logs its updates. `steps` and `gains` have a lane for each token."""
    for t in range(count):
        own = tl.arange(0, LOG_TOKENS) == t
        decay = tl.exp(tl.sum(tl.where(own, steps, 0)) * rate)
        queries = tl.load(q + t * q_stride + key, key < KEYS, other=0).to(tl.float32)
        keys = tl.load(k + t * k_stride + key, key < KEYS, other=0).to(tl.float32)
        values = tl.load(v + t * v_stride + value, value < VALUES, other=0).to(tl.float32)
        matrix *= decay
        update = values
        if DELTA:
            queries *= tl.rsqrt((tl.sum(queries * queries) + _L2_EPS) * KEYS)
            keys *= tl.rsqrt(tl.sum(keys * keys) + _L2_EPS)
            update -= tl.sum(matrix * keys[None, :], 1)
        update *= tl.sum(tl.where(own, gains, 0))
        matrix += update[:, None] * keys[None, :]
        y = tl.sum(matrix * queries[None, :], 1) + skip * values
        tl.store(out + t * out_stride + value, y, value < VALUES)
        tl.store(log + t * RECORD + key, keys, key < KEYS)
        tl.store(log + t * RECORD + KEYS + value, update, value < VALUES)
        tl.store(log + t * RECORD + KEYS + VALUES, decay)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """a @ b on the tensor cores for NARROW, with twice its precision.

    A wider operand is split into its rounded value and the rest. Rounding alone would add an error
    to the state in every chunk, which a slow decay keeps.
    """
    a_high, b_high = a.to(NARROW), b.to(NARROW)
    product = tl.dot(a_high, b_high, input_precision="ieee")
    if a.dtype != NARROW:
        product = tl.dot((a - a_high.to(tl.float32)).to(NARROW), b_high, product)
    if b.dtype != NARROW:
        product = tl.dot(a_high, (b - b_high.to(tl.float32)).to(NARROW), product)
    return product


@triton.jit
def _squared_lengths(rows: tl.tensor) -> tl.tensor:
    wide = rows.to(tl.float32)
    return tl.sum(wide * wide, 1)


@triton.jit
def _unit_triangular_inverse(upper: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """The inverse of I + the part of `upper` above its diagonal.

    Each round joins the inverses of neighbouring diagonal blocks. A series in powers of `upper`
    would take as many products, and lose all precision where a chunk's keys are alike.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i < j) & ((i ^ j) == 1), -upper, 0))
    for level in tl.static_range(1, _CHUNK_BITS):
        corners = tl.where((i < j) & ((i ^ j) >> level == 1), upper, 0)
        product = _dot(inverse, corners, NARROW)
        inverse -= _dot(product, inverse, NARROW)
    return inverse


@triton.jit
def _chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    gains: tl.tensor,
    matrix: tl.tensor,
    DELTA: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's outputs [values, tokens], and the matrix after it.

    Queries and keys are [tokens, key size], in the activations' type; values are as the outputs.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    running = tl.sum(tl.where(i <= j, log_decays[:, None], 0), 0)
    total = tl.sum(log_decays)
    # between[i, j] is how much of token i's update is left at token j.
    between = tl.exp(tl.where(i <= j, running[None, :] - running[:, None], float("-inf")))
    NARROW: tl.constexpr = keys.dtype
    scores = _dot(keys, tl.trans(queries), NARROW) * between
    y = _dot(matrix, tl.trans(queries), NARROW) * tl.exp(running)[None, :]
    remaining = tl.exp(total - running)
    if DELTA:
        # The products take queries and keys as they are stored, and then get their scales.
        scales = tl.rsqrt(_squared_lengths(keys) + _L2_EPS)
        recalled = _dot(matrix, tl.trans(keys), NARROW) * (scales * tl.exp(running))[None, :]
        # Each update also corrects for what the chunk's earlier ones recall.
        overlaps = _dot(keys, tl.trans(keys), NARROW) * between
        overlaps *= scales[:, None] * (scales * gains)[None, :]
        inverse = _unit_triangular_inverse(overlaps, NARROW)
        updates = _dot((values - recalled) * gains[None, :], inverse, NARROW)
        y += _dot(updates, scores * scales[:, None], NARROW)
        y *= tl.rsqrt((_squared_lengths(queries) + _L2_EPS) * KEYS)[None, :]
        remaining *= scales
    else:
        updates = values * gains[None, :]
        y += _dot(updates, scores, NARROW)
    return y, matrix * tl.exp(total) + _dot(updates, keys * remaining[:, None], NARROW)


@triton.jit
def _steps_and_gains(
    dt: tl.tensor,
    dt_stride: tl.tensor,
    beta: tl.tensor,
    beta_stride: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    head: tl.tensor,
    step_bias: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """These tokens' time steps, and what multiplies their updates. Both are 0 past a row's end."""
    steps = tl.load(dt + token * dt_stride + head, valid, other=0).to(tl.float32)
    steps = softplus(steps + tl.load(step_bias + head))
    steps = tl.where(steps < min_step, min_step, tl.where(steps > max_step, max_step, steps))
    gains = steps
    if beta is not None:
        logits = tl.load(beta + token * beta_stride + head, valid, other=0)
        gains = tl.sigmoid(logits.to(tl.float32))
    return tl.where(valid, steps, 0), tl.where(valid, gains, 0)


@triton.jit
def _linear_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    matrices: tl.tensor,
    matrices_stride: tl.tensor,
    logs: tl.tensor,
    logs_stride: tl.tensor,
    tiles: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    state_table: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RECORD: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    head, part, row = tl.program_id(0), tl.program_id(1), read_tile(tiles, tl.program_id(2))[0]
    if row < 0:
        return
    start = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - start
    position, first = tl.load(row_lengths + row) - count, start.to(tl.int64)
    entry = tl.load(state_table + tl.load(row_slots + row)).to(tl.int64)
    key, value = tl.arange(0, KEY_BLOCK), part * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    q += first * q_stride + head // GROUP * KEYS
    k += first * k_stride + head // GROUP * KEYS
    v += first * v_stride + head * VALUES
    out += first * out_stride + head * VALUES
    rate, skip = tl.load(rates + head), 0.0
    if skips is not None:
        skip = tl.load(skips + head)

    log = logs + entry * logs_stride + head * LOG_TOKENS * RECORD
    bases = log + KEYS + VALUES + 1
    cells = matrices + entry * matrices_stride + (head * VALUES + value[:, None]) * KEYS
    cells += key[None, :]
    real = (value[:, None] < VALUES) & (key[None, :] < KEYS)
    matrix = _matrix_at(cells, log, position, key, value, part, KEYS, VALUES, RECORD)
    tl.debug_barrier()  # other threads have read the state that these overwrite

    if SHORT:
        t = tl.arange(0, LOG_TOKENS)
        tl.store(cells, matrix, real)
        tl.store(bases + t * RECORD, as_base(position))
        steps, gains = _steps_and_gains(
            dt, dt_stride, beta, beta_stride, first + t, t < count, head,
            step_bias, min_step, max_step,
        )  # fmt: skip
        _recur(
            q, k, v, q_stride, k_stride, v_stride, steps, gains, rate, skip, count, matrix, log,
            out, out_stride, key, value, beta is not None, KEYS, VALUES, RECORD,
        )  # fmt: skip
    else:
        for offset in range(0, count, _CHUNK):
            t = offset + tl.arange(0, _CHUNK)
            steps, gains = _steps_and_gains(
                dt, dt_stride, beta, beta_stride, first + t, t < count, head,
                step_bias, min_step, max_step,
            )  # fmt: skip
            has_key = (t[:, None] < count) & (key[None, :] < KEYS)
            has_value = (value[:, None] < VALUES) & (t[None, :] < count)
            queries = tl.load(q + t[:, None] * q_stride + key[None, :], has_key, other=0)
            keys = tl.load(k + t[:, None] * k_stride + key[None, :], has_key, other=0)
            values = tl.load(v + t[None, :] * v_stride + value[:, None], has_value, other=0)
            values = values.to(tl.float32)
            y, matrix = _chunk(
                queries, keys, values, steps * rate, gains, matrix,
                beta is not None, KEYS,
            )  # fmt: skip
            tl.store(out + t[None, :] * out_stride + value[:, None], y + skip * values, has_value)
        tl.store(cells, matrix, real)
        tl.store(bases + part * RECORD, as_base(position + count))


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    params: LinearAttentionParams,
    state: ScanState,
    batch: Batch,
    out: Tensor,
) -> None:
    key_block = max(16, triton.next_power_of_2(params.key_size))
    for rows in row_groups(batch.shape):
        value_block = triton.next_power_of_2(params.value_size) if rows.short else _VALUE_TILE
        tiles = row_tiles(batch, rows, rows.max_tokens)  # each is a whole row
        _linear_attention[params.heads, triton.cdiv(params.value_size, value_block), len(tiles)](
            *(q, k, v, dt, beta),
            *(0 if x is None else x.stride(0) for x in (q, k, v, dt, beta)),
            *(params.rate, params.step_bias, params.skip),
            *(float(params.min_step), float(params.max_step)),
            *(state.matrices, state.matrices.stride(0), state.logs, state.logs.stride(0)),
            *(tiles, batch.row_starts, batch.row_slots, batch.row_lengths, batch.state_table),
            *(out, out.stride(0)),
            GROUP=params.heads // params.key_heads,
            KEYS=params.key_size,
            VALUES=params.value_size,
            RECORD=state.logs.shape[3],
            KEY_BLOCK=key_block,
            VALUE_BLOCK=value_block,
            SHORT=rows.short,
            num_warps=8 if key_block * value_block > 4096 else 4,
            num_stages=1 if rows.short or q.dtype == torch.float32 else 2,
        )
