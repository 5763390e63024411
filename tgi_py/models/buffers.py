"""The static buffers that every step writes into."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from tgi_py.kernels.ops import Ops
from tgi_py.specs.layout import Layout, MlpLayout, MoELayout
from tgi_py.specs.spec import DecoderSpec, Experts, Wiring


@dataclass(frozen=True, slots=True)
class Buffers:
    """Each has a row for each token. One that the model has no use for has no columns."""

    ids: Tensor
    embedded: Tensor  # before its projection to the hidden size
    residual: Tensor
    normed: Tensor  # a branch's input
    out: Tensor  # a branch's output
    side: Tensor  # that of a second branch, which runs beside it
    qkv: Tensor
    attended: Tensor
    up: Tensor  # this and `inner` fit the widest dense MLP
    inner: Tensor
    scores: Tensor  # the router's
    experts: Tensor
    weights: Tensor
    expert_up: Tensor  # these three hold a token's chosen experts side by side
    expert_inner: Tensor
    expert_out: Tensor
    shared_gate: Tensor

    def first(self, tokens: int) -> "Buffers":
        return Buffers(*(getattr(self, field.name)[:tokens] for field in fields(self)))


def allocate(spec: DecoderSpec, layout: Layout, ops: Ops, tokens: int) -> Buffers:
    def new(width: int, dtype: torch.dtype = ops.dtype) -> Tensor:
        return torch.empty(tokens, width, dtype=dtype, device=ops.device)

    mlps = [block.mlp for block in layout.layers]
    mixtures = [mlp for mlp in mlps if isinstance(mlp, MoELayout)]
    dense = [mlp for mlp in mlps if isinstance(mlp, MlpLayout)]
    dense += [mixture.shared for mixture in mixtures if mixture.shared]
    inner = max((len(mlp.down.columns) for mlp in dense), default=0)
    routed = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, Experts)]
    count, chosen = (routed[0].count, routed[0].chosen) if routed else (0, 0)
    expert_inner = chosen * len(mixtures[0].down.experts[0].columns) if mixtures else 0
    fan = 2 if spec.gated else 1

    residual = new(spec.hidden)
    normed_residual = spec.wiring in (Wiring.NORMED_RESIDUAL, Wiring.POST_NORM)
    parallel = spec.wiring in (Wiring.PARALLEL, Wiring.PARALLEL_TWO_NORMS)
    return Buffers(
        ids=new(1, torch.int32).view(-1),
        embedded=new(spec.embedding_width or 0),
        residual=residual,
        normed=residual if normed_residual else new(spec.hidden),
        out=new(spec.hidden),
        side=new(spec.hidden if parallel else 0),
        qkv=new(layout.layers[0].qkv.outputs),
        attended=new(len(layout.heads) * spec.head_size),
        up=new(fan * inner),
        inner=new(inner),
        scores=new(count, torch.float32),
        experts=new(chosen, torch.int32),
        weights=new(chosen, torch.float32),
        expert_up=new(fan * expert_inner),
        expert_inner=new(expert_inner),
        expert_out=new(chosen * spec.hidden),
        shared_gate=new(1 if mixtures else 0, torch.float32),
    )
