"""One sequence, as rank 0 knows it."""

import math
from collections.abc import Sequence

from tgi_py.protocol.request import FinishReason, SamplingParams
from tgi_py.protocol.step import Admit, RowResult
from tgi_py.shard.inputs import Row
from tgi_py.shard.sampling.grammars import Matcher
from tgi_py.shard.speculation.ngram import NgramProposer

_U64 = (1 << 64) - 1
_NOT_FINITE = (
    "the model's logits are not finite: if it runs in float16, try --dtype bfloat16; "
    "if the request has a `logit_bias` or an adapter, try without"
)


def _scramble(x: int) -> int:
    """SplitMix64's step and finaliser."""
    x = (x + 0x9E3779B97F4A7C15) & _U64
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _U64
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _U64
    return x ^ x >> 31


def draw(seed: int, position: int) -> float:
    """Uniform in [0, 1). Keyed, so that no batch, preemption or draft changes a token."""
    return (_scramble(_scramble(seed) + position) >> 40) / (1 << 24)


def _divisor(value: float) -> float:
    """Within the range where fp32 logits stay finite; nothing changes beyond it."""
    return min(max(value, 1e-10), 1e10)


def _penalized(sampling: SamplingParams) -> bool:
    additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(additive) or sampling.repetition_penalty != 1


class RequestState:
    def __init__(self, admit: Admit, matcher: Matcher | None) -> None:
        self.admit = admit
        self.matcher = matcher
        self.drafter = NgramProposer()
        self.tokens = list(admit.tokens)
        self.length = len(self.tokens)  # also counts a token that only the device has yet
        self.computed = admit.num_cached_tokens
        self.halted = False

        sampling = admit.sampling
        self.penalized = _penalized(sampling)
        self.penalty_start = 0 if sampling.tgi_penalties else admit.prompt_length
        self.needs_last_token = matcher is not None or sampling.watermark
        self._eos_token_ids = {*admit.eos_token_ids, *(matcher.eos_token_ids if matcher else ())}

    def advance(self, most: int, least_chance: float | None, max_drafts: int) -> Row | None:
        """The slot's next row, with the drafts that have at least that chance."""
        admit = self.admit
        start = self.computed
        # Without this, a GPU would run a row past the limit before it reads the last token.
        full = self.length >= admit.max_length
        if self.halted or (full and self.length > len(admit.tokens)):
            return None
        count = min(most, self.length - start)
        self.computed += count
        if self.computed < self.length or full:
            return Row(admit.slot, start, count, 0, admit.adapter_slot)
        drafts: list[int] = []
        if count == 1 and least_chance is not None and self.length == len(self.tokens):
            room = min(most - 1, admit.max_length - self.length - 1, max_drafts)
            drafts = self.drafter.propose(room, least_chance)
            if drafts and self.matcher:
                drafts = self.matcher.accepted(drafts)
        self.length += 1
        extra = len(drafts)
        return Row(admit.slot, start, count + extra, 1 + extra, admit.adapter_slot, tuple(drafts))

    def sampling_params(self, position: int) -> tuple[float, ...]:
        """For the token at that position, in the order of `Knob`."""
        sampling = self.admit.sampling
        sampled = sampling.temperature > 0
        return (
            _divisor(sampling.temperature) if sampled else 0.0,
            min(sampling.top_k, 1 << 24),
            sampling.top_p,
            sampling.typical_p,
            draw(sampling.seed, position) if sampled else 0.0,
            _divisor(sampling.repetition_penalty),
            sampling.frequency_penalty / (position if sampling.tgi_penalties else 1),
            sampling.presence_penalty,
        )

    def commit(self, row: Row, tokens: Sequence[int], logprobs: Sequence[float]) -> RowResult:
        """Takes a row's samples, as far as they bear out its drafts."""
        result = RowResult([], [])
        if self.halted:
            return result
        for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            if index and row.drafts[index - 1] != tokens[index - 1]:
                break
            if self.matcher:
                self.matcher.advance([token])
                result.error = self.matcher.error
            if not result.error and math.isnan(logprob):
                result.error = _NOT_FINITE
            if result.error:
                break
            result.tokens.append(token)
            result.logprobs.append(logprob)
            if token in self._eos_token_ids:
                result.finish = FinishReason.EOS
                break
        self.tokens += result.tokens
        if row.drafts:
            result.accepted_drafts = max(len(result.tokens) - 1, 0)
            self.length = len(self.tokens)
            self.computed = self.length - 1
        # At the limit TGI says `length`, even for an end token.
        reached = len(self.tokens) if row.outputs else row.start + row.count
        if reached >= self.admit.max_length:
            result.finish = FinishReason.LENGTH
        self.halted = bool(result.finish or result.error)
        return result
