"""The step protocol: the plans that the front sends to the shards, and the results they return.

The front owns text, block allocation, the prefix cache's index and which adapters are resident.
For each batch slot a shard owns the tokens, the block table, and the sampler's and grammar's
state. Only the shard knows a slot's current length, since the front plans ahead of the results.
"""

from msgspec import Struct

from tgi_py.protocol.media import ImageSpan
from tgi_py.protocol.pooling import PoolingParams
from tgi_py.protocol.request import FinishReason, Grammar, LogprobOptions, SamplingParams, TopTokens

NO_ADAPTER = -1


class Admit(Struct, kw_only=True):
    """Everything that a shard needs to fill a batch slot.

    It is the same for a new request, a preempted one, and one resumed after a restart.
    """

    slot: int
    tokens: list[int]  # the prompt, then whatever was generated before
    prompt_length: int
    num_cached_tokens: int  # the prefix cache hit, whose KV is in the blocks; below len(tokens)
    max_length: int  # the sequence finishes when it has this many tokens
    eos_token_ids: tuple[int, ...]  # or when it generates one of these
    sampling: SamplingParams = SamplingParams()
    logprob_options: LogprobOptions = LogprobOptions()  # prompt logprobs need no cached tokens
    grammar: Grammar | None = None  # compiled by an earlier control call
    pooling: PoolingParams | None = None
    adapter_slot: int = NO_ADAPTER
    images: tuple[ImageSpan, ...] = ()  # those that end past the hit were encoded by earlier calls
    # For recurrent layers, two entries of the state pool:
    state: int = 0  # the one that the slot's rows advance
    snapshot: int | None = None  # the one to copy into it first, if there is a prefix hit
    traceparent: str = ""


class Snapshot(Struct, array_like=True, gc=False):
    """An order to copy a slot's recurrent state after each row that computes token `length - 1`.

    It stands until the slot is freed. The last such copy is the state after `length` tokens: a
    prefill row is planned to end there, and a short row's state can resume after any of its tokens.
    """

    slot: int
    length: int
    state: int  # the entry of the state pool to copy it to


class StepPlan(Struct, kw_only=True):
    """What the shards must do in one step. The fields are applied in their order.

    A row is (slot, max_tokens), and the slot's state decides what it means:
    - Prefill: compute up to `max_tokens` of the tokens left, and sample if the last is reached.
    - Decode, when only the newest token is left: compute it, with up to `max_tokens - 1` drafts.
    - Finished: do nothing. Such rows occur because the front plans ahead of the results.

    Multi-step decoding: a shard with `max_extra_steps` may repeat the rows until `seconds` have
    passed, within each row's `max_tokens`. On a CPU that leaves more of the cores to the model,
    since the front wakes once for several tokens.
    """

    freed_slots: list[int] = []
    admits: list[Admit] = []
    new_blocks: list[tuple[int, int]] = []  # (slot, block), each appended to the slot's table
    # By window, for the block table of the layers that have it: (slot, index, block).
    new_window_blocks: dict[int, list[tuple[int, int, int]]] = {}
    snapshots: list[Snapshot] = []
    rows: list[tuple[int, int]] = []
    seconds: float = 0.0


class RowResult(Struct, gc=False):
    """The output of one row. It has no tokens in mid-prefill, or once its slot has finished."""

    tokens: list[int] = []
    logprobs: list[float] = []
    accepted_drafts: int = 0
    finish: FinishReason | None = None
    error: str | None = None
    top: list[TopTokens] | None = None  # one list for each token, with `LogprobOptions.top_n`
    # For the prompt tokens of this prefill chunk, in order. The prompt's first token has none.
    prompt_logprobs: list[float] | None = None
    prompt_top: list[TopTokens] | None = None
    prompt_ranks: list[int] | None = None
    # Of a pooling request, in fp32: its vector after its last chunk, or one for each token.
    pooled: bytes = b""

    def extend(self, later: "RowResult") -> None:
        """Appends the output of a repeat of the same row."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.accepted_drafts += later.accepted_drafts
        self.finish, self.error = self.finish or later.finish, self.error or later.error
        if later.top:
            self.top = (self.top or []) + later.top


class StepResult(Struct, kw_only=True):
    """The result of one plan: a `RowResult` for each of its rows, in their order."""

    rows: list[RowResult]
    seconds: float = 0.0  # that the shard spent on the step
    num_draft_tokens: int = 0
