"""The gated short convolution: LFM2's mixer."""

from dataclasses import dataclass, replace

from tgi_py.specs.caches import StateSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.layers.recurrence import ConvLayout, shifted
from tgi_py.specs.projection import Projection


class ShortConv(Sublayer, frozen=True, kw_only=True):
    """One layer's short convolution, which has a channel for each of the hidden size."""

    taps: int
    bias: bool = False  # of the convolution and both projections
    module: str = "conv"

    def layout(self, site: LayerSite) -> "ShortConvLayout":
        """Splits it by channel."""
        site = replace(site, prefix=f"{site.prefix}{self.module}.")
        width, local = site.hidden, site.split.inner(site.hidden)
        bcx = site.part("in_proj", 3 * width, *(shifted(local, i * width) for i in range(3)))
        out = site.part("out_proj", width, range(width))
        return ShortConvLayout(
            bcx=site.column_parallel([bcx], self.bias),
            conv=ConvLayout.of(site, "conv", width, self.taps, self.bias, local),
            out=site.row_parallel(out, width, local, self.bias),
        )


@dataclass(frozen=True, slots=True)
class ShortConvLayout(SublayerLayout):
    """The weights of one shard's channels of a short convolution."""

    bcx: Projection
    conv: ConvLayout
    out: Projection

    @property
    def cache(self) -> StateSpec:
        return StateSpec((self.conv.state_shape,))
