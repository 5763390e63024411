"""Checks that a model fits the machine's memory, and finds the flags with which it would."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from tgi_py import specs
from tgi_py.errors import Fault
from tgi_py.front.startup.model import ResolvedDraft
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.caches import CacheCosts
from tgi_py.specs.dtypes import FLOAT_BYTES
from tgi_py.specs.memory import (
    CPU_STEP_TOKENS,
    GPU_STEP_TOKENS,
    draft_bytes,
    mtp_bytes,
    tower_bytes,
)
from tgi_py.specs.quantization import quant_scheme_of
from tgi_py.store.files import format_bytes
from tgi_py.system.devices import Gpu
from tgi_py.system.memory import available_memory, memory_limit

log = logging.getLogger(__name__)

_WORKING_BYTES = 200 << 20  # what a shard needs beyond weights and KV cache: buffers and kernels
_MIN_CONTEXT_TOKENS = 256  # the KV cache must hold this many, unless --max-total-tokens is given


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """The bytes needed and available: in the host's memory, or on the fullest GPU."""

    needed: int
    available: int
    caches: CacheCosts | None  # on the shard that keeps most; None if transformers runs the model
    tower: int = 0  # the part of `needed` that is the vision tower's weights and activations
    drafter: int = 0  # the part that is a drafter's weights, and its KV cache for one sequence

    @property
    def fits(self) -> bool:
        return self.needed <= self.available


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryCheck:
    """A model and the devices that it is to be served on."""

    settings: Settings
    config: Mapping[str, Any]
    spec: DecoderSpec | None  # None if transformers runs the model
    checkpoint_bytes: int
    stored_dtype: str
    gpus: tuple[Gpu, ...]  # none for the CPU
    num_shards: int
    num_local_shards: int  # on this host
    draft: ResolvedDraft | None = None

    def estimate(self) -> MemoryEstimate:
        model_bytes, caches = self._model_memory()
        needed, tower = model_bytes + _WORKING_BYTES, self._tower_bytes()
        drafter = self._drafter_bytes()
        if not self.gpus:
            needed = needed * self.num_local_shards + tower + drafter
            return MemoryEstimate(needed, available_memory(), caches, tower, drafter)
        available = min(gpu.memory for gpu in self.gpus) * self.settings.cuda_memory_fraction
        return MemoryEstimate(needed + tower + drafter, int(available), caches, tower, drafter)

    def without_mtp_if_too_large(self) -> Self:
        """This check, or one without the MTP head if the model does not fit with it."""
        if not (self.spec and self.spec.mtp) or (estimate := self.estimate()).fits:
            return self
        log.warning(
            "The MTP head is not used: it needs %s more, which does not fit",
            format_bytes(estimate.drafter),
        )
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, mtp=None))

    def without_tower_if_too_large(self) -> Self:
        """This check, or one of the text model alone if only that fits."""
        if not (self.spec and self.spec.vision) or (estimate := self.estimate()).fits:
            return self
        if estimate.needed - estimate.tower > estimate.available:
            return self
        log.warning(
            "Only text is served: the vision tower needs %s more, which does not fit. To take "
            "images, give it more memory, pass --quantize, or make images smaller with "
            "--image-processor-kwargs",
            format_bytes(estimate.tower),
        )
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, vision=None))

    def require_fit(self, estimate: MemoryEstimate) -> None:
        """Raises a `Fault` that names the flags which would help, unless the estimate fits."""
        if estimate.fits:
            return
        available = format_bytes(estimate.available)
        if self.gpus:
            supply = f"a {self.gpus[0].name} offers {available}"
        else:
            limit = format_bytes(memory_limit())
            supply = f"{available} of memory is free, under a limit of {limit}"
        remedy = "give it more memory, or use a smaller model"
        if flags := " or ".join(self._flags_that_fit()):
            remedy = f"it would fit with {flags}"
        problem = f"{self.settings.model_id} needs {format_bytes(estimate.needed)}, and {supply}"
        raise Fault("does-not-fit", problem, remedy)

    def _tower_bytes(self) -> int:
        if not (self.spec and self.spec.vision):
            return 0
        gpu = self.gpus[0] if self.gpus else None
        dtypes = specs.choose_dtypes(self.settings, self.stored_dtype, gpu, fallback=False)
        return tower_bytes(self.spec.vision, dtypes, on_gpu=gpu is not None)

    def _drafter_bytes(self) -> int:
        """Rank 0 holds all of the drafter."""
        if not self.spec:
            return 0
        settings, gpu = self.settings, self.gpus[0] if self.gpus else None
        num_tokens = min(settings.max_total_tokens or _MIN_CONTEXT_TOKENS, self.spec.max_length)
        if not self.draft:
            dtypes = specs.choose_dtypes(settings, self.stored_dtype, gpu)
            return mtp_bytes(self.spec, dtypes, num_tokens)
        # A CPU keeps each checkpoint's own dtype, and a GPU converts both to the target's.
        stored = self.stored_dtype if gpu else self.draft.storage.weights.dtype
        return draft_bytes(self.draft.spec, specs.choose_dtypes(settings, stored, gpu), num_tokens)

    def _model_memory(self) -> tuple[int, CacheCosts | None]:
        """The text's weights, one sequence's KV and the states, on the shard that has most."""
        settings, spec, gpu = self.settings, self.spec, self.gpus[0] if self.gpus else None
        dtypes = specs.choose_dtypes(settings, self.stored_dtype, gpu, fallback=spec is None)
        if spec is None:
            served, stored = FLOAT_BYTES[dtypes.weights], FLOAT_BYTES[self.stored_dtype]
            return self.checkpoint_bytes * served // stored, None
        memory = specs.estimate_memory(spec, dtypes, self.num_shards)
        num_tokens = min(settings.max_total_tokens or _MIN_CONTEXT_TOKENS, spec.max_length)
        step = settings.max_batch_prefill_tokens or (GPU_STEP_TOKENS if gpu else CPU_STEP_TOKENS)
        costs = max(memory.caches, key=lambda costs: costs.sequence_bytes(num_tokens, step))
        other_states = ((settings.state_cache_size or 1) - 1) * costs.state_bytes
        return max(memory.weights) + costs.sequence_bytes(num_tokens, step) + other_states, costs

    def _flags_that_fit(self) -> Iterator[str]:
        options: dict[str, dict[str, Any]] = {
            "--dtype bfloat16": {"dtype": "bfloat16"},
            "--quantize int8": {"quantize": "int8"},
            "--quantize int4": {"quantize": "int4"},
            "a lower --max-total-tokens": {"max_total_tokens": None},
            "a lower --state-cache-size": {"state_cache_size": None},
        }
        if (num_gpus := len(self.gpus)) > self.num_shards:
            options[f"--num-shard {num_gpus}"] = {"num_shards": num_gpus}
        if self.draft and (alone := dataclasses.replace(self, draft=None).estimate()).fits:
            yield f"no --draft-model ({format_bytes(alone.needed)})"
        for flag, changes in options.items():
            with suppress(Fault):  # this model cannot take that flag
                estimate = self._what_if(**changes).estimate()
                if estimate.fits:
                    yield f"{flag} ({format_bytes(estimate.needed)})"

    def _what_if(self, num_shards: int | None = None, **flags: Any) -> Self:
        """This check with other flags. Of the spec, they can change only the quantisation."""
        settings, spec = replace(self.settings, **flags), self.spec
        if spec:
            spec = dataclasses.replace(spec, scheme=quant_scheme_of(self.config, settings))
        num_shards = num_shards or self.num_shards
        return dataclasses.replace(self, settings=settings, spec=spec, num_shards=num_shards)
