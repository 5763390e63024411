"""The step protocol: what the front tells the shards, and what they answer.

The front owns text, blocks, the prefix index and adapter residency. A shard owns, per slot,
the tokens, the true length, the block table, and the sampler's and grammar's state.
"""

from msgspec import Struct

from tgi_py.protocol.request import FinishReason, Grammar, LogprobOptions, SamplingParams, TopTokens

NO_ADAPTER = -1


class Admit(Struct, kw_only=True):
    """All that is needed to build a slot: for a new, a preempted or a resumed request."""

    slot: int
    tokens: list[int]  # the prompt, then whatever was generated before
    prompt_length: int
    num_cached_tokens: (
        int  # leading tokens whose KV is in the granted blocks; less than len(tokens)
    )
    max_length: int  # the shard halts when the slot holds this many tokens
    eos_token_ids: tuple[int, ...]  # and on any of these
    sampling: SamplingParams = SamplingParams()
    logprob_options: LogprobOptions = LogprobOptions()  # prompt logprobs need `cached == 0`
    grammar: Grammar | None = None  # compiled by an earlier control call
    adapter_slot: int = NO_ADAPTER
    traceparent: str = ""


class StepPlan(Struct, kw_only=True):
    """One step. It is applied in the order of its fields.

    A row is (slot, most tokens). A slot with tokens still to compute runs up to that many of
    them, and samples if it reaches the last. A slot with only its newest token left runs that
    one, and may add up to `most - 1` drafts. A row of a slot that has halted does nothing.

    A shard with `max_extra_steps` may run the rows again until `seconds` have passed, within each
    row's most. On a CPU that saves cores: the front then wakes once for several tokens.
    """

    freed_slots: list[int] = []
    admits: list[Admit] = []
    new_blocks: list[tuple[int, int]] = []  # (slot, block), each appended to the slot's table
    rows: list[tuple[int, int]] = []
    seconds: float = 0.0


class RowResult(Struct, gc=False):
    """What one row gave. It has no tokens in mid-prompt, or once its slot has halted."""

    tokens: list[int] = []
    logprobs: list[float] = []
    accepted_drafts: int = 0
    finish: FinishReason | None = None
    error: str | None = None
    top: list[TopTokens] | None = None  # one list a token, with `LogprobOptions.top_n`
    # For the prompt's next tokens in order; the very first token has none.
    prompt_logprobs: list[float] | None = None
    prompt_top: list[TopTokens] | None = None

    def extend(self, later: "RowResult") -> None:
        """Adds what a repeat of the row gave."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.accepted_drafts += later.accepted_drafts
        self.finish, self.error = self.finish or later.finish, self.error or later.error
        if later.top:
            self.top = (self.top or []) + later.top


class StepResult(Struct, kw_only=True):
    """The answer to one plan: a `RowResult` for each of its rows, in their order."""

    rows: list[RowResult]
    seconds: float = 0.0  # that the shard spent on the step
    num_draft_tokens: int = 0
