"""The static buffers that every step writes into."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from tgi_py.kernels.ops import Ops
from tgi_py.specs.layout import Layout, MlpLayout, MoELayout
from tgi_py.specs.spec import DecoderSpec, Experts, Wiring


@dataclass(frozen=True, slots=True)
class Buffers:
    """The activations of one forward pass, each [tokens, width].

    They are allocated once, for the largest step, so that recorded steps keep valid addresses. A
    buffer that the model does not use has no columns.
    """

    ids: Tensor
    embedded: Tensor  # the embedding, if it must be projected to the hidden size
    residual: Tensor
    normed: Tensor  # the input of a branch, that is, of attention or the MLP
    out: Tensor  # a branch's output
    parallel_out: Tensor  # the MLP's output, where it runs in parallel with attention
    qkv: Tensor
    attended: Tensor  # attention's output, before its projection
    up: Tensor  # this and `inner` fit the widest dense MLP
    inner: Tensor
    router_logits: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    expert_up: Tensor  # these three hold a token's top-k experts side by side
    expert_inner: Tensor
    expert_out: Tensor
    shared_gate: Tensor

    def for_tokens(self, tokens: int) -> "Buffers":
        """Views of the first `tokens` rows of every buffer."""
        return Buffers(*(getattr(self, field.name)[:tokens] for field in fields(self)))


def allocate(spec: DecoderSpec, layout: Layout, ops: Ops, tokens: int) -> Buffers:
    """Buffers for steps of up to `tokens` tokens on this shard."""

    def empty(width: int, dtype: torch.dtype = ops.dtype) -> Tensor:
        return torch.empty(tokens, width, dtype=dtype, device=ops.device)

    mlps = [block.mlp for block in layout.layers]
    moes = [mlp for mlp in mlps if isinstance(mlp, MoELayout)]
    dense = [mlp for mlp in mlps if isinstance(mlp, MlpLayout)]
    dense += [moe.shared for moe in moes if moe.shared]
    inner = max((len(mlp.down.columns) for mlp in dense), default=0)
    moe_specs = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, Experts)]
    num_experts, top_k = (moe_specs[0].count, moe_specs[0].chosen) if moe_specs else (0, 0)
    expert_inner = top_k * len(moes[0].down.experts[0].columns) if moes else 0
    up_factor = 2 if spec.gated else 1

    residual = empty(spec.hidden)
    normed_residual = spec.wiring in (Wiring.NORMED_RESIDUAL, Wiring.POST_NORM)
    parallel = spec.wiring in (Wiring.PARALLEL, Wiring.PARALLEL_TWO_NORMS)
    return Buffers(
        ids=empty(1, torch.int32).view(-1),
        embedded=empty(spec.embedding_width or 0),
        residual=residual,
        normed=residual if normed_residual else empty(spec.hidden),
        out=empty(spec.hidden),
        parallel_out=empty(spec.hidden if parallel else 0),
        qkv=empty(layout.layers[0].qkv.outputs),
        attended=empty(len(layout.heads) * spec.head_size),
        up=empty(up_factor * inner),
        inner=empty(inner),
        router_logits=empty(num_experts, torch.float32),
        topk_ids=empty(top_k, torch.int32),
        topk_weights=empty(top_k, torch.float32),
        expert_up=empty(up_factor * expert_inner),
        expert_inner=empty(expert_inner),
        expert_out=empty(top_k * spec.hidden),
        shared_gate=empty(1 if moes else 0, torch.float32),
    )
