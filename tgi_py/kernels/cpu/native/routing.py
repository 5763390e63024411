"""MoE routing: chooses each token's experts, and sorts the rows by expert."""

import math

from tgi_py.kernels.cpu.native.language import Floats, Ints, Scratch, kernel
from tgi_py.kernels.cpu.native.maths import copy
from tgi_py.kernels.cpu.native.vector import cast, row


@kernel
def route(
    t: int,
    probs: Scratch,
    logits: Floats,
    num_experts: int,
    k: int,
    renormalize: int,
    experts: Ints,
    weights: Floats,
) -> None:
    x, max_logit, total, top_k_total = row(logits, t), -math.inf, 0.0, 0.0
    for e in range(num_experts):
        max_logit = max(max_logit, x[e])
    for e in range(num_experts):
        probs[e] = math.exp(x[e] - max_logit)
        total += probs[e]
    for j in range(k):
        top = 0
        for e in range(num_experts):
            if probs[e] > probs[top] or probs[top] < 0:
                top = e
        row(experts, t)[j] = top
        row(weights, t)[j] = probs[top]
        top_k_total += probs[top]
        probs[top] = -1
    copy(row(weights, t), row(weights, t), k, 1 / (top_k_total if renormalize else total))


@kernel
def sort_rows(
    _: int,
    scratch: Scratch,
    experts: Ints,
    k: int,
    rows: int,
    num_experts: int,
    sorted_index: Ints,
    row_experts: Ints,
    runs: Ints,
) -> None:
    """A counting sort by expert: each row's `sorted_index`, and each sorted row's expert.

    Each row of `runs` is an expert in use, with the start and end of its sorted rows. The remaining
    runs are empty.
    """
    starts = cast(scratch, "i32")
    for e in range(num_experts):
        starts[e] = 0
    for r in range(rows):
        starts[row(experts, r // k)[r % k]] += 1
    num_runs, start = 0, 0
    for e in range(num_experts):
        size, starts[e] = starts[e], start
        if size:
            run = row(runs, num_runs)
            run[0], run[1], run[2] = e, start, start + size
            num_runs, start = num_runs + 1, start + size
    for unused in range(num_runs, min(num_experts, rows)):
        row(runs, unused)[1] = row(runs, unused)[2] = 0
    for r in range(rows):
        e = row(experts, r // k)[r % k]
        sorted_index[r], row_experts[starts[e]] = starts[e], e
        starts[e] += 1


@kernel
def scatter(r: int, x: Floats, repeats: int, sorted_index: Ints, width: int, out: Floats) -> None:
    """Copies a row to its sorted position. Each row of x is used `repeats` times."""
    copy(row(x, r // repeats), row(out, sorted_index[r]), width, 1)
