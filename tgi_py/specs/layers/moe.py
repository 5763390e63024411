"""The mixture-of-experts (MoE) feed-forward."""

from dataclasses import dataclass

from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.layers.mlp import Mlp, MlpLayout
from tgi_py.specs.pieces import ExpertStack
from tgi_py.specs.projection import Projection, Role


class MoE(Sublayer, frozen=True, kw_only=True):
    """One layer's experts, and how tokens are routed to them."""

    count: int
    chosen: int  # experts per token: the router's top-k
    expert: Mlp
    router: str = "mlp.gate"
    renormalize: bool = True  # the chosen experts' weights sum to one
    shared: Mlp | None = None  # an expert that every token goes through
    shared_gate: str = "mlp.shared_expert_gate"

    def layout(self, site: LayerSite) -> "MoELayout":
        """Every shard has the whole router, and a slice of every expert."""
        experts = [self.expert.layout(site, (i, self.count)) for i in range(self.count)]
        gate = site.replicated(self.shared_gate, 1, site.hidden, Role.SMALL)
        return MoELayout(
            self,
            router=site.replicated(self.router, self.count, site.hidden, Role.SMALL),
            up=ExpertStack(tuple(expert.up for expert in experts)),
            down=ExpertStack(tuple(expert.down for expert in experts)),
            shared=self.shared.layout(site) if self.shared else None,
            shared_gate=gate if self.shared else None,
        )


@dataclass(frozen=True, slots=True)
class MoELayout(SublayerLayout):
    """The weights of one shard's slice of a mixture of experts."""

    spec: MoE
    router: Projection
    up: ExpertStack
    down: ExpertStack
    shared: MlpLayout | None
    shared_gate: Projection | None
