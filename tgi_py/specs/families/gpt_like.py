"""Families descended from GPT-2: LayerNorm, an ungated MLP, and tensor names of their own."""

from dataclasses import replace
from itertools import count, repeat

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import read_kv_heads, read_shape, with_rope
from tgi_py.specs.positions import alibi_slopes
from tgi_py.specs.spec import Bias, DecoderSpec, MlpNames, Names, NormKind, Wiring

_GPT2 = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj"),
)
_MEGATRON = Names(
    prefix="transformer.",
    embedding="word_embeddings",
    final_norm="ln_f",
    layers="h",
    qkv=("self_attention.query_key_value",),
    out="self_attention.dense",
    mlp=MlpNames(("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
)


def gpt2(config: Config) -> DecoderSpec:
    config.refuse("add_cross_attention")
    base = _gpt(config.with_defaults(max_position_embeddings=1024), _GPT2)
    scale = base.head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    divisors = count(1) if config.flag("scale_attn_by_inverse_layer_idx") else repeat(1)
    return replace(base, transposed=True).by_layer(scale=(scale / n for n in divisors))


def gpt_bigcode(config: Config) -> DecoderSpec:
    base = gpt2(config)
    kv_heads = 1 if config.flag("multi_query", True) else base.heads
    return replace(base, kv_heads=kv_heads, interleaved=True, transposed=False)


def gptj(config: Config) -> DecoderSpec:
    names = replace(
        _GPT2,
        positions=None,
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        out="attn.out_proj",
        mlp=MlpNames(("mlp.fc_in",), "mlp.fc_out"),
    )
    base = with_rope(_gpt(config, names, tied=False), config.with_defaults(rotary_dim=64))
    return replace(base, wiring=Wiring.PARALLEL, bias=Bias.MLP | Bias.HEAD, paired_rope=True)


def phi_msft(config: Config) -> DecoderSpec:
    """Phi-1.5 and Phi-2 as first uploaded, with their own code."""
    names = Names(
        prefix="",
        head="lm_head.linear",
        embedding="transformer.embd.wte",
        final_norm="lm_head.ln",
        layers="transformer.h",
        attention_norm="ln",
        qkv=("mixer.Wqkv",),
        out="mixer.out_proj",
        mlp=MlpNames(("mlp.fc1",), "mlp.fc2"),
    )
    base = with_rope(_gpt(config, names, tied=False), config.with_defaults(rotary_dim=32))
    return replace(base, wiring=Wiring.PARALLEL, bias=Bias.BODY | Bias.HEAD)


def gpt_neox(config: Config) -> DecoderSpec:
    names = Names(
        prefix="gpt_neox.",
        head="embed_out",
        embedding="embed_in",
        final_norm="final_layer_norm",
        qkv=("attention.query_key_value",),
        out="attention.dense",
        mlp=_MEGATRON.mlp,
    )
    base = _gpt(config, names, "intermediate_size", ("hidden_act", "gelu"), tied=False)
    parallel = config.flag("use_parallel_residual", True)
    return replace(
        with_rope(base, config.with_defaults(partial_rotary_factor=0.25)),
        eps=config.number("layer_norm_eps", 1e-5),
        interleaved=True,
        wiring=Wiring.PARALLEL_TWO_NORMS if parallel else Wiring.SEQUENTIAL,
        bias=Bias.MLP | Bias.ATTENTION.when(config.flag("attention_bias", True)),
    )


def opt(config: Config) -> DecoderSpec:
    pre_norm = config.flag("do_layer_norm_before", True)
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm")
    names = Names(
        prefix="model.decoder.",
        positions="embed_positions",
        final_norm="final_layer_norm" if has_final_norm else None,
        attention_norm="self_attn_layer_norm",
        out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp=MlpNames(("fc1",), "fc2"),
    )
    base = _gpt(config, names, "ffn_dim", ("activation_function", "relu"))
    width = config.integer("word_embed_proj_dim", base.hidden)
    affine = config.flag("layer_norm_elementwise_affine", True)
    return replace(
        base,
        norm=NormKind.LAYER if affine else NormKind.LAYER_BARE,
        wiring=Wiring.SEQUENTIAL if pre_norm else Wiring.POST_NORM,
        bias=Bias.BODY.when(config.flag("enable_bias", True)),
        position_offset=2,
        embedding_width=None if width == base.hidden else width,
    )


def bloom(config: Config) -> DecoderSpec:
    base = _gpt(config, replace(_MEGATRON, embedding_norm="word_embeddings_layernorm"))
    normed_residual = config.flag("apply_residual_connection_post_layernorm")
    return replace(
        base,
        interleaved=True,
        wiring=Wiring.NORMED_RESIDUAL if normed_residual else Wiring.SEQUENTIAL,
        slopes=alibi_slopes(base.heads),
    )


def falcon(config: Config) -> DecoderSpec:
    base = _gpt(config, _MEGATRON, "ffn_hidden_size", ("activation", "gelu"))
    # The first Falcon-40B uploads lack this flag, and are recognised by their `n_head_kv`.
    new_architecture = config.flag("new_decoder_architecture", config.has("n_head_kv"))
    if new_architecture:
        kv_heads = read_kv_heads(config, "num_kv_heads", base.heads)
    else:
        kv_heads = 1 if config.flag("multi_query", True) else base.heads
    if new_architecture and config.integer("num_ln_in_parallel_attn", 2, maximum=2) == 2:
        names = replace(_MEGATRON, attention_norm="ln_attn", mlp_norm="ln_mlp")
        base = replace(base, wiring=Wiring.PARALLEL_TWO_NORMS, names=names)
    elif config.flag("parallel_attn", True):
        base = replace(base, wiring=Wiring.PARALLEL)
    bias = Bias.BODY.when(config.flag("bias"))
    base = replace(base, kv_heads=kv_heads, interleaved=True, bias=bias)
    if config.flag("alibi"):
        return replace(base, slopes=alibi_slopes(base.heads, scale=base.head_size**-0.5))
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
        attention_norm="norm_1",
        qkv=("attn.Wqkv",),
        out="attn.out_proj",
        mlp_norm="norm_2",
        mlp=MlpNames(("ffn.up_proj",), "ffn.down_proj"),
    )
    base = _gpt(config, names, activation=("activation", "gelu"))
    biased = not config.flag("no_bias", True)
    layer_norm = NormKind.LAYER if biased else NormKind.LAYER_UNBIASED
    norms = {"layernorm": layer_norm, "rmsnorm": NormKind.RMS}
    norms |= {f"low_precision_{name}": kind for name, kind in norms.items()}
    kv_heads = {
        "multihead_attention": base.heads,
        "multiquery_attention": 1,
        "grouped_query_attention": read_kv_heads(attention, "kv_n_heads", base.heads),
    }
    return replace(
        base,
        kv_heads=attention.choice("attn_type", kv_heads, "multihead_attention"),
        norm=config.choice("norm_type", norms, "layernorm"),
        bias=Bias.BODY.when(biased),
        slopes=alibi_slopes(base.heads, attention.number("alibi_bias_max", 8)) if alibi else None,
        clip=attention.optional_number("clip_qkv"),
    ).by_layer(
        mlp=repeat(int(base.hidden * config.number("expansion_ratio", 4))),
        scale=repeat(attention.number("softmax_scale", base.head_size**-0.5)),
    )


def _gpt(
    config: Config,
    names: Names,
    inner_key: str = "n_inner",
    activation: tuple[str, str] = ("activation_function", "gelu_new"),
    *,
    tied: bool = True,
) -> DecoderSpec:
    """What these families share: LayerNorm, biases, and an ungated MLP of 4 x hidden by default."""
    inner = config.integer(inner_key, 4 * config.integer("hidden_size"))
    eps = ("layer_norm_epsilon", 1e-5)
    base = read_shape(config, inner=inner, eps=eps, activation=activation, tied=tied, grouped=False)
    return replace(base, names=names, norm=NormKind.LAYER, bias=Bias.BODY, gated=False)
