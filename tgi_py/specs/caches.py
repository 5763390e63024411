"""What a layer keeps from one step to the next, on one shard."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from tgi_py.specs.dtypes import FLOAT_BYTES

_FP32_BYTES = 4


@dataclass(frozen=True, slots=True)
class KvCacheSpec:
    """A paged cache that holds a key and a value for each token."""

    kv_heads: int
    head_size: int
    window: int | None = None  # no token reads further back than this

    def token_bytes(self, dtype: str) -> int:
        """One token's keys and values. In an int16 or 8-bit cache each has a scale too."""
        return 2 * self.kv_heads * _vector_bytes(self.head_size, dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentCacheSpec(KvCacheSpec):
    """Latent attention's cache. Its one head, a latent and then a rotary key, is the value too."""

    rotary_size: int

    @property
    def latent_size(self) -> int:
        return self.head_size - self.rotary_size

    def token_bytes(self, dtype: str) -> int:
        return _vector_bytes(self.latent_size, dtype) + _vector_bytes(self.rotary_size, dtype)


def _vector_bytes(size: int, dtype: str) -> int:
    if dtype in FLOAT_BYTES:
        return size * FLOAT_BYTES[dtype]
    return size * (2 if dtype == "int16" else 1) + _FP32_BYTES


@dataclass(frozen=True, slots=True)
class StateSpec:
    """A recurrent layer's state: fp32 tensors whose size does not grow with the sequence."""

    shapes: tuple[tuple[int, ...], ...]  # for one sequence

    @property
    def nbytes(self) -> int:
        return _FP32_BYTES * sum(map(math.prod, self.shapes))


CacheSpec = KvCacheSpec | StateSpec


@dataclass(frozen=True, slots=True)
class CacheCosts:
    """The bytes that a model's layers keep, summed by cache group."""

    token_bytes: int  # for a token, in the layers that attend to the whole context
    window_token_bytes: Mapping[int, int] = field(default_factory=dict)  # in those of each window
    state_bytes: int = 0  # for a sequence

    @classmethod
    def of(
        cls,
        specs: Iterable[CacheSpec | None],
        token_bytes: Callable[[KvCacheSpec], int],
        max_length: int,
    ) -> Self:
        """A window that no sequence can outgrow counts as the whole context."""
        full, state, windows = 0, 0, Counter[int]()
        for spec in filter(None, specs):
            if isinstance(spec, StateSpec):
                state += spec.nbytes
            elif spec.window and spec.window < max_length:
                windows[spec.window] += token_bytes(spec)
            else:
                full += token_bytes(spec)
        return cls(full, dict(windows), state)

    def sequence_bytes(self, length: int, max_step_tokens: int, block_size: int = 1) -> int:
        """The most that a running sequence of `length` tokens holds."""
        length += -length % block_size
        window_bytes = sum(
            min(length, max_window_tokens(window, max_step_tokens, block_size)) * cost
            for window, cost in self.window_token_bytes.items()
        )
        return length * self.token_bytes + window_bytes + self.state_bytes


def max_window_tokens(window: int, row_tokens: int, block_size: int) -> int:
    """The most that a sequence holds of a window's pool while a row runs, in whole blocks.

    That is the row, the window before it, and a partly used block at each end.
    """
    return (-(-window // block_size) + -(-row_tokens // block_size) + 2) * block_size


@dataclass(frozen=True, slots=True)
class PoolSizes:
    """The size of each cache group's pool. The defaults are the least that a step can run on."""

    blocks: int = 1  # of the full group, and of any window that is not listed
    window_blocks: Mapping[int, int] = field(default_factory=dict)
    states: int = 1
