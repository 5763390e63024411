"""Mamba's selective scan. A program takes a group of channels through a row, token by token."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.recurrent import ScanState, SelectiveScanParams
from tgi_py.kernels.triton.scans import LOG_TOKENS, as_base, num_accepted, softplus


@triton.jit
def _selective_scan(
    x: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    x_stride: tl.tensor,
    dt_stride: tl.tensor,
    b_stride: tl.tensor,
    c_stride: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    matrices: tl.tensor,
    matrices_stride: tl.tensor,
    logs: tl.tensor,
    logs_stride: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    state_table: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    RECORD: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, row = tl.program_id(0), tl.program_id(1)
    start = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - start
    if count == 0:
        return
    position = tl.load(row_lengths + row) - count
    entry = tl.load(state_table + tl.load(row_slots + row)).to(tl.int64)
    n, i = tl.arange(0, SIZE_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    channel = group * BLOCK + i
    real = channel < CHANNELS
    rate = tl.load(rates + n * CHANNELS + channel, (n < SIZE) & real, other=0)
    skip = tl.load(skips + channel, real, other=0)

    cells = matrices + entry * matrices_stride + (group * SIZE + n) * BLOCK + i
    log = logs + entry * logs_stride + group * LOG_TOKENS * RECORD  # B | update | step | base
    base = log + SIZE + 2 * BLOCK
    matrix = tl.load(cells, (n < SIZE) & (position > 0), other=0)
    for index in range(num_accepted(base, position)):
        record = log + index * RECORD
        matrix *= tl.exp(tl.load(record + SIZE + BLOCK + i) * rate)
        matrix += tl.load(record + n, n < SIZE, other=0) * tl.load(record + SIZE + i)
    tl.debug_barrier()  # other threads have read the state that these overwrite

    short = count <= LOG_TOKENS
    tl.store(cells, matrix, (n < SIZE) & short)
    for t in range(count):
        token = (start + t).to(tl.int64)
        inputs = tl.load(x + token * x_stride + channel, real, other=0).to(tl.float32)
        step = softplus(tl.load(dt + token * dt_stride + channel, real, other=0).to(tl.float32))
        keys = tl.load(b + token * b_stride + n, n < SIZE, other=0).to(tl.float32)
        queries = tl.load(c + token * c_stride + n, n < SIZE, other=0).to(tl.float32)
        matrix = matrix * tl.exp(step * rate) + keys * (step * inputs)
        y = tl.sum(matrix * queries, 0, keep_dims=True) + skip * inputs
        tl.store(out + token * out_stride + channel, y, real)
        if short:
            tl.store(log + t * RECORD + n, keys, n < SIZE)
            tl.store(log + t * RECORD + SIZE + i, step * inputs)
            tl.store(log + t * RECORD + SIZE + BLOCK + i, step)
    tl.store(cells, matrix, (n < SIZE) & (count > LOG_TOKENS))
    tl.store(base, as_base(tl.where(short, position, position + count)))


def selective_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    params: SelectiveScanParams,
    state: ScanState,
    batch: Batch,
    out: Tensor,
) -> None:
    _, groups, size, block = state.matrices.shape
    _selective_scan[groups, batch.shape.rows](
        *(x, dt, b, c, x.stride(0), dt.stride(0), b.stride(0), c.stride(0)),
        *(params.rate, params.skip),
        *(state.matrices, state.matrices.stride(0), state.logs, state.logs.stride(0)),
        *(batch.row_starts, batch.row_slots, batch.row_lengths, batch.state_table),
        *(out, out.stride(0)),
        CHANNELS=x.shape[1],
        SIZE=size,
        RECORD=state.logs.shape[3],
        SIZE_BLOCK=triton.next_power_of_2(size),
        BLOCK=block,
        num_warps=2,
    )
