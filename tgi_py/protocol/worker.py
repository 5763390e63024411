"""The interface of a shard's worker: what a shard process does, apart from its gRPC transport."""

from collections.abc import Callable, Generator
from typing import Protocol

from msgspec import Struct

from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.specs.vision.spec import SpanAttention


class LoadProgress(Struct, frozen=True):
    """A progress report of a model load. If the shard dies, its last phase is in the message."""

    phase: str
    done: int = 0
    total: int = 0


ProgressCallback = Callable[[LoadProgress], None]


class Capabilities(Struct, frozen=True, kw_only=True):
    """The limits and device policy of a loaded shard, which the front schedules by.

    All ranks report the same limits.
    """

    device: str  # "cpu" or "cuda"
    dtype: str
    summary: str  # for the log: what was chosen, and why
    vocab_size: int
    block_size: int  # tokens in a KV block
    blocks: int  # in the KV pool of the layers that attend to the whole context
    window_blocks: dict[int, int] = {}  # by window, in the pool of the layers that have it
    states: int = 0  # in the pool of recurrent states, live or snapshots; 0 if no layer has any
    slots: int  # batch slots: the most sequences that can run at once
    max_length: int  # of one sequence; it always fits the KV cache
    max_step_tokens: int  # the token budget of a step
    min_prefill_tokens: int = 0  # prompts may have this many of them, however long that takes
    max_drafts: int = 0  # speculative tokens for each row
    max_extra_steps: int = 0  # repeats of a decode step; see `StepPlan`
    prefix_caching: bool = True
    chunked_prefill: bool = True  # if not, a prompt is one row, as an encoder needs
    # The most unreferenced blocks that the prefix cache keeps; None lets it fill the pool.
    # Main memory becomes resident only when written, so there a cap bounds the shard's footprint.
    max_cached_blocks: int | None = None  # in each KV pool
    max_cached_states: int | None = None
    # For longer prompts RoPE scaling depends on the length, which then joins the block hashes.
    rope_fixed_until: int | None = None
    adapter_slots: int = 0
    adapter_bytes: int = 0  # the budget for resident adapters
    takes_images: bool = False
    image_cache_bytes: int = 0  # the budget for the vision tower's outputs
    image_token_bytes: int = 0  # the most that those take for one token of an `ImageSpan`
    span_attention: SpanAttention = SpanAttention.CAUSAL
    weight_bytes: int = 0
    # A step's deadline allows each of its tokens one pass over the weights at this speed.
    min_weight_bytes_per_second: float = 5e9  # a slow CPU's


class Worker(Protocol):
    """A shard's model, as its gRPC service calls it.

    `load`, `step`, `ready`, `flush` and the slices of `encode_image` run on one thread, and the
    rest on others.
    """

    def load(self, load: LoadRequest, report: ProgressCallback) -> Capabilities:
        """Loads the model, reporting its progress. Raises `Fault`."""

    def step(self, plan: StepPlan) -> list[StepResult]:
        """Starts a plan, and returns the results now known, oldest first.

        On a GPU at most one step stays pending, so that the next can be queued while it runs.
        Ranks other than 0 return results with no rows.
        """

    def ready(self) -> bool:
        """Whether `flush` would return at once. Until then, it is better to wait for a plan."""

    def flush(self) -> list[StepResult]:
        """Waits for the pending step, if there is one, and returns its result."""

    def encode_image(self, image: EncodeImage) -> Generator[None, None, None]:
        """Encodes an image on rank 0, before an `Admit` names it: a slice for each `next`."""

    async def compile_grammar(self, id: int, grammar: Grammar) -> int:
        """Compiles a grammar on rank 0, before an `Admit` names it, and bounds its bytes.

        It runs on the gRPC thread's loop, and stops if it is cancelled. Raises `InvalidRequest`.
        """

    def evict_grammar(self, id: int) -> None:
        """Frees a grammar that no request will be admitted with."""

    def load_adapter(self, slot: int, adapter: bytes) -> int:
        """Fills an idle adapter slot, and returns the bytes used. Raises `Fault`."""

    def evict_adapter(self, slot: int) -> None:
        """Empties an adapter slot."""
