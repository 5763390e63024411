"""Rotary embeddings with their scalings, and ALiBi's slopes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tgi_py.specs.config import Config


@dataclass(frozen=True, slots=True)
class Rope:
    """A rotary position embedding (RoPE), with its scaling.

    Pair i of a head rotates by the angle position / (theta ** (i / pairs) * divisors[i]).

    Dynamic and longrope scaling depend on the sequence's length. A request keeps the frequencies
    for its prompt's length, because changing them would invalidate the keys that are already
    cached.
    """

    theta: float
    divisors: tuple[float, ...]
    max_length: int
    amplitude: float = 1.0  # multiplies cos and sin: transformers' `attention_factor`
    fixed_until: int | None = None  # prompts up to this length share one set of frequencies
    dynamic_factor: float | None = None  # dynamic NTK: theta grows with longer prompts
    long_divisors: tuple[float, ...] | None = None  # longrope: the divisors for longer prompts
    rotating_pairs: int | None = None  # proportional RoPE: the later pairs have a frequency of 0

    @property
    def pairs(self) -> int:
        return len(self.divisors)

    def frequencies(self, prompt_length: int = 0) -> list[float]:
        """Each pair's angle per position, for a request with a prompt of this length."""
        theta, divisors = self.theta, self.divisors
        if self.fixed_until is not None and prompt_length > self.fixed_until:
            divisors = self.long_divisors or divisors
            if self.dynamic_factor is not None:
                stretch = 1 + self.dynamic_factor * (prompt_length / self.fixed_until - 1)
                theta *= stretch ** (self.pairs / max(self.pairs - 1, 1))
        rotating = divisors[: self.rotating_pairs]
        frequencies = [theta ** (-i / self.pairs) / divisor for i, divisor in enumerate(rotating)]
        return frequencies + [0.0] * (self.pairs - len(rotating))


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """Llama 4's attention temperature, which sharpens attention as the context grows.

    A query is multiplied by 1 + beta * ln(1 + (position + offset) // period).
    """

    beta: float
    period: int
    offset: int = 0


