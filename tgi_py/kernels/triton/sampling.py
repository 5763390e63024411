"""Penalties, masks and sampling. One program takes a row, and nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import SamplingBatch, SamplingField

_KNOBS = tl.constexpr(len(SamplingField))
_TEMPERATURE = tl.constexpr(SamplingField.TEMPERATURE.value)
_TOP_K = tl.constexpr(SamplingField.TOP_K.value)
_TYPICAL_P = tl.constexpr(SamplingField.TYPICAL_P.value)
_DRAW = tl.constexpr(SamplingField.DRAW.value)
_REPETITION = tl.constexpr(SamplingField.REPETITION.value)
_FREQUENCY = tl.constexpr(SamplingField.FREQUENCY.value)
_PRESENCE = tl.constexpr(SamplingField.PRESENCE.value)
_INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["history_stride"])
def _penalize(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    counts: tl.tensor,
    size: tl.tensor,
    sampling_params: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    penalty_start: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Touches only the tokens of the history, so `counts` needs no clearing."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    repetition = tl.load(sampling_params + row * _KNOBS + _REPETITION)
    frequency = tl.load(sampling_params + row * _KNOBS + _FREQUENCY)
    presence = tl.load(sampling_params + row * _KNOBS + _PRESENCE)
    slot = tl.load(slots + row).to(tl.int64)
    if (slot < 0) | ((repetition == 1) & (frequency == 0) & (presence == 0)):
        return
    length = tl.load(lengths + row)
    logits += row * logits_stride
    counts += row * size
    history += slot * history_stride

    for first in range(0, length, BLOCK):
        real = first + i < length
        tl.store(counts + tl.load(history + first + i, real, other=0), 0, real)
    tl.debug_barrier()
    for first in range(tl.load(penalty_start + row), length, BLOCK):
        real = first + i < length
        tl.atomic_add(counts + tl.load(history + first + i, real, other=0), 1, real, "relaxed")
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        real = first + i < length
        token = tl.load(history + first + i, real, other=0)
        # Of a token's occurrences, exactly one finds the count still there.
        count = tl.atomic_xchg(counts + token, tl.full([BLOCK], -1, tl.int32), real, "relaxed")
        mine = real & (count >= 0)
        x = tl.load(logits + token, mine, other=0)
        x = tl.where(x < 0, x * repetition, x / repetition)
        tl.store(logits + token, x - tl.where(count > 0, count * frequency + presence, 0), mine)


def penalize(logits: Tensor, choices: SamplingBatch) -> None:
    _penalize[(len(logits),)](
        logits,
        logits.stride(0),
        torch.empty(logits.shape, dtype=torch.int32, device=logits.device),
        logits.shape[1],
        choices.sampling_params,
        choices.slots,
        choices.lengths,
        choices.penalty_start,
        choices.history,
        choices.history.stride(0),
        BLOCK=512,
        num_warps=16,
    )


@triton.jit
def _apply_token_mask(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(allowed + row * allowed_stride + token // 32, token < size, other=-1)
    tl.store(logits + row * logits_stride + token, -_INF, (word >> (token % 32)) & 1 == 0)


def apply_token_mask(logits: Tensor, allowed: Tensor) -> None:
    rows, size = logits.shape
    _apply_token_mask[rows, triton.cdiv(size, 1024)](
        logits, logits.stride(0), allowed, allowed.stride(0), size, BLOCK=1024
    )


@triton.jit
def _read(logits: tl.tensor, token: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(logits + token, token < size, other=-_INF)


@triton.jit
def _first_maximum(logits: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """NaN counts as +inf."""
    i = tl.arange(0, BLOCK)
    bests, tokens = tl.full([BLOCK], -_INF, tl.float32), i
    for first in range(0, size, BLOCK):
        x = _read(logits, first + i, size)
        x = tl.where(x == x, x, _INF)
        tokens, bests = tl.where(x > bests, first + i, tokens), tl.maximum(x, bests)
    best = tl.max(bests)
    return best, tl.min(tl.where(bests == best, tokens, size))


@triton.jit
def _moments(logits: tl.tensor, size: tl.tensor, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The sum of exp(logit - top), and the mean of logit - top under those weights."""
    mass, moment = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        x = _read(logits, first + tl.arange(0, BLOCK), size) - top
        weight = tl.exp(x)
        mass += weight
        moment += tl.where(weight > 0, weight * x, 0)
    total = tl.sum(mass)
    return total, tl.sum(moment) / total


