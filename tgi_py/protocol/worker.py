"""What a shard process does, apart from its transport."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import StepPlan, StepResult


class LoadProgress(Struct, frozen=True):
    """How far a load has come. The phase also explains a shard that dies without a word."""

    phase: str
    done: int = 0
    total: int = 0


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a loaded shard can do. All ranks give the same limits."""

    device: str  # "cpu" or "cuda"
    dtype: str
    summary: str  # for the log: what was chosen, and why
    vocab_size: int
    block_size: int
    blocks: int
    slots: int
    max_length: int  # of one sequence; it always fits the pool
    max_step_tokens: int
    max_drafts: int = 0
    max_extra_steps: int = 0  # see `StepPlan`
    prefix_caching: bool = True
    # The most unreferenced blocks that the prefix cache keeps; None lets it fill the pool.
    # Main memory becomes resident only when written, so there a cap bounds the shard's footprint.
    max_cached_blocks: int | None = None
    # RoPE depends on the prompt's length beyond this one, so that length joins the prefix key.
    rope_fixed_until: int | None = None
    adapter_slots: int = 0
    adapter_bytes: int = 0  # the budget for resident adapters
    weight_bytes: int = 0
    # A step's deadline allows each of its tokens one pass over the weights at this speed.
    min_weight_bytes_per_second: float = 5e9  # a slow CPU's


class Worker(Protocol):
    """`load`, `step`, `ready` and `flush` are called on one thread, the rest on others."""

    def load(self, load: LoadRequest, report: Callable[[LoadProgress], None]) -> Capabilities:
        """Raises `Fault`."""

    def step(self, plan: StepPlan) -> list[StepResult]:
        """Starts a plan, and returns the results now known, oldest first.

        A GPU keeps at most one result back, so that the next plan can be queued behind it.
        Ranks other than 0 return results with no rows.
        """

    def ready(self) -> bool:
        """Whether `flush` would return at once. Until then, it pays to wait for a plan."""

    def flush(self) -> list[StepResult]:
        """Returns the result that was kept back, if any."""

    def compile_grammar(self, grammar: Grammar) -> None:
        """On rank 0, before an admit names the grammar. Raises `InvalidRequest`."""

    def load_adapter(self, slot: int, adapter: bytes) -> int:
        """Fills an idle adapter slot, and returns the bytes used. Raises `Fault`."""

    def evict_adapter(self, slot: int) -> None: ...
