"""How many slots, tokens and KV blocks a shard takes on, from its flags and its memory."""

import logging
from dataclasses import dataclass
from typing import Self

from tgi_py.errors import Fault
from tgi_py.kernels.batch import BatchShape
from tgi_py.models.model import LoadedModel
from tgi_py.settings import Settings
from tgi_py.shard.speculation.ngram import MAX_DRAFTING_TOKENS, MAX_DRAFTS
from tgi_py.system.memory import available_memory

log = logging.getLogger(__name__)

_MIB = 1 << 20
# Of the host's free memory. Others share it, so more is taken only for one longest sequence.
_HOST_SHARE, _HOST_SHARE_AT_MOST = 0.5, 0.9
# Of a GPU, for what the warm-up cannot measure: torch rounds each layer's KV tensors up, by as
# much as 2 MiB, and loads the code of a rare op on its first use.
_DEVICE_SLACK = 256 * _MIB
_MAX_ADAPTER_SLOTS = 1024


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    step_tokens: int
    drafts: int
    adapter_slots: int

    @classmethod
    def of(cls, model: LoadedModel, settings: Settings) -> Self:
        policy = model.ops.runtime.policy
        sequences = max(settings.max_concurrent_requests, settings.max_best_of)
        drafts = policy.default_num_drafts if settings.speculate is None else settings.speculate
        if drafts > MAX_DRAFTS:
            log.warning(
                "--speculate %d is lowered to %d, the most there can be", drafts, MAX_DRAFTS
            )
        if settings.speculate and not model.paged:
            log.warning("--speculate is off: models that run through transformers cannot draft")
        adapters = model.paged and not settings.merge_adapter_weights
        return cls(
            slots=settings.max_batch_size or min(sequences, policy.default_max_batch_size),
            step_tokens=settings.max_batch_prefill_tokens or policy.default_max_step_tokens,
            drafts=min(drafts, MAX_DRAFTS) if model.paged else 0,
            adapter_slots=min(settings.max_active_adapters, _MAX_ADAPTER_SLOTS) if adapters else 0,
        )

    def largest_step(self, padded: list[BatchShape]) -> BatchShape:
        """What the static buffers must hold, the back end's own `padded` shapes included."""
        drafting = min(self.slots, MAX_DRAFTING_TOKENS) * (1 + self.drafts)
        outputs = max(self.slots, drafting, MAX_DRAFTING_TOKENS)
        own = BatchShape(max(self.step_tokens, outputs), self.slots, 0, 0, 0, outputs)
        return BatchShape(*map(max, zip(own, *padded, strict=True)))


def longest_sequence(model: LoadedModel, settings: Settings, blocks: int) -> int:
    """The most tokens that the model, the flags and so many blocks allow."""
    bounds = model.max_length, settings.max_total_tokens, settings.max_batch_total_tokens
    return min(blocks * model.ops.block_size, *filter(None, bounds))


def spare_memory(model: LoadedModel, settings: Settings, local_size: int, logits_bytes: int) -> int:
    """Bytes for the KV pool and adapters. Logprobs take up to three copies of the logits."""
    free = model.ops.runtime.free_memory()
    if free is not None:
        return max(0, free - _DEVICE_SLACK - 3 * logits_bytes)
    free = available_memory() // local_size
    tokens = settings.max_batch_total_tokens or settings.max_total_tokens or model.max_length
    wanted = (tokens // model.ops.block_size + 1) * model.block_bytes
    wanted = int(wanted / max(1 - settings.adapter_memory_fraction, 0.01)) + _MIB
    return int(min(max(free * _HOST_SHARE, wanted), free * _HOST_SHARE_AT_MOST))


def pool_blocks(model: LoadedModel, settings: Settings, slots: int, affordable: int) -> int:
    """The size of the pool, where memory allows `affordable` blocks."""
    size = model.ops.block_size
    needed = -(-min(settings.max_total_tokens or size, model.max_length) // size)
    if affordable < needed:
        raise Fault(
            "kv-cache-too-small",
            f"The weights leave room for a KV cache of {affordable * size:,} tokens, and one "
            f"request needs {needed * size:,} ({needed * model.block_bytes // _MIB:,} MiB)",
            "lower --max-total-tokens, or use --quantize, --kv-cache-dtype or --num-shard",
        )
    if not (asked := settings.max_batch_total_tokens):
        return min(affordable, slots * -(-model.max_length // size))
    if asked > affordable * size:
        log.warning(
            "--max-batch-total-tokens %d is lowered to the %d that memory allows",
            asked,
            affordable * size,
        )
    return min(affordable, -(-asked // size))
