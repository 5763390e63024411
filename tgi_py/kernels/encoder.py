"""The ops of encoders and vision towers: bidirectional attention with no cache, and pooling."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Segments:
    """Runs of tokens that attend only to themselves: texts, images, or an image's windows.

    They lie end to end from token 0, and may be empty. Tokens after the last are padding.
    """

    starts: Tensor  # int32 [segments + 1] on the device, as flash-attention's `cu_seqlens`
    longest: int  # no segment has more tokens. It sizes a GPU's grid; the CPU does not read it


@dataclass(frozen=True, slots=True)
class BidirectionalParams:
    """The constants of one layer's bidirectional attention on this shard.

    Consecutive query heads share a KV head.
    """

    heads: int
    kv_heads: int  # divides `heads`
    head_size: int
    scale: float
    radius: int | None = None  # a token sees this many on each side of it
    cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    # fp32 [heads, 2 * reach + 1]. Column reach + clamp(key - query, ±reach) is added to a score.
    distance_bias: Tensor | None = None


class EncoderOps(ABC):
    """The part of `Ops` that encoders need."""

    @abstractmethod
    def rope(self, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
        """Rotates the first 2n dimensions of each head of x [tokens, heads * head size] in place.

        `angles` is fp32 cos|sin [tokens, 2n], so a pair may follow any axis of an image. Pair i is
        dimension d = i + i // stride * stride, and d + stride. A `stride` of n pairs the two
        halves, as Llama does, and 1 pairs neighbours.
        """

    @abstractmethod
    def bidirectional_attend(
        self,
        qkv: Tensor,
        attention: BidirectionalParams,
        segments: Segments,
        out: Tensor,
        first: int = 0,
    ) -> None:
        """Each token of Q|K|V attends to its own segment. A padding token's output is undefined.

        Only the tokens [first, first + len(out)) are computed, so a segment can be done in parts.
        """

    @abstractmethod
    def pool(self, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
        """out[i] = the mean, or the maximum, of x[spans[i, 0] : spans[i, 1]]; 0 if that is empty.

        `out` may be fp32, whatever `dtype` is.
        """
