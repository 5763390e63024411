"""The mixture-of-experts (MoE) feed-forward layer."""

import torch
from torch import Tensor

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.mlp import DenseMlp
from tgi_py.specs.layers.moe import MoELayout


class MixtureOfExperts:
    """The sum of weight * expert(x) over each token's top-k experts, plus any shared expert.

    Under tensor parallelism every shard routes alike, and holds a slice of every expert.
    """

    def __init__(self, layout: MoELayout, weights: LoadedWeights, layer: int) -> None:
        spec, top_k = layout.spec, layout.spec.chosen
        self.router = weights.linear(layout.router)
        self.renormalize = spec.renormalize
        self.up_proj = weights.matrix(layout.up)  # every expert's gate|up
        self.activation = spec.expert.activation
        self.down_proj = weights.matrix(layout.down)
        self.shared = DenseMlp(layout.shared, weights, layer) if layout.shared else None
        self.shared_gate = weights.linear(layout.shared_gate) if layout.shared_gate else None

        up, down = layout.up.experts[0], layout.down.experts[0]
        self._routing = (
            Scratch("router_logits", spec.count, torch.float32),
            Scratch("topk_ids", top_k, torch.int32),
            Scratch("topk_weights", top_k, torch.float32),
            Scratch("shared_gate", 1, torch.float32),
        )
        self._experts = (  # a token's top-k experts lie side by side
            Scratch("expert_up", top_k * up.outputs),
            Scratch("expert_inner", top_k * len(down.columns)),
            Scratch("expert_out", top_k * down.outputs),
        )
        self.scratch = (
            *self._routing,
            *self._experts,
            *(self.shared.scratch if self.shared else ()),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch = step.ops, step.batch
        router_logits, topk_ids, topk_weights, gate = step.scratch(self._routing)
        rows = topk_ids.numel()  # tokens * k
        up, inner, expert_out = (each.view(rows, -1) for each in step.scratch(self._experts))

        self.router(ops, batch, x, router_logits)
        ops.route(router_logits, self.renormalize, topk_ids, topk_weights)
        ops.expert_linear(x, self.up_proj, topk_ids, up)
        ops.activate(up, self.activation, inner)
        ops.expert_linear(inner, self.down_proj, topk_ids, expert_out)
        ops.moe_combine(expert_out, topk_weights, out)

        if self.shared and self.shared_gate:  # out += sigmoid(gate(x)) * mlp(x)
            shared_out = expert_out[: len(x)]  # free again after `moe_combine`
            self.shared(step, x, shared_out)
            self.shared_gate(ops, batch, x, gate)
            ops.add_gated(shared_out, gate, out)
