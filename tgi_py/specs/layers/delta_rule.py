"""The gated delta rule (Gated DeltaNet): the recurrent mixer of Qwen3.5 and Qwen3-Next."""

from dataclasses import dataclass, replace

from tgi_py.specs.caches import StateSpec
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout, head_rows
from tgi_py.specs.layers.recurrence import ConvLayout, linear_attention_shapes, shifted
from tgi_py.specs.pieces import NormKind, NormSource, Parameter
from tgi_py.specs.projection import Part, Projection, Role


class DeltaRule(Sublayer, frozen=True, kw_only=True):
    """One layer's gated delta rule. Consecutive value heads share a query and key head."""

    heads: int  # value heads
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    # Qwen3-Next's two fused modules, which hold each key head's rows together, and not Qwen3.5's
    # four plain ones.
    interleaved: bool = False
    module: str = "linear_attn"

    def layout(self, site: LayerSite) -> "DeltaRuleLayout":
        """Splits it by head, as grouped-query attention is split."""
        site = replace(site, prefix=f"{site.prefix}{self.module}.", norm_kind=NormKind.RMS)
        heads, key_heads = site.split.heads(self.heads, self.key_heads, self.value_size)
        key_width, value_width = self.key_heads * self.key_size, self.heads * self.value_size
        keys, values = head_rows(key_heads, self.key_size), head_rows(heads, self.value_size)
        channels = 2 * key_width + value_width
        qkv = keys, shifted(keys, key_width), shifted(values, 2 * key_width)
        if self.interleaved:
            zqkv, ba = self._interleaved_parts(site, heads, key_heads)
        else:
            zqkv = [site.part("in_proj_z", value_width, values)]
            zqkv += [site.part("in_proj_qkv", channels, *qkv)]
            ba = [site.part(name, self.heads, heads) for name in ("in_proj_b", "in_proj_a")]
        out = site.part("out_proj", site.hidden, range(site.hidden))
        return DeltaRuleLayout(
            self,
            heads,
            key_heads,
            zqkv=site.column_parallel(zqkv),
            ba=replace(site.column_parallel(ba), role=Role.SMALL),
            conv=ConvLayout.of(site, "conv1d", channels, self.taps, False, *qkv),
            a_log=site.parameter("A_log", self.heads, rows=(heads,)),
            dt_bias=site.parameter("dt_bias", self.heads, rows=(heads,)),
            norm=site.norm("norm", self.value_size),
            out=site.row_parallel(out, value_width, values),
        )

    def _interleaved_parts(
        self, site: LayerSite, heads: range, key_heads: range
    ) -> tuple[list[Part], list[Part]]:
        """Reorders q|k|v|z and b|a, which are stored for one key head after another."""
        group, key_size, value_size = self.heads // self.key_heads, self.key_size, self.value_size
        stride = 2 * key_size + 2 * group * value_size

        def of_keys(offset: int) -> list[range]:
            return [shifted(range(key_size), head * stride + offset) for head in key_heads]

        def of_values(stride: int, offset: int, size: int) -> list[range]:
            starts = (head // group * stride + offset + head % group * size for head in heads)
            return [shifted(range(size), start) for start in starts]

        v = of_values(stride, 2 * key_size, value_size)
        z = of_values(stride, 2 * key_size + group * value_size, value_size)
        b, a = of_values(2 * group, 0, 1), of_values(2 * group, group, 1)
        rows = *z, *of_keys(0), *of_keys(key_size), *v
        return (
            [site.part("in_proj_qkvz", self.key_heads * stride, *rows)],
            [site.part("in_proj_ba", 2 * self.heads, *b, *a)],
        )


@dataclass(frozen=True, slots=True)
class DeltaRuleLayout(SublayerLayout):
    """The weights of one shard's heads of a gated delta rule."""

    spec: DeltaRule
    heads: range
    key_heads: range
    zqkv: Projection
    ba: Projection  # two values a head, so quantising it would save nothing
    conv: ConvLayout
    a_log: Parameter
    dt_bias: Parameter
    norm: NormSource
    out: Projection

    @property
    def cache(self) -> StateSpec:
        shapes = linear_attention_shapes(len(self.heads), self.spec.key_size, self.spec.value_size)
        return StateSpec((self.conv.state_shape, *shapes))
