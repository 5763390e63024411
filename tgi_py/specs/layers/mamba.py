"""Mamba: the state-space mixer whose every channel has a time step and decays of its own."""

from dataclasses import dataclass, replace

from tgi_py.specs.caches import StateSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.layers.recurrence import ConvLayout, selective_scan_shapes, shifted
from tgi_py.specs.pieces import Parameter
from tgi_py.specs.projection import Projection, Role


class Mamba(Sublayer, frozen=True, kw_only=True):
    """One layer's Mamba mixer."""

    width: int  # the channels
    state_size: int
    step_rank: int  # of the two projections that give the time step
    taps: int  # of the convolution
    conv_bias: bool = True
    bias: bool = False  # of the projections in and out
    selection_eps: float | None = None  # Falcon Mamba's: the step, B and C pass weightless norms
    module: str = "mixer"

    def layout(self, site: LayerSite) -> "MambaLayout":
        """Splits it by channel. The step, B and C are sums over all of them."""
        site = replace(site, prefix=f"{site.prefix}{self.module}.")
        width, rank, local = self.width, self.step_rank, site.split.inner(self.width)
        zx = site.part("in_proj", 2 * width, shifted(local, width), local)
        selected = rank + 2 * self.state_size
        selection = site.row_parallel(site.part("x_proj", selected, range(selected)), width, local)
        step = site.part("dt_proj", width, local)
        out = site.part("out_proj", site.hidden, range(site.hidden))
        return MambaLayout(
            self,
            zx=site.column_parallel([zx], self.bias),
            conv=ConvLayout.of(site, "conv1d", width, self.taps, self.conv_bias, local),
            selection=replace(selection, role=Role.SMALL),
            step=Projection((step,), rank, range(rank), bias=True, role=Role.SMALL),
            a_log=site.parameter("A_log", width, self.state_size, rows=(local,)),
            skip=site.parameter("D", width, rows=(local,)),
            out=site.row_parallel(out, width, local, self.bias),
        )


@dataclass(frozen=True, slots=True)
class MambaLayout(SublayerLayout):
    """The weights of one shard's channels of a Mamba mixer."""

    spec: Mamba
    zx: Projection
    conv: ConvLayout
    selection: Projection  # to the low-rank step | B | C
    step: Projection
    a_log: Parameter
    skip: Parameter
    out: Projection

    @property
    def cache(self) -> StateSpec:
        shapes = selective_scan_shapes(self.conv.channels, self.spec.state_size)
        return StateSpec((self.conv.state_shape, *shapes))
