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
    load,
    maximum,
    reduce_max,
    reduce_sum,
    row,
    store,
    times,
    where,
)

_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _TYPICAL_P, _DRAW, _REPETITION, _FREQUENCY, _PRESENCE = map(
    int, SamplingField
)
_INFINITY_BITS = 0x7F800000
ROW_PADDING = 64  # scratch holds two rows, each padded to a multiple of this


class SamplingArgs(NamedTuple):
    """`SamplingBatch`, as a kernel's argument."""

    sampling_params: Floats
    slots: Ints
    lengths: Ints
    penalty_start: Ints
    history: Ints


@kernel
def penalize(r: int, scratch: Scratch, logits: Floats, batch: SamplingArgs) -> None:
    x, params, length = row(logits, r), row(batch.sampling_params, r), batch.lengths[r]
    repetition, frequency, presence = (
        params[_REPETITION],
        params[_FREQUENCY],
        params[_PRESENCE],
    )
    if batch.slots[r] < 0 or (repetition == 1 and frequency == 0 and presence == 0):
        return
    history, counts = row(batch.history, batch.slots[r]), cast(scratch, "i32")
    for i in range(length):
        counts[history[i]] = 0
    for i in range(batch.penalty_start[r], length):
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
def _max_logit(x: Floats, width: int) -> float:
    max_logit = full(-math.inf, "f32", 1, LANES)
    for i in range(0, width, LANES):
        max_logit = maximum(read(x, i, width, -math.inf), max_logit)
    return reduce_max(max_logit)


@function
def _exponentials(x: Floats, width: int, max_logit: float, out: Floats) -> float:
    """out = exp(x - best). Returns their sum, which is NaN unless the row can be sampled."""
    mass = 0.0
    for start in range(0, width, 64 * LANES):  # in pieces, so that small terms are not lost
        sums = full(0, "f32", 1, LANES)
        for i in range(start, min(start + 64 * LANES, width), LANES):
            y = exp2((read(x, i, width, -math.inf) - max_logit) * LOG2_E)
            store(out + i, y)
            sums += y
        mass += reduce_sum(sums)
    return mass


@function
def _keep_nearest(x: Floats, width: int, centre: float, weights: Floats, target: float) -> None:
    """Keeps the logits nearest to `centre` whose weights reach `target`, and their ties.

    The others become -inf. It bisects on the bits of the distance: 31 passes that stay in the
    cache, and no sort.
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
        if reduce_sum(sums) >= target and reduce_sum(sums) > 0:
            high = middle
        else:
            low = middle + 1
    for i in range(0, width, LANES):
        near = load(distances + i, 1, LANES) < high + 1
        write(x, i, width, where(near, read(x, i, width, 0), -math.inf))


@inline
def _mean_logit(x: Floats, width: int, weights: Floats, mass: float) -> float:
    """The logit whose surprisal equals the entropy: the centre of typical sampling."""
    sums = full(0, "f32", 1, LANES)
    for i in range(0, width, LANES):
        sums += load(weights + i, 1, LANES) * maximum(-1e30, read(x, i, width, 0))
    return reduce_sum(sums) / mass


@inline
def _draw(weights: Floats, width: int, target: float) -> int:
    """The first token whose running weight exceeds the target, or else the last that has any."""
    cumulative, start, before = 0.0, 0, 0.0
    for i in range(0, width, LANES):
        piece = reduce_sum(load(weights + i, 1, LANES))
        if piece > 0:
            start, before = i, cumulative
            cumulative += piece
            if cumulative > target:
                break
    token = start
    for i in range(start, start + LANES):
        if weights[i] > 0 and before <= target:
            token = i
            before += weights[i]
    return token


@inline
def _argmax(x: Floats, width: int, max_logit: float) -> int:
    """The first token whose logit is the maximum."""
    token = 0
    while reduce_max(read(x, token, width, -math.inf)) < max_logit:
        token += LANES
    while x[token] < max_logit:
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
    x, params = row(logits, r), row(sampling_params, r)
    max_logit = _max_logit(x, width)
    mass = _exponentials(x, width, max_logit, weights)
    if not mass > 0:
        tokens[r], logprobs[r] = 0, math.nan
        return
    if params[_TEMPERATURE] == 0:
        tokens[r], logprobs[r] = _argmax(x, width, max_logit), -math.log(mass)
        return

    for i in range(0, width, LANES):
        write(x, i, width, (read(x, i, width, 0) - max_logit) / params[_TEMPERATURE])
    if 0 < params[_TOP_K] < width:
        for i in range(0, width, LANES):
            store(weights + i, full(1, "f32", 1, LANES))
        _keep_nearest(x, width, 0, weights, params[_TOP_K])
    if params[_TOP_P] < 1:
        _keep_nearest(x, width, 0, weights, params[_TOP_P] * _exponentials(x, width, 0, weights))
    if params[_MIN_P] > 0:
        lowest = math.log(params[_MIN_P])  # the likeliest token's logit is now 0
        for i in range(0, width, LANES):
            y = read(x, i, width, 0)
            write(x, i, width, where(y < lowest, -math.inf, y))
    if params[_TYPICAL_P] < 1:
        mass = _exponentials(x, width, 0, weights)
        centre = _mean_logit(x, width, weights, mass)
        _keep_nearest(x, width, centre, weights, params[_TYPICAL_P] * mass)
    mass = _exponentials(x, width, 0, weights)
    token = _draw(weights, width, params[_DRAW] * mass)
    tokens[r], logprobs[r] = token, x[token] - math.log(mass)


@kernel
def write_tokens(r: int, tokens: Ints, batch: SamplingArgs) -> None:
    if batch.slots[r] >= 0:
        row(batch.history, batch.slots[r])[batch.lengths[r]] = tokens[r]
