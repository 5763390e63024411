"""Rotary embeddings with their scalings, and ALiBi's slopes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tgi_py.specs.config import Config


@dataclass(frozen=True, slots=True)
class Rope:
    """Pair i of a head turns by position / (theta ** (i / pairs) * divisors[i]).

    Dynamic and longrope scaling depend on length. A request keeps the table that its prompt's
    length gives, because a change would outdate the keys that are already cached.
    """

    theta: float
    divisors: tuple[float, ...]
    max_length: int
    amplitude: float = 1.0
    fixed_until: int | None = None  # one table serves every prompt up to this length
    dynamic_factor: float | None = None  # beyond it, theta grows with the length
    long_divisors: tuple[float, ...] | None = None  # or these take over

    @property
    def pairs(self) -> int:
        return len(self.divisors)

    def frequencies(self, prompt_length: int = 0) -> list[float]:
        theta, divisors = self.theta, self.divisors
        if self.fixed_until is not None and prompt_length > self.fixed_until:
            divisors = self.long_divisors or divisors
            if self.dynamic_factor is not None:
                stretch = 1 + self.dynamic_factor * (prompt_length / self.fixed_until - 1)
                theta *= stretch ** (self.pairs / max(self.pairs - 1, 1))
        return [theta ** (-i / self.pairs) / divisor for i, divisor in enumerate(divisors)]


def read_rope(config: Config, head_size: int, layer_type: str | None = None) -> Rope:
    """From `rope_parameters`, or from the older `rope_scaling` and the keys beside it."""
    options = config.section("rope_parameters")
    if layer_type is not None and options.has(layer_type):
        options = options.section(layer_type)
    theta = options.number("rope_theta", config.number("rope_theta", 10000.0))
    if theta <= 1:
        raise (options if options.has("rope_theta") else config).bad("rope_theta", "more than 1")
    share = options.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    width = config.integer("rotary_dim", int(head_size * share))
    if not 2 <= width <= head_size:
        key = "rotary_dim" if config.has("rotary_dim") else "partial_rotary_factor"
        raise config.bad(key, f"a value that rotates 2 to {head_size} dimensions of a head")
    plain = Rope(theta, (1.0,) * (width // 2), config.integer("max_position_embeddings", 2048))

    if config.section("rope_scaling").values:
        options = config.section("rope_scaling")
    trained = options.integer("original_max_position_embeddings", plain.max_length, least=2)
    trained = config.integer("original_max_position_embeddings", trained, least=2)
    return options.choice("rope_type", _SCALINGS, "default")(plain, options, trained)


def _linear(plain: Rope, options: Config, trained: int) -> Rope:
    factor = options.number("factor")
    return replace(plain, divisors=(factor,) * plain.pairs, max_length=_longer(plain, factor))


def _dynamic(plain: Rope, options: Config, trained: int) -> Rope:
    factor = options.number("factor")
    return replace(
        plain,
        dynamic_factor=factor,
        fixed_until=plain.max_length,
        max_length=_longer(plain, factor),
    )


def _llama3(plain: Rope, options: Config, trained: int) -> Rope:
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    turns = [trained * frequency / math.tau for frequency in plain.frequencies()]
    scaled = [1 - _ramp(count, low, high) for count in turns]
    return replace(plain, divisors=_blend(options.number("factor"), scaled))


def _yarn(plain: Rope, options: Config, trained: int) -> Rope:
    if options.has("long_factor"):  # what the first Phi-3 uploads called longrope
        return _longrope(plain, options, trained)
    factor = options.number("factor", plain.max_length / trained)

    def pair_with(turns: float) -> float:
        return plain.pairs * math.log(trained / (turns * math.tau), plain.theta)

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    low = pair_with(options.optional_number("beta_fast") or 32)
    high = pair_with(options.optional_number("beta_slow") or 1)
    if options.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * plain.pairs - 1)
    above, below = options.optional_number("mscale"), options.optional_number("mscale_all_dim")
    amplitude = gain(above) / gain(below) if above and below else gain(1)
    return replace(
        plain,
        divisors=_blend(factor, [_ramp(i, low, high) for i in range(plain.pairs)]),
        amplitude=options.number("attention_factor", amplitude),
        max_length=max(plain.max_length, int(trained * factor)),
    )


def _longrope(plain: Rope, options: Config, trained: int) -> Rope:
    factor = options.number("factor", plain.max_length / trained)
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return replace(
        plain,
        divisors=options.numbers("short_factor", plain.pairs),
        long_divisors=options.numbers("long_factor", plain.pairs),
        fixed_until=trained,
        amplitude=options.number("attention_factor", amplitude),
    )


_SCALINGS: dict[str, Callable[[Rope, Config, int], Rope]] = {
    "default": lambda plain, options, trained: plain,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}


def _longer(plain: Rope, factor: float) -> int:
    return int(plain.max_length * max(factor, 1))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0), 1)


def _blend(factor: float, scaled: list[float]) -> tuple[float, ...]:
    """Divisors that take each frequency the given share of the way to frequency / factor."""
    return tuple(1 / (1 - share + share / factor) for share in scaled)


def alibi_slopes(heads: int, steepest: float = 8, scale: float = 1.0) -> tuple[float, ...]:
    """A geometric series for a power of two; further heads take the midpoints."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return tuple(scale * 2 ** (-steepest * step / whole) for step in steps)
