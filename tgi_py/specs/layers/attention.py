"""Softmax attention: multi-head, grouped-query or multi-query."""

from dataclasses import dataclass

from tgi_py.specs.caches import KvCacheSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout, head_rows
from tgi_py.specs.pieces import NormSource
from tgi_py.specs.positions import Rope
from tgi_py.specs.projection import Part, Projection


class Attention(Sublayer, frozen=True, kw_only=True):
    """One layer's attention. Defaults are Llama's."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    window: int | None = None  # of sliding-window attention
    cap: float | None = None  # soft cap of the scores
    clip: float | None = None  # Q, K and V are clamped to this magnitude

    rope: Rope | None = None
    paired_rope: bool = False  # GPT-J style: rotates (2i, 2i + 1), not (i, i + half)
    slopes: tuple[float, ...] | None = None  # ALiBi's

    # Three modules, or one fused module.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    interleaved: bool = False  # a fused QKV has each KV group's Q, K and V together, not Q|K|V
    qkv_bias: bool = False
    # Each head of `q_proj` is a query and then a gate, whose sigmoid multiplies the head's output.
    output_gate: bool = False
    qk_norms: tuple[str, str] | None = None
    qk_norm_per_head: bool = False  # each head has weights of its own
    out: str = "self_attn.o_proj"
    out_bias: bool = False

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    def layout(self, site: LayerSite) -> "AttentionLayout":
        """Splits it by head."""
        heads, kv_heads = site.split.heads(self.heads, self.kv_heads, self.head_size)
        out = site.part(self.out, site.hidden, range(site.hidden))
        return AttentionLayout(
            self,
            heads,
            kv_heads,
            qkv=site.column_parallel(self._qkv_parts(site, heads, kv_heads), self.qkv_bias),
            qk_norms=self._qk_norms(site, heads, kv_heads),
            out=site.row_parallel(
                out, self.heads * self.head_size, head_rows(heads, self.head_size), self.out_bias
            ),
        )

    def _qkv_parts(self, site: LayerSite, heads: range, kv_heads: range) -> list[Part]:
        """This shard's rows of any gate, Q, K and V in that order, from their modules or one."""
        size = self.head_size
        if len(self.qkv) > 1:
            kv_rows = head_rows(kv_heads, size)
            kv = (site.part(name, self.kv_heads * size, kv_rows) for name in self.qkv[1:])
            return [self._q_part(site, heads), *kv]
        # `order` lists this shard's heads by their positions in the fused module.
        if self.interleaved:
            group = self.heads // self.kv_heads
            order = [head + 2 * (head // group) for head in heads]
            order += [head * (group + 2) + group + kv for kv in (0, 1) for head in kv_heads]
        else:
            order = [*heads]
            order += [self.heads + kv * self.kv_heads + head for kv in (0, 1) for head in kv_heads]
        rows = (head_rows(range(i, i + 1), size) for i in order)
        return [site.part(self.qkv[0], (self.heads + 2 * self.kv_heads) * size, *rows)]

    def _q_part(self, site: LayerSite, heads: range) -> Part:
        size = self.head_size
        if not self.output_gate:
            return site.part(self.qkv[0], self.heads * size, head_rows(heads, size))
        order = [2 * head + is_gate for is_gate in (1, 0) for head in heads]
        rows = (head_rows(range(i, i + 1), size) for i in order)
        return site.part(self.qkv[0], 2 * self.heads * size, *rows)

    def _qk_norms(self, site: LayerSite, heads: range, kv_heads: range) -> tuple[NormSource, ...]:
        if self.qk_norms is None:
            return ()
        q, k = self.qk_norms
        if self.qk_norm_per_head:
            return (
                site.norm(q, self.heads, self.head_size, rows=heads),
                site.norm(k, self.kv_heads, self.head_size, rows=kv_heads),
            )
        return site.norm(q, self.head_size), site.norm(k, self.head_size)


@dataclass(frozen=True, slots=True)
class AttentionLayout(SublayerLayout):
    """The weights of one shard's attention heads."""

    spec: Attention
    heads: range
    kv_heads: range
    qkv: Projection
    qk_norms: tuple[NormSource, ...]  # Q's and K's, or empty
    out: Projection

    @property
    def cache(self) -> KvCacheSpec:
        return KvCacheSpec(len(self.kv_heads), self.spec.head_size, self.spec.window)