@triton.jit
def _cut(
    logits: tl.tensor,
    size: tl.tensor,
    centre: tl.tensor,
    amount: tl.tensor,
    counting: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps the logits nearest to `centre` whose number, or else mass, reaches `amount`.

    It bisects for the distance. Each bound moves on to one that some logit really has, so
    the search is exact, and ends after about as many passes as it takes to part two neighbours.
    """
    i = tl.arange(0, BLOCK)
    low, high = tl.zeros([], tl.float32), tl.full([], _INF, tl.float32)
    while low < high:
        # While there is no upper bound, reach out in growing strides.
        middle = tl.minimum(low + (high - low) / 2, 2 * low + 8)
        middle = tl.where(middle < high, middle, low)
        held = tl.zeros([BLOCK], tl.float32)
        inner, outer = held - 1, held + _INF
        for first in range(0, size, BLOCK):
            x = _read(logits, first + i, size)
            distance = tl.abs(x - centre)
            near = distance <= middle
            held += tl.where(near, tl.where(counting, 1.0, tl.exp(x)), 0.0)
            inner = tl.maximum(inner, tl.where(near, distance, -1.0))
            outer = tl.minimum(outer, tl.where(near, _INF, distance))
        within = tl.max(inner)
        if (tl.sum(held) >= amount) & (within >= 0):
            high = within
        else:
            low = tl.min(outer)
    for first in range(0, size, BLOCK):
        far = tl.abs(_read(logits, first + i, size) - centre) > high
        tl.store(logits + first + i, -_INF, far & (first + i < size))
    tl.debug_barrier()


@triton.jit
def _draw(logits: tl.tensor, size: tl.tensor, target: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The first token whose running mass exceeds `target`; by rounding, else the last with any."""
    i = tl.arange(0, BLOCK)
    first = tl.zeros([], tl.int32)
    # Not `found = first`: Triton takes a variable that is bound to the same value before a loop
    # and within it for a constant, and would then delete this loop.
    found, found_target = tl.zeros([], tl.int32), tl.zeros([], tl.float32)
    while (first < size) & (target >= 0):
        mass = tl.sum(tl.exp(_read(logits, first + i, size)))
        if mass > 0:
            found, found_target = first, target
        target -= mass
        first += BLOCK
    weights = tl.exp(_read(logits, found + i, size))
    beyond = (tl.cumsum(weights, 0) > found_target) & (weights > 0)
    last = tl.max(tl.where(weights > 0, i, 0))
    return found + tl.min(tl.where(beyond, i, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    size: tl.tensor,
    sampling_params: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    sampling_params += row * _KNOBS
    temperature = tl.load(sampling_params + _TEMPERATURE)
    best, token = _first_maximum(logits, size, BLOCK)
    if tl.abs(best) == _INF:
        token, logprob = token * 0, best - best  # NaN
    elif temperature == 0:
        total, _ = _moments(logits, size, best, BLOCK)
        logprob = -tl.log(total)
    else:
        for first in range(0, size, BLOCK):
            i = first + tl.arange(0, BLOCK)
            tl.store(logits + i, tl.div_rn(_read(logits, i, size) - best, temperature), i < size)
        tl.debug_barrier()
        total, mean = _moments(logits, size, 0.0, BLOCK)
        for knob in range(_TOP_K, _TYPICAL_P + 1):
            amount, counting = tl.load(sampling_params + knob), knob == _TOP_K
            if tl.where(counting, (amount > 0) & (amount < size), amount < 1):
                # A surprise is as far from the entropy as its logit is from the mean logit.
                centre = tl.where(knob == _TYPICAL_P, mean, 0.0)
                amount *= tl.where(counting, 1.0, total)
                _cut(logits, size, centre, amount, counting, BLOCK)
                total, mean = _moments(logits, size, 0.0, BLOCK)
        token = _draw(logits, size, tl.load(sampling_params + _DRAW) * total, BLOCK)
        logprob = tl.load(logits + token) - tl.log(total)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, logprob)


def sample(logits: Tensor, choices: SamplingBatch, tokens: Tensor, logprobs: Tensor) -> None:
    rows, size = logits.shape
    _sample[(rows,)](
        logits,
        logits.stride(0),
        size,
        choices.sampling_params,
        tokens,
        logprobs,
        BLOCK=8192,
        num_warps=16,
    )


@triton.jit(do_not_specialize=["history_stride"])
def _write_tokens(
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    place = history + slot * history_stride + tl.load(lengths + row)
    tl.store(place, tl.load(tokens + row), slot >= 0)


def write_tokens(tokens: Tensor, choices: SamplingBatch) -> None:
    history = choices.history
    _write_tokens[(len(tokens),)](
        tokens, choices.slots, choices.lengths, history, history.stride(0), num_warps=1
    )
