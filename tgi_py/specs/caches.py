"""What a layer keeps from one step to the next, on one shard."""

import math
from dataclasses import dataclass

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
        if dtype in FLOAT_BYTES:
            head_bytes = self.head_size * FLOAT_BYTES[dtype]
        else:
            head_bytes = self.head_size * (2 if dtype == "int16" else 1) + _FP32_BYTES
        return 2 * self.kv_heads * head_bytes


@dataclass(frozen=True, slots=True)
class StateSpec:
    """A recurrent layer's state: fp32 tensors whose size does not grow with the sequence."""

    shapes: tuple[tuple[int, ...], ...]  # for one sequence

    @property
    def nbytes(self) -> int:
        return _FP32_BYTES * sum(map(math.prod, self.shapes))


CacheSpec = KvCacheSpec | StateSpec
