"""Typed reading of config.json. A bad or missing value is a `Fault` that names its key."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tgi_py.errors import Fault

T = TypeVar("T")

_LARGEST = 2**31 - 1

# What other families, and older uploads, call the same value.
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_kv_heads": ("n_head_kv",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "max_sequence_length", "seq_length"),
    "num_experts": ("num_local_experts",),
    "rope_theta": ("rotary_emb_base",),
    "partial_rotary_factor": ("rotary_pct",),
    "rope_type": ("type",),
}


@dataclass(frozen=True, slots=True)
class Config:
    """One object of config.json. A null counts as missing; without a default, that is a fault."""

    values: Mapping[str, Any]
    path: str = ""  # of this object, such as "text_config."

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills keys that are absent in every spelling. An explicit null stays."""
        absent = {k: v for k, v in defaults.items() if self._spelling(k) not in self.values}
        return Config({**absent, **self.values}, self.path)

    def with_values(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.path)

    def has(self, key: str) -> bool:
        return self.values.get(self._spelling(key)) is not None

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST
    ) -> int:
        def fits(value: Any) -> bool:
            return _is_number(value) and value == int(value) and least <= value <= most

        return int(self._read(key, default, fits, f"a whole number from {least} to {most}"))

    def optional_integer(self, key: str) -> int | None:
        """None for 0 too, which some configs write for "off"."""
        return self.integer(key, 0, least=0) or None

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._read(key, default, _is_positive, "a number above 0"))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(self._spelling(key)) else None

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._read(key, default, lambda value: value in (0, 1), "true or false"))

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        def fits(value: Any) -> bool:
            return isinstance(value, str) and value in options

        return options[self._read(key, default, fits, f"one of {', '.join(options)}")]

    def choices(self, key: str, options: Mapping[str, T], count: int) -> tuple[T, ...]:
        def fits(value: Any) -> bool:
            return _is_list(value, count) and all(str(item) in options for item in value)

        wanted = f"a list of {count}, each {' or '.join(options)}"
        return tuple(options[item] for item in self._read(key, None, fits, wanted))

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        def fits(value: Any) -> bool:
            return _is_list(value, count) and all(map(_is_positive, value))

        return tuple(self._read(key, None, fits, f"a list of {count} numbers above 0"))

    def indices(self, key: str) -> frozenset[int]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, int) for item in value)

        return frozenset(self._read(key, [], fits, "a list of whole numbers"))

    def section(self, key: str) -> "Config":
        """A nested object, empty if it is missing."""
        values = self._read(key, {}, lambda value: isinstance(value, Mapping), "an object")
        return Config(values, f"{self.path}{key}.")

    def bad(self, key: str, wanted: str) -> Fault:
        key = self._spelling(key)
        if self.values.get(key) is None:
            found = f"config.json has no `{self.path}{key}`"
        else:
            found = f"config.json has `{self.path}{key}` = {self.values[key]!r:.80}"
        return Fault("bad-config", found, f"set it to {wanted}, as in the model's original upload")

    def refuse(self, *keys: str) -> None:
        """Options that change the arithmetic, and that the decoder lacks, are never ignored."""
        for key in keys:
            if self.values.get(key):
                raise Fault(
                    "unsupported-config",
                    f"config.json sets `{self.path}{key}`, which this server cannot compute",
                    "serve a variant of the model without it",
                )

    def _spelling(self, key: str) -> str:
        spellings = [name for name in (key, *_SPELLINGS.get(key, ())) if name in self.values]
        return next((name for name in spellings if self.values[name] is not None), key)

    def _read(self, key: str, default: Any, fits: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(self._spelling(key))
        if value is None and default is not None:
            return default
        if value is None or not fits(value):
            raise self.bad(key, wanted)
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_list(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count
