"""The arithmetic of the recurrent ops, token by token. A row that breaks their rules raises."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch
from tgi_py.kernels.recurrent import (
    L2_EPS,
    ConvParams,
    LinearAttentionParams,
    ScanState,
    SelectiveScanParams,
)


class _Row(NamedTuple):
    """A row that has tokens."""

    entry: int  # of its state
    position: int  # of its first token
    tokens: range


def _rows(batch: Batch) -> Iterator[_Row]:
    assert batch.state_table is not None
    starts = batch.row_starts.tolist()
    for row, slot in enumerate(batch.row_slots.tolist()):
        if tokens := range(starts[row], starts[row + 1]):
            length = int(batch.row_lengths[row])
            yield _Row(int(batch.state_table[slot]), length - len(tokens), tokens)


def causal_conv(x: Tensor, conv: ConvParams, ring: Tensor, batch: Batch, out: Tensor) -> None:
    x, taps, size = x.float(), len(conv.weight), ring.shape[1]
    if conv.gated:
        b, c, x = x.chunk(3, dim=1)
        x = b * x
    for entry, position, tokens in _rows(batch):
        span = slice(tokens.start, tokens.stop)
        positions = torch.arange(position - taps + 1, position + len(tokens), device=x.device)
        before = positions[: taps - 1]
        inputs = torch.cat([ring[entry, before % size].where(before[:, None] >= 0, 0), x[span]])
        ring[entry, positions[-size:] % size] = inputs[-size:]
        y = (inputs.unfold(0, taps, 1) * conv.weight.T).sum(-1)
        y = y if conv.bias is None else y + conv.bias
        out[span] = c[span] * y if conv.gated else F.silu(y)


def _scan(
    state: ScanState,
    batch: Batch,
    record_of: Callable[[Tensor, int], Tensor],
    apply: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[tuple[int, Tensor]]:
    """Yields each token's index, and its sequence's matrices after it.

    `record_of(matrices, token)` gives a token's update as records of the log, and
    `apply(matrices, records)` the matrices after that update.
    """
    for entry, position, tokens in _rows(batch):
        log = state.logs[entry]
        # The positions at which the log's tokens begin and end, in scalars that no record uses.
        bounds = log[0, 0, -2:].view(torch.int32)
        matrices = torch.zeros_like(state.matrices[entry])
        if position:
            base, end = bounds.tolist()
            if not base <= position <= end:
                raise ValueError(f"A row starts at {position}, but its state is at {base} to {end}")
            matrices = state.matrices[entry]
            for index in range(position - base):
                matrices = apply(matrices, log[:, index])
        short, end = len(tokens) <= SHORT_ROW, position + len(tokens)
        kept = matrices
        for index, token in enumerate(tokens):
            records = record_of(matrices, token)
            matrices = apply(matrices, records)
            if short:
                log[:, index, : records.shape[1]] = records
            yield token, matrices
        state.matrices[entry] = kept if short else matrices
        bounds[0], bounds[1] = position if short else end, end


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
    key_size, value_size = params.key_size, params.value_size
    q, k = (
        x.float()
        .unflatten(1, (-1, key_size))
        .repeat_interleave(params.heads // params.key_heads, 1)
        for x in (q, k)
    )
    if beta is not None:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
        q = q * key_size**-0.5
    v = v.to(torch.float32, copy=True).unflatten(1, (-1, value_size))
    step = F.softplus(dt.float() + params.step_bias).clamp(params.min_step, params.max_step)
    decay = (step * params.rate).exp()[..., None]

    def record_of(matrices: Tensor, t: int) -> Tensor:
        if beta is None:
            update = step[t, :, None] * v[t]
        else:
            recalled = decay[t] * (k[t, :, :, None] * matrices).sum(1)
            update = beta[t, :, None].float().sigmoid() * (v[t] - recalled)
        return torch.cat([k[t], update, decay[t]], dim=1)

    def apply(matrices: Tensor, records: Tensor) -> Tensor:
        key, update, factor = records[:, : key_size + value_size + 1].split(
            [key_size, value_size, 1], dim=1
        )
        return factor[..., None] * matrices + key[:, :, None] * update[:, None]

    unpadded = ScanState(state.matrices[..., :value_size], state.logs)
    for t, matrices in _scan(unpadded, batch, record_of, apply):
        y = (q[t, :, :, None] * matrices).sum(1)
        out[t] = (y if params.skip is None else y + params.skip[:, None] * v[t]).flatten()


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
    (_, groups, size, width), channels = state.matrices.shape, x.shape[1]

    def grouped(values: Tensor) -> Tensor:
        return F.pad(values.float(), (0, groups * width - channels)).unflatten(1, (groups, width))

    step = grouped(F.softplus(dt.float()))
    update, rate = step * grouped(x), grouped(params.rate).transpose(0, 1)

    def record_of(matrices: Tensor, t: int) -> Tensor:
        return torch.cat([b[t].float().expand(groups, -1), update[t], step[t]], dim=1)

    def apply(matrices: Tensor, records: Tensor) -> Tensor:
        key, update, step = records[:, : size + 2 * width].split([size, width, width], dim=1)
        return (step[:, None] * rate).exp() * matrices + key[:, :, None] * update[:, None]

    for t, matrices in _scan(state, batch, record_of, apply):
        out[t] = (c[t, :, None] * matrices).sum(1).flatten()[:channels] + params.skip * x[t]
