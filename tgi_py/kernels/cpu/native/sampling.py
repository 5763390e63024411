"""Penalties and sampling. A task is one row of logits."""

import math
from typing import NamedTuple

from tgi_py.kernels.batch import SamplingField
from tgi_py.kernels.cpu.native.constants import LANES
from tgi_py.kernels.cpu.native.language import Floats, Ints, Scratch, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import LOG2_E, exp2, read, write
from tgi_py.kernels.cpu.native.vector import (
    absolute,
    bits,
    cast,
    full,
    iota,
    largest,
    load,
    maximum,
    row,
    store,
    times,
    total,
    where,
)

_TEMPERATURE, _TOP_K, _TOP_P, _TYPICAL_P, _DRAW, _REPETITION, _FREQUENCY, _PRESENCE = map(
    int, SamplingField
)
_INFINITY_BITS = 0x7F800000
ROW_PADDING = 64  # scratch holds two rows, each padded to a multiple of this


class Rows(NamedTuple):
    """The tensors of `Choices`."""

    sampling_params: Floats
    slots: Ints
    lengths: Ints
    penalty_start: Ints
    history: Ints


@kernel
def penalize(r: int, scratch: Scratch, logits: Floats, rows: Rows) -> None:
    x, sampling_params, length = row(logits, r), row(rows.sampling_params, r), rows.lengths[r]
    repetition, frequency, presence = (
        sampling_params[_REPETITION],
        sampling_params[_FREQUENCY],
        sampling_params[_PRESENCE],
    )
    if rows.slots[r] < 0 or (repetition == 1 and frequency == 0 and presence == 0):
        return
    history, counts = row(rows.history, rows.slots[r]), cast(scratch, "i32")
    for i in range(length):
        counts[history[i]] = 0
    for i in range(rows.penalty_start[r], length):
        counts[history[i]] += 1
    for i in range(length):
        token = history[i]
        if counts[token] >= 0:
            x[token] = x[token] * repetition if x[token] < 0 else x[token] / repetition
            if counts[token]:
                x[token] -= counts[token] * frequency + presence
            counts[token] = -1


@kernel
def apply_token_mask(r: int, logits: Floats, width: int, allowed: Ints) -> None:
    x = row(logits, r)
    for i in range(0, width, LANES):
        word = full(row(allowed, r)[i // 32] >> i % 32, "i32", 1, LANES)
        write(x, i, width, where((word >> iota(LANES)) & 1 == 0, -math.inf, read(x, i, width, 0)))


@function
def _largest(x: Floats, width: int) -> float:
    best = full(-math.inf, "f32", 1, LANES)
    for i in range(0, width, LANES):
        best = maximum(read(x, i, width, -math.inf), best)
    return largest(best)


@function
def _exponentials(x: Floats, width: int, best: float, out: Floats) -> float:
    """out = exp(x - best). Returns their sum, which is NaN unless the row can be sampled."""
    mass = 0.0
    for start in range(0, width, 64 * LANES):  # in pieces, so that small terms are not lost
        sums = full(0, "f32", 1, LANES)
        for i in range(start, min(start + 64 * LANES, width), LANES):
            y = exp2((read(x, i, width, -math.inf) - best) * LOG2_E)
            store(out + i, y)
            sums += y
        mass += total(sums)
    return mass


@function
def _keep_nearest(x: Floats, width: int, centre: float, weights: Floats, wanted: float) -> None:
    """Cuts all but the logits nearest to `centre` whose weights reach `wanted`, and their ties.

    Bisects on the bits of the distance: 31 passes that stay in the cache, and no sort.
    """
    padded = width + -width % ROW_PADDING
    distances = cast(weights + padded, "i32")  # as integers, which are ordered as the floats are
    for i in range(0, padded, LANES):
        store(distances + i, bits(absolute(read(x, i, width, -math.inf) - centre), "i32"))
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        sums = full(0, "f32", 1, times(4, LANES))
        for i in range(0, width, 4 * LANES):
            near = load(distances + i, 1, times(4, LANES)) < middle + 1
            sums += where(near, load(weights + i, 1, times(4, LANES)), 0)
        if total(sums) >= wanted and total(sums) > 0:
            high = middle
        else:
            low = middle + 1
    for i in range(0, width, LANES):
        near = load(distances + i, 1, LANES) < high + 1
        write(x, i, width, where(near, read(x, i, width, 0), -math.inf))


@inline
def _mean_logit(x: Floats, width: int, weights: Floats, mass: float) -> float:
    """The logit whose surprise equals the entropy."""
    sums = full(0, "f32", 1, LANES)
    for i in range(0, width, LANES):
        sums += load(weights + i, 1, LANES) * maximum(-1e30, read(x, i, width, 0))
    return total(sums) / mass


@inline
def _draw(weights: Floats, width: int, target: float) -> int:
    """The first token whose running weight exceeds the target, or else the last that has any."""
    running, start, before = 0.0, 0, 0.0
    for i in range(0, width, LANES):
        piece = total(load(weights + i, 1, LANES))
        if piece > 0:
            start, before = i, running
            running += piece
            if running > target:
                break
    token = start
    for i in range(start, start + LANES):
        if weights[i] > 0 and before <= target:
            token = i
            before += weights[i]
    return token


@inline
def _first(x: Floats, width: int, best: float) -> int:
    token = 0
    while largest(read(x, token, width, -math.inf)) < best:
        token += LANES
    while x[token] < best:
        token += 1
    return token


@kernel
def sample(
    r: int,
    weights: Scratch,
    logits: Floats,
    width: int,
    sampling_params: Floats,
    tokens: Ints,
    logprobs: Floats,
) -> None:
    x, knob = row(logits, r), row(sampling_params, r)
    best = _largest(x, width)
    mass = _exponentials(x, width, best, weights)
    if not mass > 0:
        tokens[r], logprobs[r] = 0, math.nan
        return
    if knob[_TEMPERATURE] == 0:
        tokens[r], logprobs[r] = _first(x, width, best), -math.log(mass)
        return

    for i in range(0, width, LANES):
        write(x, i, width, (read(x, i, width, 0) - best) / knob[_TEMPERATURE])
    if 0 < knob[_TOP_K] < width:
        for i in range(0, width, LANES):
            store(weights + i, full(1, "f32", 1, LANES))
        _keep_nearest(x, width, 0, weights, knob[_TOP_K])
    if knob[_TOP_P] < 1:
        _keep_nearest(x, width, 0, weights, knob[_TOP_P] * _exponentials(x, width, 0, weights))
    if knob[_TYPICAL_P] < 1:
        mass = _exponentials(x, width, 0, weights)
        centre = _mean_logit(x, width, weights, mass)
        _keep_nearest(x, width, centre, weights, knob[_TYPICAL_P] * mass)
    mass = _exponentials(x, width, 0, weights)
    token = _draw(weights, width, knob[_DRAW] * mass)
    tokens[r], logprobs[r] = token, x[token] - math.log(mass)


@kernel
def write_tokens(r: int, tokens: Ints, rows: Rows) -> None:
    if rows.slots[r] >= 0:
        row(rows.history, rows.slots[r])[rows.lengths[r]] = tokens[r]
