"""How many slots, tokens and bytes of cache a shard takes on, from its flags, device and memory."""

import logging
from dataclasses import dataclass
from typing import Self

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.model import LoadedModel
from tgi_py.settings import Settings
from tgi_py.shard.pools import PoolPlanner
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS, MAX_DRAFTS
from tgi_py.specs.vision.spec import SpanAttention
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
# By default the image cache holds this many tokens or bytes, whichever is more.
_IMAGE_CACHE_TOKENS, _IMAGE_CACHE_BYTES = 32_768, 256 * _MIB
_MAX_IMAGE_CACHE_BYTES, _MAX_IMAGE_CACHE_FRACTION = 2048 * _MIB, 0.25  # of the spare memory
_MAX_CACHED_TOKENS_ON_HOST = 32_768
_MAX_CACHED_STATE_BYTES_ON_HOST, _MIN_CACHED_STATES_ON_HOST = 2048 * _MIB, 8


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
        if not model.task.generates:
            if settings.speculate:
                log.warning("--speculate has no effect: the model does not generate text")
            drafts, max_sequences = 0, policy.default_max_batch_size  # a request has many inputs
        num_slots = settings.max_batch_size or min(max_sequences, policy.default_max_batch_size)
        step_tokens = settings.max_batch_prefill_tokens or policy.default_max_step_tokens
        if model.takes_whole_prompts:
            step_tokens = max(step_tokens, model.max_length)
        if (unsplit := _longest_unsplit(model, settings)) and unsplit + num_slots > step_tokens:
            step_tokens = unsplit + num_slots
            if settings.max_batch_prefill_tokens:
                log.warning(
                    "--max-batch-prefill-tokens is raised to %d: with an image, up to %d tokens "
                    "attend to each other, and must share one step with the running requests",
                    *(step_tokens, unsplit),
                )
        return cls(
            num_slots=num_slots,
            max_step_tokens=step_tokens,
            max_drafts=min(drafts, MAX_DRAFTS) if model.paged else 0,
            num_adapter_slots=min(settings.max_active_adapters, _MAX_ADAPTER_SLOTS) if lora else 0,
        )

    def max_shape(self, warm_up_shapes: list[BatchShape]) -> BatchShape:
        """What the static buffers must hold: any planned step, and the runtime's padded shapes."""
        outputs_with_drafts = min(self.num_slots, MAX_DRAFTING_TOKENS) * (1 + self.max_drafts)
        outputs = max(self.num_slots, outputs_with_drafts, MAX_DRAFTING_TOKENS)
        planned = BatchShape(max(self.max_step_tokens, outputs), self.num_slots, 0, 0, 0, outputs)
        return BatchShape(*map(max, zip(planned, *warm_up_shapes, strict=True)))


def _longest_unsplit(model: LoadedModel, settings: Settings) -> int:
    """The most tokens of a prompt that can attend to each other."""
    vision = model.vision
    if not vision or vision.span_attention is SpanAttention.CAUSAL:
        return 0
    if vision.span_attention is SpanAttention.PROMPT:
        bounds = model.max_length, settings.max_total_tokens, settings.max_input_tokens
        return min(filter(None, bounds))
    return vision.max_rows


def image_cache_size(model: LoadedModel, settings: Settings, spare: int) -> int:
    """The budget, in bytes, for the outputs of the vision tower."""
    if not model.image_token_bytes:
        return 0
    wanted = max(_IMAGE_CACHE_BYTES, _IMAGE_CACHE_TOKENS * model.image_token_bytes)
    wanted = min(wanted, _MAX_IMAGE_CACHE_BYTES, int(spare * _MAX_IMAGE_CACHE_FRACTION))
    return settings.image_cache_size or wanted


def max_sequence_length(model: LoadedModel, settings: Settings, num_blocks: int) -> int:
    """The longest sequence that the model, the flags and a pool of `num_blocks` allow."""
    bounds = model.max_length, settings.max_total_tokens, settings.max_batch_total_tokens
    return min(num_blocks * model.ops.block_size, *filter(None, bounds))


def spare_memory(
    model: LoadedModel, planner: PoolPlanner, local_size: int, logits_bytes: int
) -> int:
    """The bytes that the caches and the adapters may take. `local_size` shards share the host."""
    free = model.ops.runtime.free_memory()
    if free is not None:
        # Computing logprobs takes up to three copies of the logits.
        return max(0, free - _DEVICE_RESERVE - 3 * logits_bytes)
    free, settings = available_memory() // local_size, planner.settings
    num_tokens = settings.max_batch_total_tokens or settings.max_total_tokens or model.max_length
    cache_bytes = planner.wanted_bytes(num_tokens + 1)
    needed = int(cache_bytes / max(1 - settings.adapter_memory_fraction, 0.01)) + _MIB
    return int(min(max(free * _HOST_FRACTION, needed), free * _MAX_HOST_FRACTION))


def max_cached_blocks(model: LoadedModel, max_length: int) -> int | None:
    """The cap on unreferenced blocks in the prefix cache. Only a pool in host memory has one."""
    costs = model.cache_costs
    has_only_states = costs.state_bytes and not (costs.token_bytes or costs.window_token_bytes)
    if has_only_states or not model.ops.runtime.policy.host_visible:
        return None
    return max(_MAX_CACHED_TOKENS_ON_HOST, max_length) // model.ops.block_size


def max_cached_states(model: LoadedModel, settings: Settings) -> int | None:
    """As `max_cached_blocks`, for snapshots. A pool whose size was asked for has no cap."""
    state_bytes = model.cache_costs.state_bytes
    if settings.state_cache_size or not (state_bytes and model.ops.runtime.policy.host_visible):
        return None
    return max(_MIN_CACHED_STATES_ON_HOST, _MAX_CACHED_STATE_BYTES_ON_HOST // state_bytes)
