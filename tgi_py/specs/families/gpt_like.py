"""Families descended from GPT-2: LayerNorm, an ungated MLP, and tensor names of their own."""

from dataclasses import dataclass, replace
from itertools import count, repeat

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import (
    MAX_SIZE,
    Bias,
    read_kv_heads,
    read_shape,
    with_bias,
    with_rope,
)
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.positions import alibi_slopes
from tgi_py.specs.spec import DecoderSpec, Names, Wiring


@dataclass(frozen=True, slots=True)
class _Projections:
    """The names of a layer's projections."""

    qkv: tuple[str, ...]
    out: str
    up: str
    down: str


_GPT2 = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    input_norm="ln_1",
    mlp_norm="ln_2",
)
_MEGATRON = Names(prefix="transformer.", embedding="word_embeddings", final_norm="ln_f", layers="h")
_MEGATRON_PROJECTIONS = _Projections(
    ("self_attention.query_key_value",),
    "self_attention.dense",
    "mlp.dense_h_to_4h",
    "mlp.dense_4h_to_h",
)


def gpt2(config: Config) -> DecoderSpec:
    config.refuse("add_cross_attention")
    projections = _Projections(("attn.c_attn",), "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    base = _gpt(config.with_defaults(max_position_embeddings=1024), _GPT2, projections)
    scale = base.first(Attention).scale if config.flag("scale_attn_weights", True) else 1.0
    if config.values.get("attention_head_type") == "multiquery":  # SantaCoder, as first uploaded
        base = base.update(Attention, kv_heads=1, qkv=("attn.q_attn", "attn.kv_attn"))
    divisors = count(1) if config.flag("scale_attn_by_inverse_layer_idx") else repeat(1)
    return replace(base, transposed=True).by_layer(Attention, scale=(scale / n for n in divisors))


def gpt_bigcode(config: Config) -> DecoderSpec:
    config = config.with_values(attention_head_type=None)  # conversions of SantaCoder keep it
    base = replace(gpt2(config), transposed=False).update(Attention, interleaved=True)
    return base.update(Attention, kv_heads=1) if config.flag("multi_query", True) else base


def gptj(config: Config) -> DecoderSpec:
    qkv = ("attn.q_proj", "attn.k_proj", "attn.v_proj")
    projections = _Projections(qkv, "attn.out_proj", "mlp.fc_in", "mlp.fc_out")
    base = _gpt(config, replace(_GPT2, positions=None), projections, tied=False)
    base = with_rope(base, config.with_defaults(rotary_dim=64)).update(Attention, paired_rope=True)
    return replace(with_bias(base, Bias.MLP | Bias.HEAD), wiring=Wiring.PARALLEL)


def phi_msft(config: Config) -> DecoderSpec:
    """Phi-1.5 and Phi-2 as first uploaded, with their own code."""
    names = Names(
        prefix="",
        head="lm_head.linear",
        embedding="transformer.embd.wte",
        final_norm="lm_head.ln",
        layers="transformer.h",
        input_norm="ln",
    )
    projections = _Projections(("mixer.Wqkv",), "mixer.out_proj", "mlp.fc1", "mlp.fc2")
    base = _gpt(config, names, projections, tied=False)
    base = with_rope(base, config.with_defaults(rotary_dim=32))
    return replace(base, wiring=Wiring.PARALLEL, head_bias=True)


def gpt_neox(config: Config) -> DecoderSpec:
    names = Names(
        prefix="gpt_neox.", head="embed_out", embedding="embed_in", final_norm="final_layer_norm"
    )
    projections = replace(
        _MEGATRON_PROJECTIONS, qkv=("attention.query_key_value",), out="attention.dense"
    )
    base = _gpt(config, names, projections, "intermediate_size", ("hidden_act", "gelu"), tied=False)
    base = with_rope(base, config.with_defaults(partial_rotary_factor=0.25))
    base = with_bias(base, Bias.MLP | Bias.ATTENTION.when(config.flag("attention_bias", True)))
    parallel = config.flag("use_parallel_residual", True)
    return replace(
        base.update(Attention, interleaved=True),
        eps=config.number("layer_norm_eps", 1e-5),
        wiring=Wiring.PARALLEL_TWO_NORMS if parallel else Wiring.SEQUENTIAL,
    )


def opt(config: Config) -> DecoderSpec:
    pre_norm = config.flag("do_layer_norm_before", True)
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm")
    names = Names(
        prefix="model.decoder.",
        positions="embed_positions",
        final_norm="final_layer_norm" if has_final_norm else None,
        input_norm="self_attn_layer_norm",
        mlp_norm="final_layer_norm",
    )
    qkv = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    projections = _Projections(qkv, "self_attn.out_proj", "fc1", "fc2")
    base = _gpt(config, names, projections, "ffn_dim", ("activation_function", "relu"))
    width = config.integer("word_embed_proj_dim", base.hidden)
    affine = config.flag("layer_norm_elementwise_affine", True)
    return replace(
        with_bias(base, Bias.BODY.when(config.flag("enable_bias", True))),
        norm=NormKind.LAYER if affine else NormKind.LAYER_BARE,
        wiring=Wiring.SEQUENTIAL if pre_norm else Wiring.POST_NORM,
        position_offset=2,
        embedding_width=None if width == base.hidden else width,
    )


def bloom(config: Config) -> DecoderSpec:
    names = replace(_MEGATRON, embedding_norm="word_embeddings_layernorm")
    base = _gpt(config, names, _MEGATRON_PROJECTIONS)
    normed_residual = config.flag("apply_residual_connection_post_layernorm")
    return replace(
        base.update(Attention, interleaved=True, slopes=alibi_slopes(base.first(Attention).heads)),
        wiring=Wiring.NORMED_RESIDUAL if normed_residual else Wiring.SEQUENTIAL,
    )


def falcon(config: Config) -> DecoderSpec:
    base = _gpt(config, _MEGATRON, _MEGATRON_PROJECTIONS, "ffn_hidden_size", ("activation", "gelu"))
    attention = base.first(Attention)
    # The first Falcon-40B uploads lack this flag, and are recognised by their `n_head_kv`.
    new_architecture = config.flag("new_decoder_architecture", config.has("n_head_kv"))
    if new_architecture:
        kv_heads = read_kv_heads(config, "num_kv_heads", attention.heads)
    else:
        kv_heads = 1 if config.flag("multi_query", True) else attention.heads
    if new_architecture and config.integer("num_ln_in_parallel_attn", 2, maximum=2) == 2:
        names = replace(_MEGATRON, input_norm="ln_attn", mlp_norm="ln_mlp")
        base = replace(base, wiring=Wiring.PARALLEL_TWO_NORMS, names=names)
    elif config.flag("parallel_attn", True):
        base = replace(base, wiring=Wiring.PARALLEL)
    base = with_bias(base, Bias.BODY.when(config.flag("bias")))
    base = base.update(Attention, kv_heads=kv_heads, interleaved=True)
    if config.flag("alibi"):
        return base.update(Attention, slopes=alibi_slopes(attention.heads, scale=attention.scale))
    return with_rope(base, config)


def mpt(config: Config) -> DecoderSpec:
    attention = config.section("attn_config")
    attention.refuse("qk_ln", "qk_gn", "prefix_lm", "rope")
    config.refuse("logit_scale")
    if (ffn := config.section("ffn_config")).values.get("ffn_type") != "mptmlp":
        ffn.refuse("ffn_type")
    alibi = attention.flag("alibi", True)
    names = replace(
        _GPT2,
        positions=None if alibi else "wpe",
        final_norm="norm_f",
        layers="blocks",
        input_norm="norm_1",
        mlp_norm="norm_2",
    )
    projections = _Projections(("attn.Wqkv",), "attn.out_proj", "ffn.up_proj", "ffn.down_proj")
    base = _gpt(config, names, projections, activation=("activation", "gelu"))
    heads = base.first(Attention).heads
    biased = not config.flag("no_bias", True)
    layer_norm = NormKind.LAYER if biased else NormKind.LAYER_UNBIASED
    norms = {"layernorm": layer_norm, "rmsnorm": NormKind.RMS}
    norms |= {f"low_precision_{name}": kind for name, kind in norms.items()}
    kv_heads = {
        "multihead_attention": heads,
        "multiquery_attention": 1,
        "grouped_query_attention": read_kv_heads(attention, "kv_n_heads", heads),
    }
    base = base.update(
        Attention,
        kv_heads=attention.choice("attn_type", kv_heads, "multihead_attention"),
        scale=attention.number("softmax_scale", base.first(Attention).scale),
        slopes=alibi_slopes(heads, attention.number("alibi_bias_max", 8)) if alibi else None,
        clip=attention.optional_number("clip_qkv"),
    ).update(Mlp, width=int(base.hidden * config.number("expansion_ratio", 4, maximum=MAX_SIZE)))
    return replace(
        with_bias(base, Bias.BODY.when(biased)), norm=config.choice("norm_type", norms, "layernorm")
    )


def _gpt(
    config: Config,
    names: Names,
    projections: _Projections,
    inner_key: str = "n_inner",
    activation: tuple[str, str] = ("activation_function", "gelu_new"),
    *,
    tied: bool = True,
) -> DecoderSpec:
    """What these families share: LayerNorm, biases, and an ungated MLP of 4 x hidden by default."""
    inner = config.integer(inner_key, 4 * config.integer("hidden_size"))
    eps = ("layer_norm_epsilon", 1e-5)
    base = read_shape(config, inner=inner, eps=eps, activation=activation, tied=tied, grouped=False)
    base = base.update(Attention, qkv=projections.qkv, out=projections.out)
    base = base.update(Mlp, up=(projections.up,), down=projections.down, gated=False)
    return replace(with_bias(base, Bias.BODY), names=names, norm=NormKind.LAYER)
