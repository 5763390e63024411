"""Whether the tensors fit the config, and the model fits the machine."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tgi_py import specs
from tgi_py.errors import Fault, Faults
from tgi_py.front.startup.resolve import Resolution
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.tensors import listed
from tgi_py.store.files import format_bytes
from tgi_py.store.formats.tensors import DTYPES
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system.devices import Gpu, check_devices
from tgi_py.system.memory import available_memory, memory_limit

log = logging.getLogger(__name__)

_WORKING_BYTES = 200 << 20  # of a shard, beyond weights and KV: buffers and kernels
_SHORTEST_CONTEXT = 256


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """Bytes in the host's memory, or on the fullest GPU."""

    need: int
    have: int


def check_tensors(found: Resolution, shards: int) -> DecoderSpec | None:
    """The spec that `check_memory` takes: None for a model left to transformers."""
    assert found.config is not None
    spec = specs.spec_from_config(found.config, found.settings)
    if spec is None:
        log.warning("%s", specs.check_fallback(found.config, found.settings, shards))
    if spec is None or found.weights is None:
        return spec
    match = specs.match_tensors(spec, found.weights.shapes)
    if match.faults:
        raise Faults(match.faults)
    if match.strays:
        log.warning(
            "Tensors that %s has no use for are skipped: %s", spec.family, listed(match.strays)
        )
    return match.spec


@dataclass(frozen=True, slots=True)
class Sizing:
    found: Resolution
    weights: WeightIndex
    spec: DecoderSpec | None
    gpus: tuple[Gpu, ...]
    shards: int
    local_shards: int

    def room(self, settings: Settings | None = None, shards: int | None = None) -> MemoryEstimate:
        settings, shards = settings or self.found.settings, shards or self.shards
        width = DTYPES[self.weights.dtype][1]
        # transformers computes in fp32 on a CPU, unless it is told otherwise.
        is_wide = settings.dtype == "float32" or not (settings.dtype or self.gpus)
        weights, kv = self.weights.size * (4 if is_wide else 2) // width, 0
        if self.spec and self.found.config:
            other = specs.spec_from_config(self.found.config, settings)
            spec = specs.match_tensors(other, self.weights.shapes).spec if other else self.spec
            device = "cuda" if self.gpus else "cpu"
            estimate = specs.estimate_memory(spec, settings, shards, device, width)
            tokens = min(settings.max_total_tokens or _SHORTEST_CONTEXT, spec.max_length)
            weights, kv = max(estimate.weights), max(estimate.kv_per_token) * tokens
        need = weights + kv + _WORKING_BYTES
        if not self.gpus:
            return MemoryEstimate(need * self.local_shards, available_memory())
        return MemoryEstimate(
            need, int(min(g.memory for g in self.gpus) * settings.cuda_memory_fraction)
        )

    def check(self, room: MemoryEstimate) -> None:
        if room.need <= room.have:
            return
        limit = format_bytes(memory_limit())
        have = f"{format_bytes(room.have)} of memory is free, under a limit of {limit}"
        if self.gpus:
            have = f"a {self.gpus[0].name} offers {format_bytes(room.have)}"
        flags = " or ".join(self._flags_that_fit())
        raise Fault(
            "does-not-fit",
            f"{self.found.settings.model_id} needs {format_bytes(room.need)}, and {have}",
            f"it would fit with {flags}"
            if flags
            else "give it more memory, or use a smaller model",
        )

    def _flags_that_fit(self) -> Iterator[str]:
        settings = self.found.settings
        choices = {
            "--dtype bfloat16": (replace(settings, dtype="bfloat16"), self.shards),
            "--quantize int8": (replace(settings, quantize="int8"), self.shards),
            "--quantize int4": (replace(settings, quantize="int4"), self.shards),
            "a lower --max-total-tokens": (replace(settings, max_total_tokens=None), self.shards),
        }
        if len(self.gpus) > self.shards:
            choices[f"--num-shard {len(self.gpus)}"] = (settings, len(self.gpus))
        for flag, choice in choices.items():
            with suppress(Fault):
                room = self.room(*choice)
                if room.need <= room.have:
                    yield f"{flag} ({format_bytes(room.need)})"


@dataclass(slots=True)
class MemoryCheck:
    gpus: tuple[Gpu, ...] = ()
    spec: DecoderSpec | None = None
    room: MemoryEstimate | None = None


def check_fit(found: Resolution, shards: int, local_shards: int) -> MemoryCheck:
    """Adds its faults to the survey's."""
    fit = MemoryCheck()
    with found.gathering():
        fit.gpus = check_devices(found.settings, local_shards)
    if found.config is not None:
        with found.gathering():
            fit.spec = check_tensors(found, shards)
            if found.weights:
                sizing = Sizing(found, found.weights, fit.spec, fit.gpus, shards, local_shards)
                fit.room = sizing.room()
                sizing.check(fit.room)
    return fit
