"""The mixture-of-experts (MoE) feed-forward."""

from dataclasses import dataclass, replace

from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.layers.mlp import Mlp, MlpLayout
from tgi_py.specs.pieces import ExpertStack, NormSource, Parameter
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.routing import Routing


@dataclass(frozen=True, slots=True)
class LatentExperts:
    """Projections around routed experts that work in fewer dimensions than the hidden size."""

    width: int
    project_in: str
    project_out: str
    bias: bool = False


@dataclass(frozen=True, slots=True)
class BranchNorms:
    """Gemma 4's norms, which make separate branches of the routed experts and the shared one.

    The router and the routed experts read the residual stream, each through a norm of its own.
    """

    router_scale: str = "router.scale"  # the router reads rms(residual) * this / sqrt(hidden)
    experts_in: str = "pre_feedforward_layernorm_2"
    experts_out: str = "post_feedforward_layernorm_2"
    shared_out: str = "post_feedforward_layernorm_1"


class MoE(Sublayer, frozen=True, kw_only=True):
    """One layer's experts, and how tokens are routed to them.

    A family names its experts as they are usually published. `specs.expert_names` finds them in a
    checkpoint that stores them another way.
    """

    count: int
    chosen: int  # experts per token: the router's top-k
    expert: Mlp
    router: str = "mlp.gate"
    router_bias: bool = False  # added to the logits
    routing: Routing = Routing()
    selection_bias: str | None = None  # a tensor that moves the choice, but not the weights
    expert_scales: str | None = None  # a tensor that multiplies each expert's weight
    weigh_inputs: bool = False  # a weight multiplies the expert's input, not its output
    latent: LatentExperts | None = None
    shared: Mlp | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # the sigmoid of this projection scales it
    branch_norms: BranchNorms | None = None  # only with a shared expert

    def routed(self, **changes: object) -> "MoE":
        """A copy whose `routing` has these fields."""
        return self.replace(routing=replace(self.routing, **changes))  # type: ignore[arg-type]

    def layout(self, site: LayerSite) -> "MoELayout":
        """Every shard has the whole router, and a slice of every expert."""
        assert not (self.weigh_inputs and self.expert.bias)

        def per_expert(name: str | None) -> Parameter | None:
            return site.parameter(name, self.count) if name else None

        inner = replace(site, hidden=self.latent.width) if self.latent else site
        experts = [self.expert.layout(inner, (i, self.count)) for i in range(self.count)]
        router = site.replicated(self.router, self.count, site.hidden, Role.SMALL)
        gate = self.shared and self.shared_gate
        return MoELayout(
            self,
            rank=site.split.rank,
            router=replace(router, bias=self.router_bias),
            selection_bias=per_expert(self.selection_bias),
            expert_scales=per_expert(self.expert_scales),
            up=ExpertStack(tuple(expert.up for expert in experts)),
            down=ExpertStack(tuple(expert.down for expert in experts)),
            latent=_latent_layout(self.latent, site) if self.latent else None,
            shared=self.shared.layout(site) if self.shared else None,
            shared_gate=site.replicated(gate, 1, site.hidden, Role.SMALL) if gate else None,
            branch_norms=_norms_layout(self.branch_norms, site) if self.branch_norms else None,
        )


@dataclass(frozen=True, slots=True)
class BranchNormsLayout:
    """The weights of `BranchNorms`."""

    router_scale: Parameter
    experts_in: NormSource
    experts_out: NormSource
    shared_out: NormSource


@dataclass(frozen=True, slots=True)
class MoELayout(SublayerLayout):
    """The weights of one shard's slice of a mixture of experts."""

    spec: MoE
    rank: int
    router: Projection
    selection_bias: Parameter | None
    expert_scales: Parameter | None
    up: ExpertStack
    down: ExpertStack
    latent: tuple[Projection, Projection] | None  # in, whole; and out, row-parallel
    shared: MlpLayout | None
    shared_gate: Projection | None
    branch_norms: BranchNormsLayout | None


def _latent_layout(latent: LatentExperts, site: LayerSite) -> tuple[Projection, Projection]:
    project_in = site.replicated(latent.project_in, latent.width, site.hidden, Role.BODY)
    out = site.part(latent.project_out, site.hidden, range(site.hidden))
    return (
        replace(project_in, bias=latent.bias),
        site.row_parallel(out, latent.width, site.split.inner(latent.width), latent.bias),
    )


def _norms_layout(names: BranchNorms, site: LayerSite) -> BranchNormsLayout:
    norms = map(site.norm, (names.experts_in, names.experts_out, names.shared_out))
    return BranchNormsLayout(site.parameter(names.router_scale, site.hidden), *norms)
