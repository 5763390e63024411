"""MoE routing: chooses each token's experts, and sorts the rows by expert."""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import LANES
from tgi_py.kernels.cpu.native.language import Floats, Ints, Scratch, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import LOG2_E, copy, exp2, read, sigmoid, write
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    cast,
    full,
    maximum,
    reduce_max,
    reduce_sum,
    row,
)
from tgi_py.specs.routing import Scoring

_SIGMOID, _SPARSE_MIXER = map(int, (Scoring.SIGMOID, Scoring.SPARSE_MIXER))
# The key of an expert whose logit is NaN, so that a padding token gets real experts too.
# Only experts that cannot be chosen are below it, at -inf.
_LOWEST = -1e30


class RouterArgs(NamedTuple):
    """`RouterParams`, as a kernel's argument."""

    selection_bias: Floats
    expert_scales: Floats
    scoring: int
    renormalize: int
    eps: float
    scale: float
    groups: int
    chosen_groups: int
    group_top: int
    margin: float


@inline
def _max(x: Floats, count: int) -> float:
    largest = full(-math.inf, "f32", 1, LANES)
    for i in range(0, count, LANES):
        largest = maximum(largest, read(x, i, count, -math.inf))
    return reduce_max(largest)


@function
def _argmax(keys: Floats, count: int) -> int:
    largest, best = _max(keys, count), 0
    while keys[best] < largest:
        best += 1
    return best


@function
def _scores(x: Floats, count: int, scoring: int, scores: Floats) -> None:
    if scoring == _SIGMOID:
        for i in range(0, count, LANES):
            write(scores, i, count, sigmoid(read(x, i, count, 0)))
    else:
        largest, sums = _max(x, count), full(0, "f32", 1, LANES)
        for i in range(0, count, LANES):
            y = exp2((read(x, i, count, -math.inf) - largest) * LOG2_E)
            write(scores, i, count, y)
            sums += y
        copy(scores, scores, count, 1 / reduce_sum(sums))


@function
def _keep_best_groups(keys: Floats, count: int, router: RouterArgs, group_keys: Floats) -> None:
    size = count // router.groups
    for g in range(router.groups):
        first, second = -math.inf, -math.inf
        for e in range(g * size, (g + 1) * size):
            first, second = max(first, keys[e]), max(second, min(first, keys[e]))
        group_keys[g] = first + second if router.group_top == 2 else first
    for _ in range(router.chosen_groups):
        group_keys[_argmax(group_keys, router.groups)] = -math.inf
    for g in range(router.groups):
        if group_keys[g] > -math.inf:
            for e in range(g * size, (g + 1) * size):
                keys[e] = -math.inf


@function
def _sparse_mixer_weight(keys: Floats, count: int, largest: float, margin: float) -> float:
    total = 0.0
    for e in range(count):
        if keys[e] > -math.inf and largest - keys[e] <= margin * max(-keys[e], largest):
            total += math.exp(keys[e] - largest)
    return 1 / total


@kernel
def route(
    t: int,
    scores: Scratch,
    logits: Floats,
    count: int,
    k: int,
    router: RouterArgs,
    experts: Ints,
    weights: Floats,
) -> None:
    """Scratch holds each expert's score, the key that ranks it, and each group's key."""
    x, keys, chosen, weight = row(logits, t), scores + count, row(experts, t), row(weights, t)
    _scores(x, count, router.scoring, scores)
    for i in range(0, count, LANES):
        key = read(x, i, count, 0)
        if address_of(router.selection_bias):
            key = read(scores, i, count, 0) + read(router.selection_bias, i, count, 0)
        write(keys, i, count, maximum(key, _LOWEST))
    if router.groups > 1:
        _keep_best_groups(keys, count, router, keys + count)

    total = 0.0
    for j in range(k):
        best = _argmax(keys, count)
        chosen[j], weight[j] = best, scores[best]
        if router.scoring == _SPARSE_MIXER:
            weight[j] = _sparse_mixer_weight(keys, count, keys[best], router.margin)
        total += weight[j]
        keys[best] = -math.inf
    for j in range(k):
        weight[j] *= router.scale / (total + router.eps) if router.renormalize else router.scale
        if address_of(router.expert_scales):
            weight[j] *= router.expert_scales[chosen[j]]


@kernel
def sort_rows(
    _: int,
    scratch: Scratch,
    experts: Ints,
    k: int,
    rows: int,
    num_experts: int,
    sources: Ints,
    row_experts: Ints,
    runs: Ints,
) -> None:
    """A counting sort by expert: each sorted row's first index in `sources`, and its expert.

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
        sources[starts[e]], row_experts[starts[e]] = r, e
        starts[e] += 1


@kernel
def gather_sorted(i: int, x: Floats, repeats: int, sources: Ints, width: int, out: Floats) -> None:
    """Fetches a sorted row, bit for bit, as it may be quantised. A row of x serves `repeats`."""
    source = row(x, sources[i] // repeats)
    for j in range(0, width, LANES):
        write(row(out, i), j, width, read(source, j, width, 0))
