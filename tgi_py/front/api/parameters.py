"""Builds the parts of a `Request` that are the same in every dialect."""

import random
from collections.abc import Sequence

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.limits import NUM_SEEDS
from tgi_py.front.api.types import CommonParameters
from tgi_py.protocol.request import SamplingParams
from tgi_py.settings import Settings

# Bounds on temperatures and penalties. Beyond them the output is the same, but fp32 can overflow.
_MIN_FACTOR, _MAX_FACTOR = 1e-5, 1e5


def to_sampling(
    context: RequestContext,
    params: CommonParameters,
    *,
    samples: bool,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None = None,
    typical_p: float | None = None,
) -> SamplingParams:
    """The sampling fields that all dialects share, with the model's defaults for those unset.

    It is greedy unless `samples` is set, and also at a temperature near 0.
    """
    defaults = context.engine.sampling_defaults
    temperature = defaults.temperature if params.temperature is None else params.temperature
    if params.seed is not None and not -NUM_SEEDS // 2 <= params.seed < NUM_SEEDS:
        raise invalid("seed", "must fit in 64 bits")
    return SamplingParams(
        temperature=min(temperature, _MAX_FACTOR)
        if samples and temperature >= _MIN_FACTOR
        else 0.0,
        top_k=max(defaults.top_k if top_k is None else top_k, 0),
        top_p=_clamp_probability_mass(defaults.top_p if top_p is None else top_p),
        min_p=defaults.min_p if min_p is None else min_p,
        typical_p=_clamp_probability_mass(typical_p),
        seed=random.getrandbits(64) if params.seed is None else params.seed % NUM_SEEDS,
        repetition_penalty=min(max(params.repetition_penalty or 1.0, _MIN_FACTOR), _MAX_FACTOR),
        frequency_penalty=params.frequency_penalty or 0.0,
        presence_penalty=params.presence_penalty or 0.0,
    )


def _clamp_probability_mass(mass: float | None) -> float:
    """`top_p` or `typical_p`, kept above 0 so that at least one token survives the filter."""
    return 1.0 if mass is None else max(mass, _MIN_FACTOR)


def to_stops(stop: str | Sequence[str] | None, settings: Settings) -> tuple[str, ...]:
    """The non-empty stop strings, checked against --max-stop-sequences."""
    stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
    if len(stops) > (maximum := settings.max_stop_sequences):
        raise invalid("stop", f"supports up to {maximum} stop sequences. Given: {len(stops)}")
    return stops


def check_limit(value: int, field: str, settings: Settings, setting: str) -> int:
    """Returns `value`, or refuses it if it exceeds the field of `Settings` named `setting`."""
    if value > (maximum := getattr(settings, setting)):
        flag = setting.replace("_", "-")
        raise invalid(field, f"must be <= {maximum} (--{flag}). Given: {value}")
    return value
