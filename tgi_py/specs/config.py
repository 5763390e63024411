"""Typed reading of config.json. A bad or missing value is a `Fault` that names its key."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tgi_py.errors import Fault

T = TypeVar("T")

_MAX_INTEGER = 2**31 - 1

# What other families, and older uploads, call the same value.
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_kv_heads": ("n_head_kv",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "max_sequence_length", "seq_length"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "rope_theta": ("rotary_emb_base",),
    "partial_rotary_factor": ("rotary_pct",),
    "rope_type": ("type",),
}


@dataclass(frozen=True, slots=True)
class Config:
    """A JSON object of config.json, with typed getters that also try a key's aliases.

    A null counts as missing. A missing key that has no default raises `Fault`.
    """

    values: Mapping[str, Any]
    path: str = ""  # of this object, such as "text_config."
    file: str = "config.json"

    def with_defaults(self, **defaults: Any) -> "Config":
        """A copy with defaults for keys absent under every alias. An explicit null stays."""
        absent = {k: v for k, v in defaults.items() if self._stored_key(k) not in self.values}
        return Config({**absent, **self.values}, self.path, self.file)

    def with_values(self, **values: Any) -> "Config":
        """A copy in which these keys are overridden."""
        return Config({**self.values, **values}, self.path, self.file)

    def text_model(self) -> "Config":
        """The language model's config: `text_config` in a multimodal wrapper, and else this one.

        It inherits the two things that a wrapper may say of it: the RoPE flags, and a tied head.
        """
        if not self.has("text_config"):
            return self
        text = self.section("text_config")
        if self.has("rope_scaling"):
            text = text.with_values(rope_scaling=self.values["rope_scaling"])
        # Either may say that it is tied. That is safe, since a head that is stored is still used.
        if self.has(tied := "tie_word_embeddings"):
            text = text.with_values(tie_word_embeddings=self.flag(tied) or text.flag(tied))
        return text

    def has(self, key: str) -> bool:
        return self.values.get(self._stored_key(key)) is not None

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = _MAX_INTEGER
    ) -> int:
        def is_valid(value: Any) -> bool:
            return _is_number(value) and value == int(value) and minimum <= value <= maximum

        return int(
            self._read(key, default, is_valid, f"a whole number from {minimum} to {maximum}")
        )

    def optional_integer(self, key: str) -> int | None:
        """An integer, or None if it is missing or 0, which some configs write for "off"."""
        return self.integer(key, 0, minimum=0) or None

    def number(self, key: str, default: float | None = None, *, maximum: float = math.inf) -> float:
        value = float(self._read(key, default, _is_positive, "a number above 0"))
        if value > maximum:
            raise self.bad(key, f"a number up to {maximum}")
        return value

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(self._stored_key(key)) else None

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._read(key, default, lambda value: value in (0, 1), "true or false"))

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        """The entry of `options` that the key's value names."""

        def is_valid(value: Any) -> bool:
            return isinstance(value, str) and value in options

        return options[self._read(key, default, is_valid, f"one of {', '.join(options)}")]

    def choices(self, key: str, options: Mapping[str, T], count: int) -> tuple[T, ...]:
        """As `choice`, for a key whose value is a list of `count` names."""

        def is_valid(value: Any) -> bool:
            return _is_list(value, count) and all(str(item) in options for item in value)

        expected = f"a list of {count}, each {' or '.join(options)}"
        return tuple(options[item] for item in self._read(key, None, is_valid, expected))

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        def is_valid(value: Any) -> bool:
            return _is_list(value, count) and all(map(_is_positive, value))

        return tuple(self._read(key, None, is_valid, f"a list of {count} numbers above 0"))

    def flags(self, key: str, count: int) -> tuple[bool, ...]:
        def is_valid(value: Any) -> bool:
            return _is_list(value, count) and all(item in (0, 1) for item in value)

        return tuple(map(bool, self._read(key, None, is_valid, f"a list of {count}, each 0 or 1")))

    def indices(self, key: str) -> frozenset[int]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, int) for item in value)

        return frozenset(self._read(key, [], is_valid, "a list of whole numbers"))

    def section(self, key: str) -> "Config":
        """A nested object, empty if it is missing."""
        values = self._read(key, {}, lambda value: isinstance(value, Mapping), "an object")
        return Config(values, f"{self.path}{key}.", self.file)

    def bad(self, key: str, expected: str) -> Fault:
        """The fault for a missing or invalid key. `expected` describes a valid value."""
        key = self._stored_key(key)
        if self.values.get(key) is None:
            problem = f"{self.file} has no `{self.path}{key}`"
        else:
            problem = f"{self.file} has `{self.path}{key}` = {self.values[key]!r:.80}"
        return Fault(
            "bad-config", problem, f"set it to {expected}, as in the model's original upload"
        )

    def refuse(self, *keys: str) -> None:
        """Raises `Fault` if any of these options is set.

        They change the model's arithmetic and the decoder lacks them, so ignoring one would give
        wrong output.
        """
        for key in keys:
            if self.values.get(key):
                raise Fault(
                    "unsupported-config",
                    f"{self.file} sets `{self.path}{key}`, which this server cannot compute",
                    "serve a variant of the model without it",
                )

    def _stored_key(self, key: str) -> str:
        """The alias under which this config has a value for `key`, or else `key` itself."""
        present = [name for name in (key, *_ALIASES.get(key, ())) if name in self.values]
        return next((name for name in present if self.values[name] is not None), key)

    def _read(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.values.get(self._stored_key(key))
        if value is None and default is not None:
            return default
        if value is None or not is_valid(value):
            raise self.bad(key, expected)
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value >= 1e-30  # dividing by a smaller one could overflow


def _is_list(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count
