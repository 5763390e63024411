"""Penalties, masks and sampling. One program takes a row, and nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import SamplingBatch, SamplingField

_NUM_FIELDS = tl.constexpr(len(SamplingField))
_TEMPERATURE = tl.constexpr(SamplingField.TEMPERATURE.value)
_TOP_K = tl.constexpr(SamplingField.TOP_K.value)
_MIN_P = tl.constexpr(SamplingField.MIN_P.value)
_TYPICAL_P = tl.constexpr(SamplingField.TYPICAL_P.value)
_DRAW = tl.constexpr(SamplingField.DRAW.value)
_REPETITION = tl.constexpr(SamplingField.REPETITION.value)
_FREQUENCY = tl.constexpr(SamplingField.FREQUENCY.value)
_PRESENCE = tl.constexpr(SamplingField.PRESENCE.value)
_INF = tl.constexpr(float("inf"))
_SAMPLE_BLOCK = 8192


@triton.jit(do_not_specialize=["history_stride"])
def _penalize(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    counts: tl.tensor,
    vocab_size: tl.tensor,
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
    repetition = tl.load(sampling_params + row * _NUM_FIELDS + _REPETITION)
    frequency = tl.load(sampling_params + row * _NUM_FIELDS + _FREQUENCY)
    presence = tl.load(sampling_params + row * _NUM_FIELDS + _PRESENCE)
    slot = tl.load(slots + row).to(tl.int64)
    if (slot < 0) | ((repetition == 1) & (frequency == 0) & (presence == 0)):
        return
    length = tl.load(lengths + row)
    logits += row * logits_stride
    counts += row * vocab_size
    history += slot * history_stride

    for first in range(0, length, BLOCK):
        valid = first + i < length
        tl.store(counts + tl.load(history + first + i, valid, other=0), 0, valid)
    tl.debug_barrier()
    for first in range(tl.load(penalty_start + row), length, BLOCK):
        valid = first + i < length
        tl.atomic_add(counts + tl.load(history + first + i, valid, other=0), 1, valid, "relaxed")
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        valid = first + i < length
        token = tl.load(history + first + i, valid, other=0)
        # Of a token's occurrences, exactly one finds the count still there.
        count = tl.atomic_xchg(counts + token, tl.full([BLOCK], -1, tl.int32), valid, "relaxed")
        owned = valid & (count >= 0)
        x = tl.load(logits + token, owned, other=0)
        x = tl.where(x < 0, x * repetition, x / repetition)
        tl.store(logits + token, x - tl.where(count > 0, count * frequency + presence, 0), owned)


def penalize(logits: Tensor, sampling_batch: SamplingBatch) -> None:
    _penalize[(len(logits),)](
        logits,
        logits.stride(0),
        torch.empty(logits.shape, dtype=torch.int32, device=logits.device),
        logits.shape[1],
        sampling_batch.sampling_params,
        sampling_batch.slots,
        sampling_batch.lengths,
        sampling_batch.penalty_start,
        sampling_batch.history,
        sampling_batch.history.stride(0),
        BLOCK=512,
        num_warps=16,
    )


@triton.jit
def _apply_token_mask(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(allowed + row * allowed_stride + token // 32, token < vocab_size, other=-1)
    tl.store(logits + row * logits_stride + token, -_INF, (word >> (token % 32)) & 1 == 0)


def apply_token_mask(logits: Tensor, allowed: Tensor) -> None:
    rows, vocab_size = logits.shape
    _apply_token_mask[rows, triton.cdiv(vocab_size, 1024)](
        logits, logits.stride(0), allowed, allowed.stride(0), vocab_size, BLOCK=1024
    )


@triton.jit
def _read(logits: tl.tensor, token: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return tl.load(logits + token, token < vocab_size, other=-_INF)


@triton.jit
def _first_maximum(logits: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The maximum logit, and the first token that has it. NaN counts as +inf."""
    i = tl.arange(0, BLOCK)
    maxima, tokens = tl.full([BLOCK], -_INF, tl.float32), i
    for first in range(0, vocab_size, BLOCK):
        x = _read(logits, first + i, vocab_size)
        x = tl.where(x == x, x, _INF)
        tokens, maxima = tl.where(x > maxima, first + i, tokens), tl.maximum(x, maxima)
    max_logit = tl.max(maxima)
    return max_logit, tl.min(tl.where(maxima == max_logit, tokens, vocab_size))


