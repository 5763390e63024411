"""The attention of encoders and vision towers, which sees both ways and caches nothing."""

from dataclasses import dataclass, fields
from typing import Any

from msgspec import structs

from tgi_py.specs.layers.attention import Attention, AttentionLayout
from tgi_py.specs.layers.base import LayerSite
from tgi_py.specs.pieces import Parameter

ROWS = "rows"  # the segments that every step has: one for each row


@dataclass(frozen=True, slots=True)
class BucketedBias:
    """T5's and MPNet's bias of a score, by head and by the bucket of the signed distance."""

    tensor: str  # [buckets, heads], which all layers share
    buckets: int = 32
    max_distance: int = 128  # greater distances share the last bucket


class BidirectionalAttention(Attention, frozen=True, kw_only=True):
    """Attention within a segment: a text, an image, or a window of one.

    Of `Attention`'s traits it has the names, the biases, the norms, the soft cap and RoPE.
    """

    radius: int | None = None  # a token sees this many on each side of it
    segments: str = ROWS  # which of the step's divisions into segments it attends within
    rope_axes: int = 1  # the rotated dimensions form this many runs, each paired by its halves
    bucketed_bias: BucketedBias | None = None

    @classmethod
    def of(cls, causal: Attention, **changes: Any) -> "BidirectionalAttention":
        traits: dict[str, Any] = structs.asdict(causal) | {"window": None} | changes
        return cls(**traits)

    def layout(self, site: LayerSite) -> "BidirectionalLayout":
        causal, bias = super().layout(site), self.bucketed_bias
        table = None
        if bias:
            table = Parameter(site.model_prefix + bias.tensor, (bias.buckets, self.heads))
        return BidirectionalLayout(
            **{field.name: getattr(causal, field.name) for field in fields(causal)},
            bucketed_bias=table,
        )


@dataclass(frozen=True, slots=True)
class BidirectionalLayout(AttentionLayout):
    """The weights of one shard's heads."""

    spec: BidirectionalAttention
    bucketed_bias: Parameter | None

    @property
    def cache(self) -> None:
        return None
