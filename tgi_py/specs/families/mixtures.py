"""Mixtures of experts with ordinary attention: GLM-4.5, DBRX and Phi-3.5-MoE."""

from dataclasses import replace

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import (
    MAX_SIZE,
    Bias,
    read_kv_heads,
    read_shape,
    with_bias,
    with_rope,
)
from tgi_py.specs.families.experts import read_biased_experts, with_deepseek_layers
from tgi_py.specs.families.llama_like import QK_NORMS, attention_bias, mixtral
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp, Stacking
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.routing import Routing, Scoring
from tgi_py.specs.spec import DecoderSpec, Names

_DBRX_NORM = "moe_normalize_expert_weights"  # the order of the norm that divides the weights


def glm4_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        partial_rotary_factor=0.5, rms_norm_eps=1e-5, first_k_dense_replace=1, n_shared_experts=1
    )
    base = with_rope(read_shape(config), config)
    base = with_bias(base, Bias.QKV.when(config.flag("attention_bias")))
    base = base.update(Attention, qk_norms=QK_NORMS if config.flag("use_qk_norm") else None)
    return with_deepseek_layers(base, config, read_biased_experts(config, base.first(Mlp)))


def dbrx(config: Config) -> DecoderSpec:
    attention, ffn = config.section("attn_config"), config.section("ffn_config")
    activation = ffn.values.get("ffn_act_fn")
    if not isinstance(activation, str):
        activation = ffn.section("ffn_act_fn").values.get("name")
    config = config.with_values(hidden_act=activation).with_defaults(rms_norm_eps=1e-5)
    base = read_shape(config, inner=ffn.integer("ffn_hidden_size"), grouped=False)
    if attention.has("rope_theta"):  # it is what the model was trained with
        config = config.with_values(rope_theta=attention.number("rope_theta"), rope_parameters=None)
    base = with_rope(base, config).update(
        Attention,
        kv_heads=read_kv_heads(
            attention.with_defaults(kv_n_heads=1), "kv_n_heads", base.first(Attention).heads
        ),
        clip=attention.optional_number("clip_qkv"),
        qkv=("norm_attn_norm.attn.Wqkv",),
        out="norm_attn_norm.attn.out_proj",
    )
    norm_order = ffn.with_defaults(**{_DBRX_NORM: 1}).optional_number(_DBRX_NORM)
    if norm_order not in (None, 1):
        raise ffn.bad(_DBRX_NORM, "1 or null")
    count, stack = ffn.integer("moe_num_experts", maximum=MAX_SIZE), "ffn.experts.mlp."
    moe = MoE(
        count=count,
        chosen=ffn.integer("moe_top_k", 1, maximum=count),
        expert=base.first(Mlp).replace(
            up=(stack + "w1", stack + "v1"), down=stack + "w2", stacking=Stacking.FLAT
        ),
        router="ffn.router.layer",
        routing=Routing(renormalize=norm_order is not None),
    )
    names = Names(
        prefix="transformer.",
        embedding="wte",
        final_norm="norm_f",
        layers="blocks",
        input_norm="norm_attn_norm.norm_1",
        mlp_norm="norm_attn_norm.norm_2",
    )
    return replace(base.map(Mlp, lambda *_: moe), names=names, norm=NormKind.LAYER_UNBIASED)


def phimoe(config: Config) -> DecoderSpec:
    if config.integer("num_experts_per_tok") != 2:
        raise config.bad("num_experts_per_tok", "2, which is all that its router can choose")
    jitter = config.with_defaults(router_jitter_noise=0.01).optional_number("router_jitter_noise")
    routing = Routing(Scoring.SPARSE_MIXER, renormalize=False, margin=2 * (jitter or 0))
    base = mixtral(config).update(MoE, routing=routing)
    base = with_bias(base, attention_bias(config) | Bias.HEAD.when(config.flag("lm_head_bias")))
    # Its longrope states the amplitude, once for each set of frequencies.
    scaling = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    if amplitude := scaling.optional_number("short_mscale"):
        if scaling.number("long_mscale", amplitude) != amplitude:
            raise scaling.bad("long_mscale", "the value of `short_mscale`")
        base = base.update(Attention, rope=replace(base.ropes[0], amplitude=amplitude))
    return replace(base, norm=NormKind.LAYER)
