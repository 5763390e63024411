"""The mixture-of-experts (MoE) feed-forward layer."""

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams, RouterParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights, SublayerModule
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.linear import output_slices
from tgi_py.models.layers.mlp import DenseMlp
from tgi_py.specs.layers.moe import MoELayout


def mixture_of_experts(layout: MoELayout, weights: LoadedWeights, layer: int) -> SublayerModule:
    return (NormedBranches if layout.branch_norms else MixtureOfExperts)(layout, weights, layer)


class RoutedExperts:
    """The sum of weight * expert(x) over each token's top-k experts.

    Under tensor parallelism every shard routes alike, and holds a slice of every expert.
    """

    def __init__(self, layout: MoELayout, weights: LoadedWeights) -> None:
        self.spec, top_k = layout.spec, layout.spec.chosen
        self.router = weights.linear(layout.router)
        per_expert = layout.selection_bias, layout.expert_scales
        self.router_params = RouterParams(
            self.spec.routing, *(weights.parameter(each) if each else None for each in per_expert)
        )
        self.up_proj = weights.matrix(layout.up)  # every expert's gate|up
        self.down_proj = weights.matrix(layout.down)

        up, down = layout.up.experts[0], layout.down.experts[0]
        self._routing = (
            Scratch("router_logits", self.spec.count, torch.float32),
            Scratch("topk_ids", top_k, torch.int32),
            Scratch("topk_weights", top_k, torch.float32),
        )
        self._experts = (  # a token's top-k experts lie side by side
            Scratch("expert_up", top_k * up.outputs),
            Scratch("expert_inner", top_k * len(down.columns)),
            Scratch("expert_out", top_k * down.outputs),
        )
        self.scratch = (*self._routing, *self._experts)

    def __call__(self, step: ForwardContext, router_input: Tensor, x: Tensor, out: Tensor) -> None:
        """`out` is a partial sum, and may be `x`."""
        ops, expert = step.ops, self.spec.expert
        router_logits, topk_ids, topk_weights = step.scratch(self._routing)
        rows = topk_ids.numel()  # tokens * k
        up, inner, expert_out = (each.view(rows, -1) for each in step.scratch(self._experts))

        self.router(ops, step.batch, router_input, router_logits)
        ops.route(router_logits, self.router_params, topk_ids, topk_weights)
        groups = ops.group_by_expert(topk_ids, self.spec.count)
        for stack, columns in output_slices(self.up_proj, up):
            ops.expert_linear(x, stack, groups, columns)
        if self.spec.weigh_inputs:  # up(weight * x) = weight * up(x)
            ops.moe_combine(up, topk_weights.view(rows, 1), up)
        ops.activate(up, expert.activation, inner, expert.limit)
        ops.expert_linear(inner, self.down_proj, groups, expert_out)
        ops.moe_combine(expert_out, None if self.spec.weigh_inputs else topk_weights, out)


class MixtureOfExperts:
    """The routed experts, in a narrower latent if they have one, plus any shared expert."""

    def __init__(self, layout: MoELayout, weights: LoadedWeights, layer: int) -> None:
        self.experts = RoutedExperts(layout, weights)
        self.latent = tuple(map(weights.linear, layout.latent or ()))
        self.shared = DenseMlp(layout.shared, weights, layer) if layout.shared else None
        self.shared_gate = weights.linear(layout.shared_gate) if layout.shared_gate else None
        self._own = (
            Scratch("expert_latent", layout.latent[0].outputs if layout.latent else 0),
            Scratch("expert_out", layout.router.inputs),  # free once the experts are combined
            Scratch("shared_gate", 1, torch.float32),
        )
        self.scratch: tuple[Scratch, ...] = (
            *self._own,
            *self.experts.scratch,
            *(self.shared.scratch if self.shared else ()),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, batch = step.ops, step.batch
        latent, shared_out, gate = step.scratch(self._own)

        if self.latent:
            project_in, project_out = self.latent
            project_in(ops, batch, x, latent)
            self.experts(step, x, latent, latent)
            step.all_reduce(latent)
            columns = project_out.projection.columns
            project_out(ops, batch, latent[:, columns.start : columns.stop], out)
        else:
            self.experts(step, x, x, out)

        if self.shared:
            self.shared(step, x, shared_out)
            if self.shared_gate:
                self.shared_gate(ops, batch, x, gate)
                ops.add_gated(shared_out, gate, out)
            else:
                ops.add(shared_out, out)


class NormedBranches:
    """Gemma 4's: norm(mlp(x)) + norm(experts(norm(residual))), routed by the residual stream."""

    def __init__(self, layout: MoELayout, weights: LoadedWeights, layer: int) -> None:
        norms, hidden = layout.branch_norms, layout.router.inputs
        assert norms and layout.shared and not (layout.latent or layout.shared_gate)
        self.shared = DenseMlp(layout.shared, weights, layer)
        self.experts = RoutedExperts(layout, weights)
        self.experts_in = weights.norm(norms.experts_in)
        router_scale = weights.parameter(norms.router_scale) * hidden**-0.5
        self.router_norm = NormParams(router_scale, None, self.experts_in.eps)
        # After these two norms every shard has the whole result. The caller sums the shards, so
        # all but the first give zeros.
        self.shared_out, self.experts_out = (
            norm if layout.rank == 0 else NormParams(torch.zeros_like(norm.weight), None, norm.eps)
            for norm in map(weights.norm, (norms.shared_out, norms.experts_out))
        )
        self._own = Scratch("residual", hidden), Scratch("branches", 2 * hidden)
        self.scratch: tuple[Scratch, ...] = (
            *self._own,
            *self.shared.scratch,
            *self.experts.scratch,
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops = step.ops
        residual, branches = step.scratch(self._own)
        shared, routed = branches.chunk(2, dim=1)  # side by side, to share one all-reduce

        self.shared(step, x, shared)
        ops.norm(residual, self.router_norm, out)
        ops.norm(residual, self.experts_in, routed)
        self.experts(step, out, routed, routed)
        step.all_reduce(branches)
        ops.norm(shared, self.shared_out, out)
        ops.norm(routed, self.experts_out, routed)
        ops.add(routed, out)
