"""Multi-head latent attention (MLA), over a paged cache of latents."""

from torch import Tensor

from tgi_py.kernels.latent import LatentParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layers.latent_attention import LatentAttentionLayout


class LatentSelfAttention:
    """Attention with key = key_up(latent)|rotary key and value = value_up(latent), for each head.

    No key or value is ever made. `key_up` moves to the query's side of the product, and `value_up`
    outside the weighted sum, so attention reads the latents themselves.
    """

    def __init__(self, layout: LatentAttentionLayout, weights: LoadedWeights, layer: int) -> None:
        spec, heads = layout.spec, len(layout.heads)
        self.layer, self.rope = layer, spec.rope
        self.down_proj = weights.linear(layout.down)
        self.q_norm = weights.optional_norm(layout.q_norm)
        self.q_up_proj = weights.linear(layout.q_up) if layout.q_up else None
        self.latent_norm = weights.norm(layout.latent_norm)
        self.key_up, self.value_up = weights.matrix(layout.key_up), weights.matrix(layout.value_up)
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.params = LatentParams(
            heads, spec.latent_size, spec.rotary_size, spec.scale, spec.paired_rope
        )
        self._down_widths = [part.width for part in layout.down.parts]
        self._query_widths = [heads * spec.plain_size, heads * spec.rotary_size]
        self.scratch: tuple[Scratch, ...] = (
            Scratch("qkv", layout.down.outputs),
            Scratch("queries", layout.q_up.outputs if layout.q_up else 0),
            Scratch("latent_queries", heads * spec.latent_size),
            Scratch("latent_attended", heads * spec.latent_size),
            Scratch("attended", heads * spec.value_size),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops = step.ops
        cache, batch = step.kv(self.layer)
        q_latent, latent_attended, attended = step.scratch(self.scratch[2:])

        q_plain, q_rotary = self.store(step, x)
        ops.head_linear(q_plain, self.key_up, q_latent)
        ops.latent_attend(q_latent, q_rotary, self.params, cache, batch, latent_attended)
        ops.head_linear(latent_attended, self.value_up, attended)
        self.out_proj(ops, batch, attended, out)

    def store(self, step: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
        """Projects, and caches the latent and the rotary key. Returns the two parts of Q."""
        ops, params = step.ops, self.params
        cache, batch = step.kv(self.layer)
        down, queries = step.scratch(self.scratch[:2])
        q, kv = down.split(self._down_widths, dim=1)
        latent = kv[:, : params.latent_size]

        self.down_proj(ops, batch, x, down)
        if self.q_norm and self.q_up_proj:
            ops.norm(q, self.q_norm, q)
            self.q_up_proj(ops, batch, q, queries)
            q = queries
        q_plain, q_rotary = q.split(self._query_widths, dim=1)
        ops.norm(latent, self.latent_norm, latent)
        ops.latent_store(q_rotary, kv, params, step.angles[self.rope], cache, batch)
        return q_plain, q_rotary
