"""What the shard's runner needs of a loaded model."""

from typing import Protocol

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.vision.job import EncodeJob
from tgi_py.protocol.media import ImagePixels
from tgi_py.protocol.step import Admit
from tgi_py.specs.caches import CacheCosts, PoolSizes
from tgi_py.specs.pooling import Task
from tgi_py.specs.vision.spec import VisionSpec


class LoadedModel(Protocol):
    """A model on its device: the `Decoder`, or a `TransformersModel`."""

    ops: Ops
    summary: str  # device, back end and types, with the reason for each choice
    vocab_size: int  # the width of the logits
    has_head: bool  # this rank has the LM head, or its share of the vocabulary
    max_length: int  # the longest sequence that its position encoding allows
    rope_fixed_until: int | None  # longer prompts get RoPE frequencies of their own
    paged: bool  # has a paged KV cache, which prefix caching, speculation and LoRA need
    task: Task
    takes_whole_prompts: bool  # a prompt cannot run in chunks, nor come from the prefix cache
    weight_bytes: int
    vision: VisionSpec | None  # if images enter its steps through `Batch`
    image_token_bytes: int  # of the tower's output, for a token of a span; 0 if it cannot see
    image_scratch_bytes: int  # the most that encoding one image allocates on this shard

    @property
    def cache_costs(self) -> CacheCosts:
        """The bytes of its KV cache and recurrent states, on this shard."""

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        """Allocates the static buffers for the largest step."""

    def allocate_cache(self, pools: PoolSizes) -> None:
        """Replaces every pool, freeing the old ones first. Recorded steps become invalid."""

    def copy_state(self, source: int, target: int) -> None:
        """Copies an entry of the state pool to another, without waiting for the device."""

    def admit(self, admit: Admit) -> None:
        """Prepares a batch slot for a new sequence, without waiting for the device."""

    def encode_image(self, pixels: ImagePixels, slice_tokens: int) -> EncodeJob:
        """A job whose slices each cost about what this many prompt tokens do. Rank 0 only."""

    def forward(self, batch: Batch) -> None:
        """Runs the layers, and keeps each token's final hidden state until the next call."""

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        """Computes fp32 logits [outputs, vocabulary] for the tokens at `picks`.

        Every rank that `has_head` must call it alike, and only rank 0's `out` is written.
        `batch` has a token for each pick. Only its shape, `adapters` and `row_starts` are valid.
        """
