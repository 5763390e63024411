"""How many slots, tokens and KV blocks a shard takes on, from its flags, device and memory."""

import logging
from dataclasses import dataclass
from typing import Self

from tgi_py.errors import Fault
from tgi_py.kernels.batch import BatchShape
from tgi_py.models.model import LoadedModel
from tgi_py.settings import Settings
from tgi_py.shard.speculation.ngram import MAX_DRAFTS
from tgi_py.shard.speculation.policy import MAX_DRAFTING_TOKENS
from tgi_py.system.memory import available_memory

log = logging.getLogger(__name__)

_MIB = 1 << 20
# The fraction of the host's free memory that the pool takes. Other programs share that memory,
# so it goes up to the maximum only if one sequence of the longest length needs it.
_HOST_FRACTION, _MAX_HOST_FRACTION = 0.5, 0.9
# GPU memory left for what the warm-up cannot measure: torch rounds each layer's KV tensors up,
# by as much as 2 MiB, and loads the code of a rare op on its first use.
_DEVICE_RESERVE = 256 * _MIB
_MAX_ADAPTER_SLOTS = 1024
_MAX_CACHED_TOKENS_ON_HOST = 32_768


@dataclass(frozen=True, slots=True)
class BatchLimits:
    """The limits that follow from the flags and the device's policy, before memory is measured."""

    num_slots: int
    max_step_tokens: int
    max_drafts: int
    num_adapter_slots: int

    @classmethod
    def of(cls, model: LoadedModel, settings: Settings) -> Self:
        policy = model.ops.runtime.policy
        max_sequences = max(settings.max_concurrent_requests, settings.max_best_of)
        drafts = policy.default_num_drafts if settings.speculate is None else settings.speculate
        if drafts > MAX_DRAFTS:
            log.warning(
                "--speculate %d is lowered to %d, the most there can be", drafts, MAX_DRAFTS
            )
        if settings.speculate and not model.paged:
            log.warning("--speculate is off: models that run through transformers cannot draft")
        lora = model.paged and not settings.merge_adapter_weights
        return cls(
            num_slots=settings.max_batch_size or min(max_sequences, policy.default_max_batch_size),
            max_step_tokens=settings.max_batch_prefill_tokens or policy.default_max_step_tokens,
            max_drafts=min(drafts, MAX_DRAFTS) if model.paged else 0,
            num_adapter_slots=min(settings.max_active_adapters, _MAX_ADAPTER_SLOTS) if lora else 0,
        )

    def max_shape(self, warm_up_shapes: list[BatchShape]) -> BatchShape:
        """What the static buffers must hold: any planned step, and the runtime's padded shapes."""
        outputs_with_drafts = min(self.num_slots, MAX_DRAFTING_TOKENS) * (1 + self.max_drafts)
        outputs = max(self.num_slots, outputs_with_drafts, MAX_DRAFTING_TOKENS)
        planned = BatchShape(max(self.max_step_tokens, outputs), self.num_slots, 0, 0, 0, outputs)
        return BatchShape(*map(max, zip(planned, *warm_up_shapes, strict=True)))


def max_sequence_length(model: LoadedModel, settings: Settings, num_blocks: int) -> int:
    """The longest sequence that the model, the flags and a pool of `num_blocks` allow."""
    bounds = model.max_length, settings.max_total_tokens, settings.max_batch_total_tokens
    return min(num_blocks * model.ops.block_size, *filter(None, bounds))


def spare_memory(model: LoadedModel, settings: Settings, local_size: int, logits_bytes: int) -> int:
    """The bytes that the KV pool and the adapters may take. `local_size` shards share the host."""
    free = model.ops.runtime.free_memory()
    if free is not None:
        # Computing logprobs takes up to three copies of the logits.
        return max(0, free - _DEVICE_RESERVE - 3 * logits_bytes)
    free = available_memory() // local_size
    num_tokens = settings.max_batch_total_tokens or settings.max_total_tokens or model.max_length
    kv_bytes = (num_tokens // model.ops.block_size + 1) * model.block_bytes
    needed = int(kv_bytes / max(1 - settings.adapter_memory_fraction, 0.01)) + _MIB
    return int(min(max(free * _HOST_FRACTION, needed), free * _MAX_HOST_FRACTION))


def num_kv_blocks(model: LoadedModel, settings: Settings, num_slots: int, max_blocks: int) -> int:
    """The size of the KV pool, where memory allows `max_blocks`. Raises `Fault`."""
    size = model.ops.block_size
    min_blocks = -(-min(settings.max_total_tokens or size, model.max_length) // size)
    if max_blocks < min_blocks:
        raise Fault(
            "kv-cache-too-small",
            f"The weights leave room for a KV cache of {max_blocks * size:,} tokens, and one "
            f"request needs {min_blocks * size:,} ({min_blocks * model.block_bytes // _MIB:,} MiB)",
            "lower --max-total-tokens, or use --quantize, --kv-cache-dtype or --num-shard",
        )
    if not (requested_tokens := settings.max_batch_total_tokens):
        return min(max_blocks, num_slots * -(-model.max_length // size))
    if requested_tokens > max_blocks * size:
        log.warning(
            "--max-batch-total-tokens %d is lowered to the %d that memory allows",
            requested_tokens,
            max_blocks * size,
        )
    return min(max_blocks, -(-requested_tokens // size))


def max_cached_blocks(model: LoadedModel, max_length: int) -> int | None:
    """The cap on unreferenced blocks in the prefix cache. Only a pool in host memory has one."""
    if not model.ops.runtime.policy.host_visible:
        return None
    return max(_MAX_CACHED_TOKENS_ON_HOST, max_length) // model.ops.block_size
