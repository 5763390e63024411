"""The mixture-of-experts (MoE) feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.ops import Matrix
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.linear import Linear
from tgi_py.models.layers.mlp import Mlp
from tgi_py.specs.activation import Activation


@dataclass(frozen=True, slots=True)
class MoE:
    """The sum of weight * expert(x) over each token's top-k experts, plus any shared expert.

    Under tensor parallelism every shard routes alike, and holds a slice of every expert.
    """

    router: Linear
    renormalize: bool  # the top-k weights are scaled to sum to one
    up_proj: Matrix  # every expert's gate|up
    activation: Activation
    down_proj: Matrix  # every expert's down
    shared_expert: tuple[Mlp, Linear] | None  # an MLP that every token goes through, and its gate

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        """x, out: [tokens, hidden]. The decoder layer sums `out` across shards."""
        ops, batch, buffers = step.ops, step.batch, step.buffers
        router_logits = buffers.router_logits  # [tokens, experts]
        topk_ids, topk_weights = buffers.topk_ids, buffers.topk_weights  # [tokens, k]
        rows = topk_ids.numel()
        up = buffers.expert_up.view(rows, -1)  # [tokens * k, inner], or 2 * inner if gated
        inner = buffers.expert_inner.view(rows, -1)  # [tokens * k, inner]
        expert_out = buffers.expert_out.view(rows, -1)  # [tokens * k, hidden]

        self.router(ops, batch, x, router_logits)
        ops.route(router_logits, self.renormalize, topk_ids, topk_weights)
        ops.expert_linear(x, self.up_proj, topk_ids, up)
        ops.activate(up, self.activation, inner)
        ops.expert_linear(inner, self.down_proj, topk_ids, expert_out)
        ops.moe_combine(expert_out, topk_weights, out)

        if self.shared_expert:  # out += sigmoid(gate(x)) * mlp(x)
            mlp, gate = self.shared_expert
            shared_out = expert_out[: len(x)]  # free again after `moe_combine`
            mlp(step, x, shared_out)
            gate(ops, batch, x, buffers.shared_gate)
            ops.add_gated(shared_out, buffers.shared_gate, out)
