"""Self-attention over the paged KV cache: multi-head, grouped-query or multi-query."""

import torch
from torch import Tensor

from tgi_py.kernels.operands import AttentionParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layers.attention import AttentionLayout


class SelfAttention:
    """softmax(scale * rope(Q) @ rope(K).T) @ V for this shard's heads, then the projection out."""

    def __init__(self, layout: AttentionLayout, weights: LoadedWeights, layer: int) -> None:
        spec, heads = layout.spec, layout.heads
        slopes = spec.slopes and spec.slopes[heads.start : heads.stop]
        self.layer, self.rope = layer, spec.rope
        self.qkv_proj = weights.linear(layout.qkv)  # column-parallel: split by head
        self.gate_size = len(heads) * spec.head_size if spec.output_gate else 0
        self.qk_norms = tuple(map(weights.norm, layout.qk_norms))
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.params = AttentionParams(
            heads=len(heads),
            kv_heads=len(layout.kv_heads),
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.window,
            cap=spec.cap,
            slopes=torch.tensor(slopes, device=weights.device) if slopes else None,
            paired=spec.paired_rope,
            clip=spec.clip,
        )
        self.scratch: tuple[Scratch, ...] = (
            Scratch("qkv", layout.qkv.outputs),
            Scratch("attended", len(heads) * spec.head_size),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, params = step.ops, self.params
        cache, batch = step.kv(self.layer)
        q_size, kv_size = params.heads * params.head_size, params.kv_heads * params.head_size
        projected, attended = step.scratch(self.scratch)
        gate, qkv = projected[:, : self.gate_size], projected[:, self.gate_size :]
        q = qkv[:, :q_size]
        angles = step.angles[self.rope] if self.rope else None

        self.qkv_proj(ops, batch, x, projected)
        if self.qk_norms:
            q_norm, k_norm = self.qk_norms
            ops.norm_heads(q, q_norm)
            ops.norm_heads(qkv[:, q_size : q_size + kv_size], k_norm)
        ops.rope_store(qkv, params, angles, cache, batch)  # rotates Q and K; caches K and V
        ops.attend(q, params, cache, batch, attended)
        if self.gate_size:
            ops.sigmoid_gate(gate, attended)
        self.out_proj(ops, batch, attended, out)
