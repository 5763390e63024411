"""Mamba-2: the state-space mixer of Nemotron-H, Granite 4 and Codestral Mamba."""

import math
from dataclasses import dataclass, replace

from tgi_py.specs.caches import StateSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout, head_rows
from tgi_py.specs.layers.recurrence import ConvLayout, linear_attention_shapes, shifted
from tgi_py.specs.pieces import Parameter
from tgi_py.specs.projection import Projection


class Mamba2(Sublayer, frozen=True, kw_only=True):
    """One layer's Mamba-2 mixer. The heads of a group share B, C and the gated norm."""

    heads: int
    groups: int
    head_size: int
    state_size: int
    taps: int  # of the convolution
    conv_bias: bool = True
    bias: bool = False  # of both projections
    step_limits: tuple[float, float] = (0.0, math.inf)  # the time step is clamped to these
    module: str = "mixer"

    def layout(self, site: LayerSite) -> "Mamba2Layout":
        """Splits it by group.

        The norm needs a whole group. So shards that share one each compute all of it, and divide
        only the projection out.
        """
        site = replace(site, prefix=f"{site.prefix}{self.module}.")
        own_heads, groups = site.split.heads(self.heads, self.groups, self.head_size)
        heads = head_rows(groups, self.heads // self.groups)
        inner, state_width = self.heads * self.head_size, self.groups * self.state_size
        x, b = head_rows(heads, self.head_size), head_rows(groups, self.state_size)
        channels = inner + 2 * state_width
        xbc = x, shifted(b, inner), shifted(b, inner + state_width)
        rows = x, *(shifted(each, inner) for each in xbc), shifted(heads, inner + channels)
        zxbcdt = site.part("in_proj", inner + channels + self.heads, *rows)
        out = site.part("out_proj", site.hidden, range(site.hidden))
        return Mamba2Layout(
            self,
            heads,
            groups,
            zxbcdt=site.column_parallel([zxbcdt], self.bias),
            conv=ConvLayout.of(site, "conv1d", channels, self.taps, self.conv_bias, *xbc),
            a_log=site.parameter("A_log", self.heads, rows=(heads,)),
            dt_bias=site.parameter("dt_bias", self.heads, rows=(heads,)),
            skip=site.parameter("D", self.heads, rows=(heads,)),
            norm=site.parameter("norm.weight", inner, rows=(x,)),
            eps=site.eps,
            out=site.row_parallel(out, inner, head_rows(own_heads, self.head_size), self.bias),
        )


@dataclass(frozen=True, slots=True)
class Mamba2Layout(SublayerLayout):
    """The weights of one shard's groups of a Mamba-2 mixer."""

    spec: Mamba2
    heads: range
    groups: range
    zxbcdt: Projection
    conv: ConvLayout
    a_log: Parameter
    dt_bias: Parameter
    skip: Parameter
    norm: Parameter
    eps: float
    out: Projection

    @property
    def cache(self) -> StateSpec:
        shapes = linear_attention_shapes(len(self.heads), self.spec.state_size, self.spec.head_size)
        return StateSpec((self.conv.state_shape, *shapes))
