"""Softmax attention: multi-head, grouped-query or multi-query."""

from dataclasses import dataclass

from tgi_py.specs.caches import KvCacheSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout, head_rows
from tgi_py.specs.pieces import NormSource, Parameter
from tgi_py.specs.positions import QueryScaling, Rope
from tgi_py.specs.projection import Part, Projection


class Attention(Sublayer, frozen=True, kw_only=True):
    """One layer's attention. Defaults are Llama's."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    window: int | None = None  # of sliding-window attention
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size
    sees_ahead: bool = False  # within an image, or all that `VisionSpec.span_attention` says
    cap: float | None = None  # soft cap of the scores
    sinks: str | None = None  # a tensor with one more score for each head, which has no value
    kv_source: int | None = None  # an earlier layer whose cache it reads: it has no K or V
    clip: float | None = None  # Q, K and V are clamped to this magnitude

    rope: Rope | None = None
    paired_rope: bool = False  # GPT-J style: rotates (2i, 2i + 1), not (i, i + half)
    slopes: tuple[float, ...] | None = None  # ALiBi's
    query_scaling: QueryScaling | None = None

    # Three modules, of which K and V may name the same one; or Q and K|V; or one fused module.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    interleaved: bool = False  # a fused QKV has each KV group's Q, K and V together, not Q|K|V
    qkv_bias: bool = False
    # Each head of `q_proj` is a query and then a gate, whose sigmoid multiplies the head's output.
    output_gate: bool = False
    qk_norms: tuple[str, str] | None = None
    qk_norm_per_head: bool = False  # each head has weights of its own
    qk_norm_whole: bool = False  # one RMS norm spans all heads of Q, and one those of K
    bare_qk_norm: bool = False  # each head of Q and K has an RMS norm with no weights
    bare_v_norm: bool = False  # likewise V
    out: str = "self_attn.o_proj"
    out_bias: bool = False

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    def layout(self, site: LayerSite) -> "AttentionLayout":
        """Splits it by head."""
        heads, kv_heads = site.split.heads(self.heads, self.kv_heads, self.head_size)
        parts, norms = self._qkv_parts(site, heads, kv_heads), self._qk_norms(site, heads, kv_heads)
        if self.kv_source is not None:
            parts, norms = [self._q_part(site, heads)], norms[:1]
        out = site.part(self.out, site.hidden, range(site.hidden))
        return AttentionLayout(
            self,
            heads,
            kv_heads,
            site.eps,
            qkv=site.column_parallel(parts, self.qkv_bias),
            qk_norms=norms,
            sinks=site.parameter(self.sinks, self.heads, rows=(heads,)) if self.sinks else None,
            out=site.row_parallel(
                out, self.heads * self.head_size, head_rows(heads, self.head_size), self.out_bias
            ),
        )

    def _qkv_parts(self, site: LayerSite, heads: range, kv_heads: range) -> list[Part]:
        """This shard's rows of any gate, Q, K and V in that order, from their modules or one."""
        size = self.head_size
        kv_rows, kv_width = head_rows(kv_heads, size), self.kv_heads * size
        if len(self.qkv) == 2:
            v_rows = range(kv_width + kv_rows.start, kv_width + kv_rows.stop)
            return [
                self._q_part(site, heads),
                site.part(self.qkv[1], 2 * kv_width, kv_rows, v_rows),
            ]
        if len(self.qkv) == 3:
            kv = (site.part(name, kv_width, kv_rows) for name in self.qkv[1:])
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
        (q, k), size = self.qk_norms, self.head_size
        if self.qk_norm_whole:
            return (
                site.norm(q, self.heads * size, rows=head_rows(heads, size)),
                site.norm(k, self.kv_heads * size, rows=head_rows(kv_heads, size)),
            )
        if self.qk_norm_per_head:
            return (
                site.norm(q, self.heads, size, rows=heads),
                site.norm(k, self.kv_heads, size, rows=kv_heads),
            )
        return site.norm(q, size), site.norm(k, size)


@dataclass(frozen=True, slots=True)
class AttentionLayout(SublayerLayout):
    """The weights of one shard's attention heads."""

    spec: Attention
    heads: range
    kv_heads: range
    eps: float  # of the norms that have no weights
    qkv: Projection  # gate|Q|K|V, or those of them that the layer has
    qk_norms: tuple[NormSource, ...]  # Q's and K's, Q's alone, or empty
    sinks: Parameter | None
    out: Projection

    @property
    def cache(self) -> KvCacheSpec | None:
        if self.spec.kv_source is not None:
            return None
        return KvCacheSpec(len(self.kv_heads), self.spec.head_size, self.spec.window)
