"""The scheduler's state for a request: over its whole life, and while it has a batch slot."""

from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from msgspec.structs import replace

from tgi_py.front.scheduler.cache.allocation import Allocation
from tgi_py.protocol.media import ImageSpan
from tgi_py.protocol.request import Request, TopTokens
from tgi_py.protocol.step import NO_ADAPTER, Admit

# What a sequence's results are delivered to: in the engine, a `Generation`.
Owner = TypeVar("Owner")

_arrivals = count()


@dataclass(slots=True, eq=False)
class Sequence(Generic[Owner]):
    """A request from its arrival to its end. It outlives preemptions and shard restarts."""

    owner: Owner
    request: Request
    max_length: int
    eos_token_ids: tuple[int, ...] = ()
    adapter_slot: int = NO_ADAPTER
    adapter_key: bytes = b""  # the adapter's digest, which joins the block hashes

    tokens: list[int] = field(init=False)  # the prompt, then each committed token
    block_hashes: list[bytes] = field(default_factory=list)  # of its leading full blocks
    run: "RunningSequence[Owner] | None" = None  # None unless it is running
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[TopTokens] = field(default_factory=list)
    prompt_ranks: list[int] = field(default_factory=list)
    pooled: bytearray = field(default_factory=bytearray)  # see `RowResult`
    num_images_encoded: int = 0  # for this sequence, rather than found in a cache
    # See `queue`.
    arrival: int = field(default_factory=_arrivals.__next__)
    priority: int = field(init=False)  # the request's, until ageing makes it more urgent
    times_overtaken: int = 0
    # See `crash_blame`.
    num_crashes: int = 0  # shard crashes while it ran, with few tokens between them
    probation_end: int = 0  # the length at which those crashes stop counting against it

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.priority = self.request.priority

    @property
    def image_spans(self) -> tuple[ImageSpan, ...]:
        return tuple(image.span for image in self.request.images)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether prompt logprobs were asked for and are incomplete, as until the first token."""
        request = self.request
        return request.logprob_options.prompt_logprobs and len(self.tokens) == len(request.prompt)

    @property
    def needs_every_token(self) -> bool:
        """Whether a token before the last gives an output, so that none may come from a cache."""
        pooling = self.request.pooling
        return self.needs_prompt_logprobs or bool(
            pooling and (pooling.per_token or pooling.num_padding)
        )

    def admit(self, slot: int, num_cached_tokens: int) -> Admit:
        """The message that builds its slot from scratch. Partial outputs start again."""
        request = self.request
        self.pooled.clear()
        if self.needs_prompt_logprobs:
            self.prompt_logprobs.clear()
            self.prompt_top.clear()
            self.prompt_ranks.clear()
        return Admit(
            slot=slot,
            tokens=self.tokens.copy(),
            prompt_length=len(request.prompt),
            num_cached_tokens=num_cached_tokens,
            max_length=self.max_length,
            eos_token_ids=self.eos_token_ids,
            sampling=request.sampling,
            logprob_options=replace(
                request.logprob_options, prompt_logprobs=self.needs_prompt_logprobs
            ),
            grammar=request.grammar,
            pooling=request.pooling,
            adapter_slot=self.adapter_slot,
            images=self.image_spans,
        )


@dataclass(slots=True, eq=False)
class RunningSequence(Generic[Owner]):
    """One run of a sequence: from an admission until it ends or is preempted.

    Slots are reused and a sequence can be admitted again, so a result is matched to its run.
    After a preemption, the prefill also covers the tokens that were generated before it.

    |-- prefix hit --|-- scheduled --|-- prefill left --|-- generated --|-- in flight --|
    0                          num_scheduled     admitted length    len(tokens)  + max_in_flight
    """

    sequence: Sequence[Owner]
    slot: int
    kv: Allocation
    num_scheduled: int  # prefill tokens that are cached or in a plan
    num_prompt_left: int  # prefill tokens that are in no plan yet
    # Bounds on the tokens that its rows in flight will generate.
    # They differ because a row may accept drafts, or be repeated.
    min_in_flight: int = 0
    max_in_flight: int = 0
