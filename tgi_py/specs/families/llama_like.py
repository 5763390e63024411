"""Families that keep Llama's tensor names, or most of them."""

from dataclasses import replace
from itertools import repeat

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.families.common import read_experts, read_shape, with_rope, with_windows
from tgi_py.specs.positions import read_rope
from tgi_py.specs.spec import Bias, DecoderSpec, MlpNames, Names, NormKind, Wiring

_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def llama(config: Config) -> DecoderSpec:
    bias = _attention_bias(config) | Bias.MLP.when(config.flag("mlp_bias"))
    return replace(with_rope(read_shape(config), config), bias=bias)


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return with_windows(llama(config), config)


def mixtral(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    expert = "block_sparse_moe.experts.{}."
    names = Names(
        router="block_sparse_moe.gate",
        experts=MlpNames((expert + "w1", expert + "w3"), expert + "w2"),
    )
    return replace(mistral(config), names=names).by_layer(mlp=repeat(read_experts(config)))


def qwen2(config: Config) -> DecoderSpec:
    first_sliding = config.integer("max_window_layers", 28, minimum=0)
    base = with_windows(llama(config), _qwen_window(config), lambda layer: layer >= first_sliding)
    return replace(base, bias=Bias.QKV)


def qwen2_moe(config: Config) -> DecoderSpec:
    end = config.integer("max_window_layers", 28, minimum=0)
    base = with_windows(llama(config), _qwen_window(config), lambda i: i % 2 == 0 and i < end)
    base = replace(base, bias=Bias.QKV.when(config.flag("qkv_bias", True)))
    return _qwen_experts(base, config, config.optional_integer("shared_expert_intermediate_size"))


def qwen3(config: Config) -> DecoderSpec:
    base = qwen2(config.with_defaults(head_dim=128))
    return replace(base, names=Names(qk_norms=_QK_NORMS), bias=_attention_bias(config))


def qwen3_moe(config: Config) -> DecoderSpec:
    base = with_windows(llama(config), _qwen_window(config))
    return _qwen_experts(replace(base, names=Names(qk_norms=_QK_NORMS)), config, None)


def gemma(config: Config, activation_key: str = "hidden_act") -> DecoderSpec:
    config = config.with_defaults(head_dim=256)
    base = read_shape(config, activation=(activation_key, "gelu_pytorch_tanh"), tied=True)
    config.refuse("use_bidirectional_attention")
    # The first uploads say "gelu", and were trained with its approximation.
    misnamed = activation_key == "hidden_act" and base.activation is Activation.GELU
    return replace(
        with_rope(base, config),
        activation=Activation.GELU_TANH if misnamed else base.activation,
        norm=NormKind.RMS_PLUS_ONE,
        bias=_attention_bias(config),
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
        names=Names(
            mlp_norm="pre_feedforward_layernorm",
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        attention_cap=config.optional_number("attn_logit_softcapping"),
        logit_cap=config.optional_number("final_logit_softcapping"),
    ).by_layer(scale=repeat(config.number("query_pre_attn_scalar", 256) ** -0.5))


def gemma3(config: Config) -> DecoderSpec:
    """Gemma 3. If the checkpoint has a vision tower, only its text model is served."""
    if config.has("text_config"):
        outer, config = config, config.section("text_config")
        if outer.has("rope_scaling"):  # set by --rope-scaling or --rope-factor
            config = config.with_values(rope_scaling=outer.values["rope_scaling"])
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
    local_rope = read_rope(unscaled, base.head_size, "sliding_attention")
    global_rope = read_rope(config, base.head_size, "full_attention")
    return replace(
        base,
        names=replace(base.names, qk_norms=_QK_NORMS),
        max_length=config.integer("max_position_embeddings", 131072),  # already scaled
    ).by_layer(rope=[local_rope if layer.window else global_rope for layer in base.layers])


def phi(config: Config) -> DecoderSpec:
    base = read_shape(config, eps=("layer_norm_eps", 1e-5), activation=("hidden_act", "gelu_new"))
    qk_norms = ("self_attn.q_layernorm", "self_attn.k_layernorm")
    return replace(
        with_rope(base, config.with_defaults(partial_rotary_factor=0.5)),
        names=Names(
            final_norm="final_layernorm",
            qk_norms=qk_norms if config.flag("qk_layernorm") else None,
            out="self_attn.dense",
            mlp=MlpNames(("mlp.fc1",), "mlp.fc2"),
        ),
        norm=NormKind.LAYER,
        wiring=Wiring.PARALLEL,
        bias=Bias.BODY | Bias.HEAD,
        gated=False,
    )


def phi3(config: Config) -> DecoderSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    names = Names(qkv=("self_attn.qkv_proj",), mlp=MlpNames(("mlp.gate_up_proj",), "mlp.down_proj"))
    return replace(with_windows(llama(config), config), names=names)


def granite(config: Config) -> DecoderSpec:
    return replace(
        llama(config),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    ).by_layer(scale=repeat(config.number("attention_multiplier", 1.0)))


def granite_moe(config: Config) -> DecoderSpec:
    moe = "block_sparse_moe."
    names = Names(
        router=moe + "router.layer",
        experts=MlpNames((moe + "input_linear.weight",), moe + "output_linear.weight"),
    )
    return replace(granite(config), names=names).by_layer(mlp=repeat(read_experts(config)))


def cohere(config: Config, theta: float = 500000.0) -> DecoderSpec:
    base = read_shape(config, eps=("layer_norm_eps", 1e-5), tied=True)
    return replace(
        with_rope(base, config.with_defaults(rope_theta=theta)),
        names=Names(qk_norms=_QK_NORMS if config.flag("use_qk_norm") else None),
        norm=NormKind.LAYER_UNBIASED,
        qk_norm_per_head=True,
        wiring=Wiring.PARALLEL,
        bias=_attention_bias(config),
        paired_rope=True,
        logit_scale=config.number("logit_scale", 0.0625),
    )


def cohere2(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096)
    period = config.integer("sliding_window_pattern", 4)
    base = with_windows(cohere(config, 10000.0), config, lambda layer: (layer + 1) % period > 0)
    return base.by_layer(rope=[layer.rope if layer.window else None for layer in base.layers])


def starcoder2(config: Config) -> DecoderSpec:
    activation = ("hidden_act", "gelu_pytorch_tanh")
    base = read_shape(config, eps=("norm_epsilon", 1e-5), activation=activation, tied=True)
    return replace(
        with_windows(with_rope(base, config), config),
        names=Names(mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj")),
        norm=NormKind.LAYER,
        bias=Bias.BODY.when(config.flag("use_bias", True)),
        gated=False,
    )


def _attention_bias(config: Config) -> Bias:
    return Bias.ATTENTION.when(config.flag("attention_bias"))


def _qwen_window(config: Config) -> Config:
    """The config with `sliding_window` unset if it is off: Qwen's configs state one regardless."""
    if config.flag("use_sliding_window"):
        return config.with_defaults(sliding_window=4096)
    return config.with_values(sliding_window=None)


def _qwen_experts(base: DecoderSpec, config: Config, shared_width: int | None) -> DecoderSpec:
    """Makes every `decoder_sparse_step`-th layer an MoE, except those in `mlp_only_layers`."""
    experts = replace(
        read_experts(config, "moe_intermediate_size"),
        renormalize=config.flag("norm_topk_prob"),
        shared_width=shared_width,
    )
    step, dense = config.integer("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return base.by_layer(
        mlp=[
            layer.mlp if i in dense or (i + 1) % step else experts
            for i, layer in enumerate(base.layers)
        ]
    )
