"""Multi-head latent attention (MLA), as DeepSeek-V2 introduced it."""

from dataclasses import dataclass, replace

from tgi_py.specs.caches import LatentCacheSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout, head_rows
from tgi_py.specs.pieces import HeadStack, NormSource
from tgi_py.specs.positions import Rope
from tgi_py.specs.projection import Part, Projection, Role

_EPS = 1e-6  # of both inner norms, whatever the config gives the others


class LatentAttention(Sublayer, frozen=True, kw_only=True):
    """Attention whose keys and values are all projections of one latent for each token.

    A head's query and key have a plain part and then a rotary part. All heads share the key's
    rotary part, so that and the latent are all that a token caches.
    """

    heads: int
    query_rank: int | None  # of the query's own low-rank projection, if it has one
    latent_size: int
    plain_size: int
    rotary_size: int
    value_size: int
    scale: float  # of the scores
    rope: Rope
    paired_rope: bool = True  # rotates (2i, 2i + 1), not (i, i + half)
    bias: bool = False  # of the projections from and to the hidden size; needs `query_rank`
    split_kv_up: bool = False  # GGUF stores kv_b_proj as two modules, with the keys' transposed

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def layout(self, site: LayerSite) -> "LatentAttentionLayout":
        """Splits it by head. Every shard computes and caches the whole latent."""
        site = replace(site, prefix=site.prefix + "self_attn.", eps=_EPS)
        heads, _ = site.split.heads(self.heads, self.heads, self.value_size)
        kv_width, rank = self.latent_size + self.rotary_size, self.query_rank
        kv = site.part("kv_a_proj_with_mqa", kv_width, range(kv_width))
        q_up = None
        if rank:
            q = site.part("q_a_proj", rank, range(rank))
            q_up = Projection((self._q_part(site, "q_b_proj", heads),), rank, range(rank))
        else:
            q = self._q_part(site, "q_proj", heads)
        out = site.part("o_proj", site.hidden, range(site.hidden))
        columns = head_rows(heads, self.value_size)
        key_up = self._kv_up(site, heads, 0, self.plain_size, transposed=True)
        value_up = self._kv_up(site, heads, self.plain_size, self.value_size)
        if self.split_kv_up:
            key_up = self._by_head(site, "k_b_proj", heads, self.latent_size, self.plain_size)
            value_up = self._by_head(site, "v_b_proj", heads, self.value_size, self.latent_size)
        return LatentAttentionLayout(
            self,
            heads,
            down=site.column_parallel([q, kv], self.bias),
            q_norm=site.norm("q_a_layernorm", rank) if rank else None,
            q_up=q_up,
            latent_norm=site.norm("kv_a_layernorm", self.latent_size),
            key_up=key_up,
            value_up=value_up,
            out=site.row_parallel(out, self.heads * self.value_size, columns, self.bias),
        )

    def _q_part(self, site: LayerSite, name: str, heads: range) -> Part:
        """This shard's queries: every head's plain part, and then every head's rotary part."""
        size = self.plain_size + self.rotary_size
        plain = [range(head * size, head * size + self.plain_size) for head in heads]
        rotary = [range(rows.stop, rows.start + size) for rows in plain]
        return site.part(name, self.heads * size, *plain, *rotary)

    def _by_head(
        self, site: LayerSite, name: str, heads: range, outputs: int, inputs: int
    ) -> HeadStack:
        """A module that holds a matrix of this size for each head."""
        part = site.part(name, self.heads * outputs, head_rows(heads, outputs))
        projection = Projection((part,), inputs, range(inputs), role=Role.SMALL)
        return HeadStack(projection, len(heads), transposed=False)

    def _kv_up(
        self, site: LayerSite, heads: range, start: int, count: int, transposed: bool = False
    ) -> HeadStack:
        """`count` rows of each head of `kv_b_proj`, whose heads are each a key and a value."""
        size = self.plain_size + self.value_size
        rows = (range(head * size + start, head * size + start + count) for head in heads)
        part = site.part("kv_b_proj", self.heads * size, *rows)
        projection = Projection((part,), self.latent_size, range(self.latent_size), role=Role.SMALL)
        return HeadStack(projection, len(heads), transposed)


@dataclass(frozen=True, slots=True)
class LatentAttentionLayout(SublayerLayout):
    """The weights of one shard's heads of latent attention."""

    spec: LatentAttention
    heads: range
    down: Projection  # the query, or its low-rank form | the latent | the rotary key
    q_norm: NormSource | None
    q_up: Projection | None
    latent_norm: NormSource
    key_up: HeadStack  # transposed, so that it takes a plain query to the latent's space
    value_up: HeadStack
    out: Projection

    @property
    def cache(self) -> LatentCacheSpec:
        size = self.spec.latent_size + self.spec.rotary_size
        return LatentCacheSpec(kv_heads=1, head_size=size, rotary_size=self.spec.rotary_size)
