"""Self-attention over the paged KV cache: multi-head, grouped-query or multi-query."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.operands import AttentionParams, NormParams
from tgi_py.kernels.ops import KvCache
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.linear import Linear


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """softmax(scale * rope(Q) @ rope(K).T) @ V for this shard's heads, then the projection out."""

    qkv_proj: Linear  # column-parallel: split by head across shards
    qk_norms: tuple[NormParams, ...]  # Q's and K's, or empty
    params: AttentionParams
    rope_index: int | None  # into `ForwardContext.angles`; None for a layer without RoPE
    out_proj: Linear  # row-parallel, so its output is a partial sum

    def __call__(self, step: ForwardContext, cache: KvCache, x: Tensor, out: Tensor) -> None:
        """x, out: [tokens, hidden]. The decoder layer sums `out` across shards."""
        ops, batch, params = step.ops, step.batch, self.params
        q_size, kv_size = params.heads * params.head_size, params.kv_heads * params.head_size
        qkv = step.buffers.qkv  # [tokens, q_size + 2 * kv_size]
        q = qkv[:, :q_size]
        attended = step.buffers.attended  # [tokens, q_size]
        angles = None if self.rope_index is None else step.angles[self.rope_index]

        self.qkv_proj(ops, batch, x, qkv)
        if self.qk_norms:
            q_norm, k_norm = self.qk_norms
            ops.norm_heads(q, q_norm)
            ops.norm_heads(qkv[:, q_size : q_size + kv_size], k_norm)
        ops.rope_store(qkv, params, angles, cache, batch)  # rotates Q and K; caches K and V
        ops.attend(q, params, cache, batch, attended)
        self.out_proj(ops, batch, attended, out)
