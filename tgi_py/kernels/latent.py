"""The ops of latent attention (MLA), in the form that never expands a cached latent.

The projection from a latent to a head's key is applied to the query instead, and that to its value
is applied to the result. Both are `head_linear`. What is left is multi-query attention.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tgi_py.kernels.batch import Batch

if TYPE_CHECKING:
    from tgi_py.kernels.ops import KvCache, Matrix


@dataclass(frozen=True, slots=True)
class LatentParams:
    """The constants of one layer's latent attention on this shard.

    A token caches a latent and a rotary key. Together they are every head's key, and the latent
    alone is every head's value.
    """

    heads: int
    latent_size: int  # even
    rotary_size: int  # even
    scale: float
    paired: bool = False  # RoPE rotates (2i, 2i + 1), rather than (i, i + half)


class LatentOps(ABC):
    """The part of `Ops` that latent attention needs."""

    @abstractmethod
    def new_latent_cache(self, blocks: int, latent_size: int, rotary_size: int) -> "KvCache":
        """Uninitialised. An integer or 8-bit one has a scale for each latent and each key."""

    @abstractmethod
    def pack_heads(self, weights: Tensor) -> "Matrix":
        """Packs dense [heads, outputs, inputs], for `head_linear`."""

    @abstractmethod
    def head_linear(self, x: Tensor, stack: Any, out: Tensor) -> None:
        """Multiplies each head of x [tokens, heads * inputs] by its own matrix."""

    @abstractmethod
    def latent_store(
        self,
        q_rotary: Tensor,
        kv: Tensor,
        latent: LatentParams,
        angles: Tensor,
        cache: Any,
        batch: Batch,
    ) -> None:
        """Rotates each head of `q_rotary` in place, and stores kv with its key rotated.

        kv is latent|rotary key, and is undefined afterwards.
        """

    @abstractmethod
    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        latent: LatentParams,
        cache: Any,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """Causal attention whose scores are scale * (q_latent . latent + q_rotary . key).

        `q_latent` and `out` are [tokens, heads * latent size]. A padding token's is undefined.
        """
