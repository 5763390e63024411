"""The parts of a `Request` that every dialect makes in the same way."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.tgi.types import CommonParameters
from tgi_py.protocol.request import LoraMerge, LoraRequest, Request, SamplingParams
from tgi_py.settings import Settings

_SEEDS = 2**64
# Beyond these, a factor changes no outcome, and logits in 32 bits could overflow.
_SMALLEST, _LARGEST = 1e-5, 1e5


def to_sampling(given: CommonParameters, temperature: float) -> SamplingParams:
    if given.seed is not None and not -_SEEDS // 2 <= given.seed < _SEEDS:
        raise invalid("seed", "must fit in 64 bits")
    return SamplingParams(
        temperature=min(temperature, _LARGEST) if temperature >= _SMALLEST else 0.0,
        seed=random.getrandbits(64) if given.seed is None else given.seed % _SEEDS,
        repetition_penalty=min(max(given.repetition_penalty or 1.0, _SMALLEST), _LARGEST),
        frequency_penalty=given.frequency_penalty or 0.0,
        presence_penalty=given.presence_penalty or 0.0,
    )


def kept_mass(mass: float | None) -> float:
    """`top_p` or `typical_p`. The least still keeps one token."""
    return 1.0 if mass is None else max(mass, _SMALLEST)


def variants(request: Request, count: int) -> list[Request]:
    """The request `count` times over, each with a seed of its own."""
    seeds = ((request.sampling.seed + step) % _SEEDS for step in range(count))
    return [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]


def to_stops(stop: str | Sequence[str] | None, settings: Settings) -> tuple[str, ...]:
    stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
    if len(stops) > (most := settings.max_stop_sequences):
        raise invalid("stop", f"supports up to {most} stop sequences. Given: {len(stops)}")
    return stops


def at_most(value: int, field: str, settings: Settings, limit: str) -> int:
    """`value`, if the setting named `limit` allows it."""
    if value > (most := getattr(settings, limit)):
        flag = limit.replace("_", "-")
        raise invalid(field, f"must be <= {most} (--{flag}). Given: {value}")
    return value


def to_adapter(
    call: RequestContext, given: CommonParameters, model: str = ""
) -> LoraRequest | None:
    """`model` is the adapter that OpenAI's field of that name stands for, if any."""
    name, merged = given.adapter_id or model, given.merged_adapters
    source, token = given.adapter_source, given.api_token or call.hub_token
    if merged is None:
        return LoraRequest(ids=(name,), source=source, token=token) if name else None
    if name:
        raise invalid("merged_adapters", "cannot be used together with `adapter_id`")
    merge = LoraMerge(
        weights=tuple(merged.weights),
        strategy=merged.merge_strategy or "linear",
        density=merged.density or 0.0,
        majority_sign_method=merged.majority_sign_method or "total",
    )
    return LoraRequest(ids=tuple(merged.ids), source=source, token=token, merge=merge)
