"""What rank 0 knows of the request in a batch slot, and of its row in a step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tgi_py.protocol.request import FinishReason, SamplingParams
from tgi_py.protocol.step import Admit, RowResult
from tgi_py.shard.grammars.matcher import Matcher
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.sampling.token_filter import TokenFilter

_U64 = (1 << 64) - 1
_NOT_FINITE = (
    "the model's logits are not finite: if it runs in float16, try --dtype bfloat16; "
    "if the request has a `logit_bias` or an adapter, try without"
)
_NOTHING_ALLOWED = "`allowed_token_ids`, `bad_words` and the grammar together allow no next token"


def _splitmix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _U64
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _U64
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _U64
    return x ^ x >> 31


def seeded_uniform(seed: int, position: int) -> float:
    """The random number in [0, 1) that samples the token at a position.

    It is a hash, not a generator's next value, so no batch, preemption or draft changes a token.
    """
    return (_splitmix64(_splitmix64(seed) + position) >> 40) / (1 << 24)


def _clamp_divisor(value: float) -> float:
    """Keeps divided fp32 logits finite. A value beyond these bounds would sample no differently."""
    return min(max(value, 1e-10), 1e10)


def _has_penalties(sampling: SamplingParams) -> bool:
    additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(additive) or sampling.repetition_penalty != 1


class RequestState:
    """One admitted request: its tokens, how many have KV, and its grammar's state.

    `next_row` advances it when a step is launched, and `commit` when that step's tokens are read.
    On a GPU, the next step's `next_row` may come between the two.
    """

    def __init__(self, admit: Admit, matcher: Matcher | None) -> None:
        self.admit = admit
        self.matcher = matcher
        self.tokens = list(admit.tokens)  # those that the host knows
        self.length = len(self.tokens)  # also counts a sampled token that is still on the device
        self.num_computed_tokens = admit.num_cached_tokens
        self.finished = False

        sampling = admit.sampling
        self.has_penalties = _has_penalties(sampling)
        self.penalty_start = 0 if sampling.tgi_penalties else admit.prompt_length
        self.eos_token_ids = {*admit.eos_token_ids, *(matcher.eos_token_ids if matcher else ())}
        self.filter = TokenFilter.of(admit, self.eos_token_ids)
        self.needs_last_token = bool(  # on the host
            matcher or sampling.watermark or (self.filter and self.filter.needs_last_token)
        )

    def room_for_drafts(self, max_tokens: int) -> int:
        """The most drafts that its next row can have. Only a decode row has any."""
        if self.finished or self.length - self.num_computed_tokens != 1:
            return 0
        return max(0, min(max_tokens, self.admit.max_length - self.length) - 1)

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        """The leading drafts that its grammar is known to allow."""
        return self.matcher.allowed_prefix(drafts) if self.matcher else drafts

    def next_row(self, max_tokens: int, drafts: Sequence[int] = ()) -> BatchRow | None:
        """Takes the next prefill chunk, or a decode token and its drafts. None once finished."""
        admit = self.admit
        start = self.num_computed_tokens
        # Without this, a GPU would run a row past the limit before it reads the last token.
        at_limit = self.length >= admit.max_length
        if self.finished or (at_limit and self.length > len(admit.tokens)):
            return None
        num_tokens = min(max_tokens, self.length - start)
        self.num_computed_tokens += num_tokens
        if self.num_computed_tokens < self.length or at_limit:  # nothing to sample
            return BatchRow(admit.slot, start, num_tokens, 0, admit.adapter_slot)
        self.length += 1
        extra = len(drafts)
        return BatchRow(
            admit.slot, start, num_tokens + extra, 1 + extra, admit.adapter_slot, tuple(drafts)
        )

    def sampling_params(self, position: int) -> tuple[float, ...]:
        """The sampling kernel's inputs for the token at a position, in `SamplingField`'s order."""
        sampling = self.admit.sampling
        random = sampling.temperature > 0
        return (
            _clamp_divisor(sampling.temperature) if random else 0.0,
            min(sampling.top_k, 1 << 24),  # it travels as an fp32
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
            seeded_uniform(sampling.seed, position) if random else 0.0,
            _clamp_divisor(sampling.repetition_penalty),
            sampling.frequency_penalty / (position if sampling.tgi_penalties else 1),
            sampling.presence_penalty,
        )

    def commit(self, row: BatchRow, tokens: Sequence[int], logprobs: Sequence[float]) -> RowResult:
        """Appends a row's sampled tokens, up to a rejected draft, an end token or an error."""
        result = RowResult([], [])
        if self.finished:
            return result
        for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            if index and row.drafts[index - 1] != tokens[index - 1]:
                break
            was_sampled = not math.isnan(logprob)
            if self.matcher and was_sampled:
                self.matcher.advance([token])
            result.error = self._error(was_sampled)
            if result.error:
                break
            result.tokens.append(token)
            result.logprobs.append(logprob)
            if token in self.eos_token_ids:
                result.finish = FinishReason.EOS
                break
        self.tokens += result.tokens
        if row.drafts:  # the KV of rejected drafts is overwritten by the next step
            result.accepted_drafts = max(len(result.tokens) - 1, 0)
            self.length = len(self.tokens)
            self.num_computed_tokens = self.length - 1
        # At the limit TGI says `length`, even for an end token.
        length = len(self.tokens) if row.num_outputs else row.start + row.num_tokens
        if length >= self.admit.max_length:
            result.finish = FinishReason.LENGTH
        self.finished = bool(result.finish or result.error)
        return result

    def _error(self, was_sampled: bool) -> str | None:
        """Why the request cannot go on after an output, if it cannot."""
        if self.matcher and (problem := self.matcher.problem):
            return f"the grammar cannot go on: {problem}"
        if was_sampled:
            return None
        return _NOTHING_ALLOWED if self.filter and self.filter.allowed_nothing else _NOT_FINITE


# A row as the plan gives it: a request, and the most tokens that it may run.
PlannedRow = tuple[RequestState, int]


class ActiveRow(NamedTuple):
    """A request's row in a launched step, with its place in the plan and in the batch."""

    request: RequestState
    row: BatchRow
    plan_index: int
    first_token: int  # among the batch's tokens
    first_output: int  # among the batch's rows of logits

    @property
    def outputs(self) -> range:
        return range(self.first_output, self.first_output + self.row.num_outputs)

    @property
    def first_position(self) -> int:
        """The position in the sequence of the token that its first output samples."""
        return self.row.start + self.row.num_tokens + 1 - self.row.num_outputs
