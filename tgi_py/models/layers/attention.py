"""Self-attention over the paged KV cache: multi-head, grouped-query or multi-query."""

import torch
from torch import Tensor

from tgi_py.kernels.operands import AttentionParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.qkv_norms import qkv_norms
from tgi_py.specs.layers.attention import AttentionLayout


class SelfAttention:
    """softmax(scale * rope(Q) @ rope(K).T) @ V for this shard's heads, then the projection out."""

    def __init__(self, layout: AttentionLayout, weights: LoadedWeights, layer: int) -> None:
        spec, heads = layout.spec, layout.heads
        slopes = spec.slopes and spec.slopes[heads.start : heads.stop]
        self.cache_layer = layer if spec.kv_source is None else spec.kv_source
        self.rope = spec.rope
        self.qkv_proj = weights.linear(layout.qkv)  # column-parallel: split by head
        self.gate_size = len(heads) * spec.head_size if spec.output_gate else 0
        self.norms = qkv_norms(layout, weights)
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
            chunked=spec.chunked,
            sinks=weights.parameter(layout.sinks) if layout.sinks else None,
            query_scaling=spec.query_scaling,
            sees_ahead=spec.sees_ahead,
        )
        self._own = (
            Scratch("qkv", layout.qkv.outputs),
            Scratch("attended", len(heads) * spec.head_size),
        )
        self.scratch: tuple[Scratch, ...] = (
            *self._own,
            *(self.norms.scratch if self.norms else ()),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops = step.ops
        cache, batch = step.kv(self.cache_layer)
        _, attended = step.scratch(self._own)

        gate, q = self.store(step, x)
        ops.attend(q, self.params, cache, batch, attended)
        if self.gate_size:
            ops.sigmoid_gate(gate, attended)
        self.out_proj(ops, batch, attended, out)

    def store(self, step: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
        """Projects and rotates, and caches K and V. Returns the gate and Q."""
        ops, params = step.ops, self.params
        cache, batch = step.kv(self.cache_layer)
        projected, _ = step.scratch(self._own)
        gate, qkv = projected[:, : self.gate_size], projected[:, self.gate_size :]

        self.qkv_proj(ops, batch, x, projected)
        if self.norms:
            self.norms(step, qkv)
        ops.rope_store(qkv, params, step.angles[self.rope] if self.rope else None, cache, batch)
        return gate, qkv[:, : params.heads * params.head_size]
