"""Typed reading of GGUF metadata. A bad or missing value is a `Fault` that names its key."""

import math
import struct
from collections.abc import Mapping
from typing import Any, TypeVar

from tgi_py.errors import Fault

T = TypeVar("T")

_MAX_INTEGER = 2**31 - 1


class Metadata:
    """The key-value pairs of a header. A key that starts with "." follows the architecture's name.

    A missing key that has no default raises `Fault`.
    """

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = values
        self.where = where  # the file, for messages
        self._read: set[str] = set()
        self.architecture = ""
        self.architecture = self.get("general.architecture", str)

    def has(self, key: str) -> bool:
        return self._raw(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._raw(key)
        if value is None and default is not None:
            return default
        if type(value) is not kind:
            raise self.bad(key, {str: "a string", bool: "true or false"}.get(kind, "a number"))
        return value

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(key, int, default)
        if self.has(key) and not minimum <= value <= _MAX_INTEGER:
            raise self.bad(key, f"a whole number from {minimum} to {_MAX_INTEGER}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._raw(key)
        value = float(value) if type(value) is int else self.get(key, float, default)
        if not (math.isfinite(value) and abs(value) < 1e30):
            raise self.bad(key, "a finite number")
        # The config that was converted had 1e-5, of which fp32 keeps 9.99999974e-06.
        short = float(f"{value:.7g}")
        return short if struct.pack("f", short) == struct.pack("f", value) else value

    def optional_number(self, key: str) -> float | None:
        """None if it is missing or 0."""
        return self.number(key, 0.0) or None

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self._raw(key)
        # An array's values all have one type.
        is_valid = isinstance(values, list) and all(type(each) is kind for each in values[:1])
        if not is_valid or length not in (None, len(values)):
            raise self.bad(key, f"an array of {length or 'any number of'} {kind.__name__} values")
        return list(values)

    def is_array(self, key: str) -> bool:
        return isinstance(self._raw(key), list)

    def by_layer(self, key: str, count: int) -> list[int]:
        """The first `count` layers' values of a key that has one for all, or one for each."""
        if not self.is_array(key):
            return [self.integer(key, minimum=0)] * count
        return self.array(key, int, self.integer(".block_count"))[:count]

    def unread(self) -> list[str]:
        """The architecture's keys that nothing has asked for, as they are written here."""
        keys = (key for key in self.values if key not in self._read)
        prefix = self.architecture
        return [key.removeprefix(prefix) for key in keys if key.startswith(f"{prefix}.")]

    def bad(self, key: str, expected: str) -> Fault:
        value, key = self._raw(key), self._full(key)
        found = f"no `{key}`" if value is None else f"`{key}` = {value!r:.80}"
        return self.damaged(f"has {found}, where {expected} is expected")

    def damaged(self, problem: str) -> Fault:
        return Fault(
            "bad-gguf",
            f"{self.where} {problem}",
            "convert the model again with a current llama.cpp, or use its safetensors release",
        )

    def unsupported(self, problem: str) -> Fault:
        return unsupported(f"{self.where} {problem}")

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def _raw(self, key: str) -> Any:
        self._read.add(key := self._full(key))
        return self.values.get(key)


def unsupported(problem: str, remedy: str = "use the model's safetensors release") -> Fault:
    return Fault("gguf-unsupported", problem, remedy)