def read_rope(config: Config, head_size: int, layer_type: str | None = None) -> Rope:
    """Reads `rope_parameters`, or the older `rope_scaling` and the keys beside it."""
    options = config.section("rope_parameters")
    if layer_type is not None and options.has(layer_type):
        options = options.section(layer_type)
    theta = options.number("rope_theta", config.number("rope_theta", 10000.0))
    if theta <= 1:
        raise (options if options.has("rope_theta") else config).bad("rope_theta", "more than 1")
    fraction = options.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    width = config.integer("rotary_dim", int(head_size * fraction))
    if not 2 <= width <= head_size:
        key = "rotary_dim" if config.has("rotary_dim") else "partial_rotary_factor"
        raise config.bad(key, f"a value that rotates 2 to {head_size} dimensions of a head")
    base = Rope(theta, (1.0,) * (width // 2), config.integer("max_position_embeddings", 2048))
    if options.values.get("rope_type") == "proportional":  # its pairs span the whole head
        base = replace(base, divisors=(1.0,) * (head_size // 2), rotating_pairs=base.pairs)

    options = scaling_options(config, options)
    original_length = options.integer(
        "original_max_position_embeddings", base.max_length, minimum=2
    )
    original_length = config.integer("original_max_position_embeddings", original_length, minimum=2)
    return options.choice("rope_type", _SCALINGS, "default")(base, options, original_length)


def scaling_options(config: Config, rope_parameters: Config) -> Config:
    """Where the RoPE's scaling is described: `rope_scaling` if it is set, which the flags do."""
    scaling = config.section("rope_scaling")
    return scaling if scaling.values else rope_parameters


def yarn_mscale(factor: float, mscale: float) -> float:
    """How much YaRN sharpens attention, when it stretches the context by `factor`."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _proportional(base: Rope, options: Config, original_length: int) -> Rope:
    return replace(base, divisors=(options.number("factor", 1.0),) * base.pairs)


def _linear(base: Rope, options: Config, original_length: int) -> Rope:
    factor = options.number("factor")
    return replace(base, divisors=(factor,) * base.pairs, max_length=_scaled_length(base, factor))


def _divisors(base: Rope, options: Config, original_length: int) -> Rope:
    """A divisor for each pair, which is how a GGUF file holds Llama 3.1's scaling."""
    return replace(base, divisors=options.numbers("divisors", base.pairs))


def _dynamic(base: Rope, options: Config, original_length: int) -> Rope:
    factor = options.number("factor")
    return replace(
        base,
        dynamic_factor=factor,
        fixed_until=base.max_length,
        max_length=_scaled_length(base, factor),
    )


def _llama3(base: Rope, options: Config, original_length: int) -> Rope:
    """Llama 3.1's scaling: low frequencies are divided by `factor`, and high ones are kept."""
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    rotations = [original_length * frequency / math.tau for frequency in base.frequencies()]
    fractions = [1 - _ramp(count, low, high) for count in rotations]
    return replace(base, divisors=_interpolated_divisors(options.number("factor"), fractions))


def _yarn(base: Rope, options: Config, original_length: int) -> Rope:
    """YaRN: as Llama 3.1's, with the ramp over pair indices, and with a larger amplitude."""
    if options.has("long_factor"):  # what the first Phi-3 uploads called longrope
        return _longrope(base, options, original_length)
    factor = options.number("factor", base.max_length / original_length)

    def pair_with_rotations(rotations: float) -> float:
        return base.pairs * math.log(original_length / (rotations * math.tau), base.theta)

    low = pair_with_rotations(options.optional_number("beta_fast") or 32)
    high = pair_with_rotations(options.optional_number("beta_slow") or 1)
    if options.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * base.pairs - 1)
    mscale, mscale_all_dim = (
        options.optional_number("mscale"),
        options.optional_number("mscale_all_dim"),
    )
    amplitude = (
        yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim)
        if mscale and mscale_all_dim
        else yarn_mscale(factor, 1)
    )
    return replace(
        base,
        divisors=_interpolated_divisors(factor, [_ramp(i, low, high) for i in range(base.pairs)]),
        amplitude=options.number("attention_factor", amplitude),
        max_length=max(base.max_length, int(original_length * factor)),
    )


def _longrope(base: Rope, options: Config, original_length: int) -> Rope:
    factor = options.number("factor", base.max_length / original_length)
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_length, 2)))
    return replace(
        base,
        divisors=options.numbers("short_factor", base.pairs),
        long_divisors=options.numbers("long_factor", base.pairs),
        fixed_until=original_length,
        amplitude=options.number("attention_factor", amplitude),
    )


_SCALINGS: dict[str, Callable[[Rope, Config, int], Rope]] = {
    "default": lambda base, options, original_length: base,
    "proportional": _proportional,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
    "divisors": _divisors,
}


def _scaled_length(base: Rope, factor: float) -> int:
    return int(base.max_length * max(factor, 1))


def _ramp(value: float, low: float, high: float) -> float:
    """0 up to `low`, 1 from `high`, and linear between them."""
    return min(max((value - low) / (high - low or 1e-3), 0), 1)


def _interpolated_divisors(factor: float, fractions: list[float]) -> tuple[float, ...]:
    """Divisors that move each frequency its fraction of the way to frequency / factor."""
    return tuple(1 / (1 - fraction + fraction / factor) for fraction in fractions)


def alibi_slopes(heads: int, max_bias: float = 8, scale: float = 1.0) -> tuple[float, ...]:
    """ALiBi's slope for each head.

    They form a geometric series if `heads` is a power of two. Heads beyond the last power of two
    take the series' midpoints.
    """
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(power_of_two)] + [i + 0.5 for i in range(heads - power_of_two)]
    return tuple(scale * 2 ** (-max_bias * step / power_of_two) for step in steps)
