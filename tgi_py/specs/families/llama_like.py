"""Families that keep Llama's tensor names, or most of them."""

from dataclasses import replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.families.common import (
    Bias,
    read_experts,
    read_shape,
    with_bias,
    with_rope,
    with_windows,
)
from tgi_py.specs.families.experts import read_granite_experts
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.positions import read_rope
from tgi_py.specs.routing import Routing
from tgi_py.specs.spec import DecoderSpec, Names, Wiring

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
SANDWICH_NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def llama(config: Config) -> DecoderSpec:
    bias = attention_bias(config) | Bias.MLP.when(config.flag("mlp_bias"))
    return with_bias(with_rope(read_shape(config), config), bias)


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return with_windows(llama(config), config)


def mixtral(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    base, name = mistral(config), "block_sparse_moe.experts.{}."
    moe = read_experts(config, base.first(Mlp))
    expert = moe.expert.replace(up=(name + "w1", name + "w3"), down=name + "w2")
    moe = moe.replace(router="block_sparse_moe.gate", expert=expert)
    return base.map(Mlp, lambda *_: moe)


def qwen2(config: Config) -> DecoderSpec:
    first_sliding = config.integer("max_window_layers", 28, minimum=0)
    base = with_windows(llama(config), _qwen_window(config), lambda layer: layer >= first_sliding)
    return with_bias(base, Bias.QKV)


def qwen2_moe(config: Config) -> DecoderSpec:
    end = config.integer("max_window_layers", 28, minimum=0)
    base = with_windows(llama(config), _qwen_window(config), lambda i: i % 2 == 0 and i < end)
    base = with_bias(base, Bias.QKV.when(config.flag("qkv_bias", True)))
    return qwen_experts(base, config, config.optional_integer("shared_expert_intermediate_size"))


def qwen3(config: Config) -> DecoderSpec:
    base = qwen2(config.with_defaults(head_dim=128))
    return with_bias(base, attention_bias(config)).update(Attention, qk_norms=QK_NORMS)


def qwen3_moe(config: Config) -> DecoderSpec:
    base = with_windows(llama(config), _qwen_window(config))
    return qwen_experts(base.update(Attention, qk_norms=QK_NORMS), config, None)


def gemma(config: Config, activation_key: str = "hidden_act") -> DecoderSpec:
    config = config.with_defaults(head_dim=256)
    base = read_shape(config, activation=(activation_key, "gelu_pytorch_tanh"), tied=True)
    # The first uploads say "gelu", and were trained with its approximation.
    if activation_key == "hidden_act" and base.first(Mlp).activation is Activation.GELU:
        base = base.update(Mlp, activation=Activation.GELU_TANH)
    return replace(
        with_bias(with_rope(base, config), attention_bias(config)),
        norm=NormKind.RMS_PLUS_ONE,
        embedding_scale=base.hidden**0.5,
    )


def gemma2(config: Config, period: int = 2) -> DecoderSpec:
    """Gemma 2. Every `period`-th layer has full attention, and the others a sliding window."""
    config = config.with_defaults(
        sliding_window=4096, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    base = with_windows(gemma(config, "hidden_activation"), config, lambda i: (i + 1) % period > 0)
    return replace(
        base,
        wiring=Wiring.SANDWICH,
        names=SANDWICH_NAMES,
        logit_cap=config.optional_number("final_logit_softcapping"),
    ).update(
        Attention,
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        cap=config.optional_number("attn_logit_softcapping"),
    )


def gemma3(config: Config) -> DecoderSpec:
    """Gemma 3's text model."""
    config = config.text_model()
    config = config.with_defaults(  # multimodal uploads omit keys that have their default value
        vocab_size=262208,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=131072,
        rope_theta=1e6,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    )
    base = gemma2(config, config.integer("sliding_window_pattern", 6))
    theta = config.number("rope_local_base_freq", 10000.0)
    unscaled = config.with_values(rope_theta=theta, rope_scaling=None)
    head_size = base.first(Attention).head_size
    local_rope = read_rope(unscaled, head_size, "sliding_attention")
    global_rope = read_rope(config, head_size, "full_attention")
    ropes = [local_rope if each.window else global_rope for each in base.every(Attention)]
    return replace(
        base.update(Attention, qk_norms=QK_NORMS).by_layer(Attention, rope=ropes),
        max_length=config.integer("max_position_embeddings", 131072),  # already scaled
    )


def phi(config: Config) -> DecoderSpec:
    base = read_shape(config, eps=("layer_norm_eps", 1e-5), activation=("hidden_act", "gelu_new"))
    qk_norms = ("self_attn.q_layernorm", "self_attn.k_layernorm")
    base = with_rope(base, config.with_defaults(partial_rotary_factor=0.5))
    base = base.update(
        Attention, qk_norms=qk_norms if config.flag("qk_layernorm") else None, out="self_attn.dense"
    )
    base = base.update(Mlp, up=("mlp.fc1",), down="mlp.fc2", gated=False)
    return replace(
        with_bias(base, Bias.BODY | Bias.HEAD),
        names=Names(final_norm="final_layernorm"),
        norm=NormKind.LAYER,
        wiring=Wiring.PARALLEL,
    )


def phi3(config: Config) -> DecoderSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    base = with_windows(llama(config), config)
    return base.update(Attention, qkv=("self_attn.qkv_proj",)).update(Mlp, up=("mlp.gate_up_proj",))


def granite(config: Config) -> DecoderSpec:
    return replace(
        llama(config),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    ).update(Attention, scale=config.number("attention_multiplier", 1.0))


def granite_moe(config: Config) -> DecoderSpec:
    base = granite(config)
    moe = read_granite_experts(config, base.first(Mlp))
    return base.map(Mlp, lambda *_: moe)


def cohere(config: Config, theta: float = 500000.0) -> DecoderSpec:
    base = read_shape(config, eps=("layer_norm_eps", 1e-5), tied=True)
    base = with_rope(base, config.with_defaults(rope_theta=theta)).update(
        Attention,
        qk_norms=QK_NORMS if config.flag("use_qk_norm") else None,
        qk_norm_per_head=True,
        paired_rope=True,
    )
    return replace(
        with_bias(base, attention_bias(config)),
        norm=NormKind.LAYER_UNBIASED,
        wiring=Wiring.PARALLEL,
        logit_scale=config.number("logit_scale", 0.0625),
    )


def cohere2(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096)
    period = config.integer("sliding_window_pattern", 4)
    base = with_windows(cohere(config, 10000.0), config, lambda layer: (layer + 1) % period > 0)
    return base.map(Attention, lambda _, each: each if each.window else each.replace(rope=None))


def starcoder2(config: Config) -> DecoderSpec:
    activation = ("hidden_act", "gelu_pytorch_tanh")
    base = read_shape(config, eps=("norm_epsilon", 1e-5), activation=activation, tied=True)
    base = with_windows(with_rope(base, config), config)
    base = base.update(Mlp, up=("mlp.c_fc",), down="mlp.c_proj", gated=False)
    base = with_bias(base, Bias.BODY.when(config.flag("use_bias", True)))
    return replace(base, norm=NormKind.LAYER)


def attention_bias(config: Config) -> Bias:
    return Bias.ATTENTION.when(config.flag("attention_bias"))


def _qwen_window(config: Config) -> Config:
    """The config with `sliding_window` unset if it is off: Qwen's configs state one regardless."""
    if config.flag("use_sliding_window"):
        return config.with_defaults(sliding_window=4096)
    return config.with_values(sliding_window=None)


def qwen_experts(base: DecoderSpec, config: Config, shared_width: int | None) -> DecoderSpec:
    """Makes every `decoder_sparse_step`-th layer an MoE, except those in `mlp_only_layers`."""
    mlp = base.first(Mlp)
    moe = read_experts(config, mlp, "moe_intermediate_size").replace(
        routing=Routing(renormalize=config.flag("norm_topk_prob")),
        shared_gate="mlp.shared_expert_gate",
        shared=mlp.replace(width=shared_width).under("mlp.shared_expert") if shared_width else None,
    )
    step, dense = config.integer("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return base.map(Mlp, lambda i, mlp: mlp if i in dense or (i + 1) % step else moe)
