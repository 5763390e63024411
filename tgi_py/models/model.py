"""What the shard's runner needs of a loaded model."""

from typing import Protocol

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops


class LoadedModel(Protocol):
    """The decoder, or a transformers model that keeps a cache of its own for each slot."""

    ops: Ops
    summary: str  # device, back end and types, with the reason for each choice
    vocab_size: int  # the width of the logits
    max_length: int  # that its positions allow
    rope_fixed_until: int | None  # as in `Capabilities`
    paged: bool  # False rules out shared prefixes, drafts and adapters
    weight_bytes: int
    block_bytes: int  # of one KV block, over all layers, on this shard

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        """Allocates the static buffers for the largest step."""

    def allocate_cache(self, blocks: int) -> None:
        """Replaces the KV pool, freeing the old one first. Recordings are void afterwards."""

    def admit(self, slot: int, prompt_length: int) -> None:
        """Readies a slot for a new sequence, without waiting for the device."""

    def forward(self, batch: Batch) -> None:
        """Runs the layers, and keeps each token's final state until the next call."""

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        """Projects the tokens at `picks` into fp32 [outputs, vocabulary]. On rank 0 alone.

        `batch` has a token for each pick; only its shape, `adapters` and `row_starts` hold.
        """
