"""What the scheduler knows of a request, and of its stay in a slot."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msgspec.structs import replace

from tgi_py.protocol.request import Request, TopTokens
from tgi_py.protocol.step import NO_ADAPTER, Admit

Owner = TypeVar("Owner")


@dataclass(slots=True, eq=False)
class Sequence(Generic[Owner]):
    """A request from its arrival to its end. It outlives preemptions and shard restarts."""

    owner: Owner
    request: Request
    max_length: int
    eos_token_ids: tuple[int, ...] = ()
    adapter_slot: int = NO_ADAPTER
    adapter_key: bytes = b""

    tokens: list[int] = field(init=False)  # the prompt, then each committed token
    keys: list[bytes] = field(default_factory=list)  # of its leading full blocks
    run: "RunningSequence[Owner] | None" = None
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[TopTokens] = field(default_factory=list)
    crashes: int = 0  # of the shards while it ran, with little progress between them
    cleared_at: int = 0  # the length at which those crashes are no longer held against it

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether prompt logprobs are still owed. They are whole once a token has come."""
        request = self.request
        return request.logprob_options.prompt_logprobs and len(self.tokens) == len(request.prompt)

    def admit(self, slot: int, cached: int) -> Admit:
        """Describes the slot from scratch, so any half-scored prompt starts again."""
        request = self.request
        if self.scores_prompt:
            self.prompt_logprobs.clear()
            self.prompt_top.clear()
        return Admit(
            slot=slot,
            tokens=self.tokens.copy(),
            prompt_length=len(request.prompt),
            num_cached_tokens=cached,
            max_length=self.max_length,
            eos_token_ids=self.eos_token_ids,
            sampling=request.sampling,
            logprob_options=replace(request.logprob_options, prompt_logprobs=self.scores_prompt),
            grammar=request.grammar,
            adapter_slot=self.adapter_slot,
        )


@dataclass(slots=True, eq=False)
class RunningSequence(Generic[Owner]):
    """One admission. Slots are reused, so a row's result is matched to its run.

    |-- shared --|-- planned --|-- unplanned --|-- committed --|-- in flight --|
    0                        filled     admitted length   len(tokens)     + most_ahead
    """

    sequence: Sequence[Owner]
    slot: int
    blocks: list[int]
    filled: int
    unplanned: int
    published: int  # leading blocks that were offered to the prefix index
    least_ahead: int = 0  # tokens that the rows in flight add at least,
    most_ahead: int = 0  # and at most