@triton.jit
def _moments(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    centre: tl.tensor,
    radius: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The sum of exp(x) for x = logit - `max_logit`, and the mean of x under those weights.

    In the same pass it divides by a `temperature`, or drops the tokens that are further than a
    `radius` from `centre`, and writes the result back.
    """
    mass, moment = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, vocab_size, BLOCK):
        token = first + tl.arange(0, BLOCK)
        x = _read(logits, token, vocab_size) - max_logit
        if temperature is not None:
            x = tl.div_rn(x, temperature)
        if radius is not None:
            x = tl.where(tl.abs(x - centre) > radius, -_INF, x)
        if temperature is not None or radius is not None:
            tl.store(logits + token, x, token < vocab_size)
        weight = tl.exp(x)
        mass += weight
        moment += tl.where(weight > 0, weight * x, 0)
    tl.debug_barrier()
    total = tl.sum(mass)
    return total, tl.sum(moment) / total


@triton.jit
def _bisect(
    logits: tl.tensor,
    size: tl.tensor,
    goal: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    ENOUGH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Narrows the radius's bounds until they meet, or only `ENOUGH` logits lie between them.

    Each bound moves on to a distance that some logit really has, so the search is exact. Returns
    the bounds, and the count or mass of the logits that are nearer than `low`.
    """
    centre, target, by_count = goal
    i = tl.arange(0, BLOCK)
    settled, num_settled = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    num_within = size + tl.zeros([], tl.int32)
    while (low < high) & (num_within - num_settled > ENOUGH):
        # While there is no upper bound, search outwards in growing strides.
        middle = tl.minimum(low + (high - low) / 2, 2 * low + 8)
        middle = tl.where(middle < high, middle, low)
        masses, counts = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
        inner, outer = masses - 1, masses + _INF
        for first in range(0, size, BLOCK):
            x = _read(logits, first + i, size)
            distance = tl.abs(x - centre)
            near = distance <= middle
            masses += tl.where(near, tl.exp(x), 0.0)
            counts += near.to(tl.int32)
            inner = tl.maximum(inner, tl.where(near, distance, -1.0))
            outer = tl.minimum(outer, tl.where(near, _INF, distance))
        count = tl.sum(counts)
        kept = tl.where(by_count, count.to(tl.float32), tl.sum(masses))
        if (kept >= target) & (count > 0):
            high, num_within = tl.max(inner), count
        else:
            low, settled, num_settled = tl.min(outer), kept, count
    return low, high, settled


@triton.jit
def _find_radius(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    centre: tl.tensor,
    target: tl.tensor,
    by_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The least distance from `centre` within which the logits' count, or mass, reaches `target`.

    Once the logits that are still in question fit one block, they are copied to `scratch`, so
    that the remaining steps of the search do not read the whole vocabulary.
    """
    low, high = tl.zeros([], tl.float32), tl.full([], _INF, tl.float32)
    goal = (centre, target, by_count)
    low, high, settled = _bisect(logits, vocab_size, goal, low, high, BLOCK, BLOCK)
    if low < high:
        size = tl.zeros([], tl.int32)
        for first in range(0, vocab_size, BLOCK):
            token = first + tl.arange(0, BLOCK)
            x = _read(logits, token, vocab_size)
            is_open = (tl.abs(x - centre) >= low) & (tl.abs(x - centre) <= high) & (x > -_INF)
            tl.store(scratch + size + tl.cumsum(is_open.to(tl.int32), 0) - 1, x, is_open)
            size += tl.sum(is_open.to(tl.int32))
        tl.debug_barrier()
        high = _bisect(scratch, size, (centre, target - settled, by_count), low, high, 0, BLOCK)[1]
    return high


@triton.jit
def _draw(
    logits: tl.tensor, vocab_size: tl.tensor, target: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first token whose cumulative mass exceeds `target`.

    If rounding leaves none, it is the last token with any mass.
    """
    i = tl.arange(0, BLOCK)
    first = tl.zeros([], tl.int32)
    # Not `chosen = first`: Triton treats a variable that is bound to the same value before a loop
    # and within it as a constant, and would then delete this loop.
    chosen, chosen_target = tl.zeros([], tl.int32), tl.zeros([], tl.float32)
    while (first < vocab_size) & (target >= 0):
        mass = tl.sum(tl.exp(_read(logits, first + i, vocab_size)))
        if mass > 0:
            chosen, chosen_target = first, target
        target -= mass
        first += BLOCK
    weights = tl.exp(_read(logits, chosen + i, vocab_size))
    beyond = (tl.cumsum(weights, 0) > chosen_target) & (weights > 0)
    last = tl.max(tl.where(weights > 0, i, 0))
    return chosen + tl.min(tl.where(beyond, i, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    sampling_params: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    scratch: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    sampling_params += row * _NUM_FIELDS
    temperature = tl.load(sampling_params + _TEMPERATURE)
    max_logit, token = _first_maximum(logits, vocab_size, BLOCK)
    if tl.abs(max_logit) == _INF:
        token, logprob = token * 0, max_logit - max_logit  # NaN
    elif temperature == 0:
        total, _ = _moments(logits, vocab_size, max_logit, None, None, None, BLOCK)
        logprob = -tl.log(total)
    else:
        total, mean = _moments(logits, vocab_size, max_logit, temperature, None, None, BLOCK)
        for field in range(_TOP_K, _TYPICAL_P + 1):
            target, by_count = tl.load(sampling_params + field), field == _TOP_K
            is_on = tl.where(field == _MIN_P, target > 0, target < 1)
            if tl.where(by_count, (target > 0) & (target < vocab_size), is_on):
                # A surprisal is as far from the entropy as its logit is from the mean logit.
                centre = tl.where(field == _TYPICAL_P, mean, 0.0)
                if field == _MIN_P:
                    radius = tl.maximum(-tl.log(target), 0.0)
                else:
                    target *= tl.where(by_count, 1.0, total)
                    radius = _find_radius(
                        logits, vocab_size, scratch + row * BLOCK, centre, target, by_count, BLOCK
                    )
                total, mean = _moments(logits, vocab_size, 0.0, None, centre, radius, BLOCK)
        token = _draw(logits, vocab_size, tl.load(sampling_params + _DRAW) * total, BLOCK)
        logprob = tl.load(logits + token) - tl.log(total)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, logprob)


def sample(logits: Tensor, sampling_batch: SamplingBatch, tokens: Tensor, logprobs: Tensor) -> None:
    rows, vocab_size = logits.shape
    _sample[(rows,)](
        logits,
        logits.stride(0),
        vocab_size,
        sampling_batch.sampling_params,
        tokens,
        logprobs,
        torch.empty(rows, _SAMPLE_BLOCK, device=logits.device),
        BLOCK=_SAMPLE_BLOCK,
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
    address = history + slot * history_stride + tl.load(lengths + row)
    tl.store(address, tl.load(tokens + row), slot >= 0)


def write_tokens(tokens: Tensor, sampling_batch: SamplingBatch) -> None:
    history = sampling_batch.history
    _write_tokens[(len(tokens),)](
        tokens,
        sampling_batch.slots,
        sampling_batch.lengths,
        history,
        history.stride(0),
        num_warps=1,
    )
