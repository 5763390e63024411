"""Checks of the recurrent ops. Each takes its op's traced arguments.

Only a back end can read its own state, so the outputs of later rows are what checks it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.kernels.recurrent import (
    ConvParams,
    LinearAttentionParams,
    ScanState,
    SelectiveScanParams,
)
from tgi_py.models.self_check.harness import SUM_EPSILONS, CheckedRow, Harness, Pair

_STATE_TABLE = [2, 0]
# One sequence has a prompt of several tiles and then decodes. The other has a short prompt with
# three of its tokens rejected, and then a long row.
_STEPS = {
    "first rows": [CheckedRow(0, 5, 5), CheckedRow(1, 37, 37)],
    "rows that go on from a state": [CheckedRow(1, 40, 3), CheckedRow(0, 12, 10)],
}


def _new_state(harness: Harness, like: Tensor) -> Pair:
    """All NaN, which spreads if a kernel reads what no row wrote."""
    return harness.pair(torch.full((max(_STATE_TABLE) + 1, *like.shape[1:]), math.nan))


def _scan_state(harness: Harness, like: ScanState) -> Pair:
    matrices, logs = _new_state(harness, like.matrices), _new_state(harness, like.logs)
    return Pair(*map(ScanState, matrices, logs))


def _rates(harness: Harness, like: Tensor) -> Tensor:
    """Slow enough for a state to matter many tokens later."""
    return -(harness.noise(*like.shape) - 3).exp()


def _run_steps(
    harness: Harness, op: str, inputs: Sequence[Tensor], rest: Sequence[Pair | None], out: Tensor
) -> None:
    """Calls op(*inputs, *rest, batch, out) for each step, on buffers like the traced ones."""
    table = torch.tensor(_STATE_TABLE, dtype=torch.int32)
    for what, rows in _STEPS.items():
        tokens = sum(row.tokens for row in rows)
        *buffers, result = harness.buffers(tokens, *inputs, out)
        harness.run(op, *buffers, *rest, harness.batch(rows, state_table=table), result)
        typical = result.host.square().mean(1, keepdim=True).sqrt()
        harness.expect(result, f"the output of {what}", SUM_EPSILONS, typical)


def causal_conv(harness: Harness, x: Tensor, like: ConvParams, ring: Tensor, out: Tensor) -> None:
    bias = None if like.bias is None else harness.noise(*like.bias.shape)
    conv = harness.pair_fields(replace(like, weight=harness.noise(*like.weight.shape), bias=bias))
    _run_steps(harness, "causal_conv", [x], [conv, _new_state(harness, ring)], out)


def linear_attention(
    harness: Harness,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    like: LinearAttentionParams,
    traced_state: ScanState,
    out: Tensor,
) -> None:
    skip = None if like.skip is None else harness.noise(like.heads)
    rate, step_bias = _rates(harness, like.rate), harness.noise(like.heads)
    params = replace(like, rate=rate, step_bias=step_bias, skip=skip)
    rest = harness.pair_fields(params), _scan_state(harness, traced_state)
    if beta is None:
        _run_steps(harness, "linear_attention", [q, k, v, dt], [None, *rest], out)
    else:
        _run_steps(harness, "linear_attention", [q, k, v, dt, beta], rest, out)


def selective_scan(
    harness: Harness,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    like: SelectiveScanParams,
    traced_state: ScanState,
    out: Tensor,
) -> None:
    constants = SelectiveScanParams(_rates(harness, like.rate), harness.noise(*like.skip.shape))
    rest = harness.pair_fields(constants), _scan_state(harness, traced_state)
    _run_steps(harness, "selective_scan", [x, dt, b, c], rest, out)
