"""Families that differ from Llama mainly in their attention: its norms, positions or sinks."""

from dataclasses import replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.families.common import read_experts, with_windows
from tgi_py.specs.families.llama_like import QK_NORMS, SANDWICH_NAMES, llama, mistral, mixtral
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp, Stacking
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.positions import QueryScaling, read_rope
from tgi_py.specs.routing import Routing, Scoring
from tgi_py.specs.spec import DecoderSpec, Wiring

_QUICK_GELU_ALPHA = 1.702
_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_MINISTRAL3_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_IS_CHUNKED = {"chunked_attention": True, "full_attention": False}


def gpt_oss(config: Config) -> DecoderSpec:
    config = _with_default_rope(config, _GPT_OSS_YARN).with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        attention_bias=True,
        rope_theta=150000.0,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
    )
    if config.number("swiglu_alpha", _QUICK_GELU_ALPHA) != _QUICK_GELU_ALPHA:
        config.refuse("swiglu_alpha")
    base = with_windows(llama(config), config, lambda layer: layer % 2 == 0)
    moe = read_experts(config, base.first(Mlp))
    expert = moe.expert.replace(
        activation=Activation.QUICK_GELU,
        limit=config.number("swiglu_limit", 7.0),
        bias=True,
        up=("mlp.experts.gate_up_proj",),
        down="mlp.experts.down_proj",
        interleaved=True,
        stacking=Stacking.INPUTS_FIRST,
    )
    moe = moe.replace(expert=expert, router="mlp.router", router_bias=True)
    return base.map(Mlp, lambda *_: moe).update(Attention, sinks="self_attn.sinks")


def olmo2(config: Config) -> DecoderSpec:
    base = llama(config.with_defaults(rms_norm_eps=1e-5))
    base = base.update(Attention, qk_norms=QK_NORMS, qk_norm_whole=True)
    return replace(base, wiring=Wiring.OUTPUT_NORM, names=SANDWICH_NAMES)


def olmo3(config: Config) -> DecoderSpec:
    """OLMo 2 with windows. Only the layers with full attention have their RoPE scaled."""
    config = config.with_defaults(sliding_window=4096, rope_theta=500000.0)
    base = with_windows(olmo2(config), config, lambda layer: (layer + 1) % 4 > 0)
    size = base.first(Attention).head_size
    full = read_rope(config, size, "full_attention")
    unscaled = config.with_values(rope_scaling=None)
    if not config.section("rope_parameters").has("sliding_attention"):
        unscaled = unscaled.with_values(rope_parameters=None, rope_theta=full.theta)
    local = read_rope(unscaled, size, "sliding_attention")
    ropes = [local if each.window else full for each in base.every(Attention)]
    return replace(base.by_layer(Attention, rope=ropes), max_length=full.max_length)


def minimax_m2(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128, rope_theta=5e6, rms_norm_eps=1e-6, max_position_embeddings=196608
    )
    config.refuse("shared_intermediate_size")
    config.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    base = mixtral(config.with_values(sliding_window=None))
    return base.update(Attention, qk_norms=QK_NORMS, qk_norm_whole=True).update(
        MoE,
        routing=Routing(Scoring.SIGMOID),
        selection_bias="block_sparse_moe.e_score_correction_bias",
    )


def smollm3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        rope_theta=2e6,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
    )
    base = llama(config)
    has_rope = _rope_layers(config, len(base.layers))
    if config.flag("use_sliding_window"):
        base = with_windows(base, config, lambda layer: not has_rope[layer])
    return base.map(Attention, lambda i, each: each if has_rope[i] else each.replace(rope=None))


def ministral3(config: Config) -> DecoderSpec:
    config = _with_default_rope(config, _MINISTRAL3_YARN).with_defaults(
        head_dim=128, sliding_window=None, rms_norm_eps=1e-5, max_position_embeddings=262144
    )
    # The RoPE flags replace `rope_scaling`, and leave what `rope_parameters` says of queries.
    key = "rope_parameters" if config.has("rope_parameters") else "rope_scaling"
    options, scaling = config.section(key), None
    if beta := options.optional_number("llama_4_scaling_beta"):
        scaling = QueryScaling(beta, options.integer("original_max_position_embeddings"))
    return mistral(config).update(Attention, query_scaling=scaling)


def llama4(config: Config) -> DecoderSpec:
    """Llama 4. If the checkpoint has a vision tower, only its text model is served."""
    config = config.text_model().with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        num_experts=16,
        num_experts_per_tok=1,
        attention_chunk_size=8192,
        rope_theta=500000.0,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
    )
    return _llama4_experts(_llama4_attention(llama(config), config), config)


def _llama4_attention(base: DecoderSpec, config: Config) -> DecoderSpec:
    """Layers with RoPE attend within chunks. The others see everything, with scaled queries."""
    count, [rope] = len(base.layers), base.ropes
    has_rope = is_chunked = _rope_layers(config, count)
    if config.has("layer_types"):
        is_chunked = config.choices("layer_types", _IS_CHUNKED, count)
    chunk, scaling = config.optional_integer("attention_chunk_size"), None
    if config.values.get("attn_temperature_tuning", True):  # the first uploads have 4 for true
        beta, period = config.number("attn_scale", 0.1), config.integer("floor_scale", 8192)
        scaling = QueryScaling(beta, period, offset=1)
    # The model's norm follows RoPE. A rotation keeps lengths, so it may come first, but it would
    # have cancelled the RoPE's amplitude.
    if normed := config.flag("use_qk_norm", True):
        rope = replace(rope, amplitude=1.0)
    return base.update(Attention, paired_rope=True, chunked=True).by_layer(
        Attention,
        window=[chunk if each else None for each in is_chunked],
        rope=[rope if each else None for each in has_rope],
        bare_qk_norm=[normed and each for each in has_rope],
        query_scaling=[None if each else scaling for each in has_rope],
    )


def _llama4_experts(base: DecoderSpec, config: Config) -> DecoderSpec:
    mlp, block = base.first(Mlp), "feed_forward"
    dense = mlp.replace(width=config.integer("intermediate_size_mlp", 16384)).under(block)
    moe = read_experts(config, mlp).replace(
        expert=mlp.replace(
            up=(f"{block}.experts.gate_up_proj",),
            down=f"{block}.experts.down_proj",
            stacking=Stacking.INPUTS_FIRST,
        ),
        router=f"{block}.router",
        routing=Routing(Scoring.SIGMOID, renormalize=False),
        weigh_inputs=True,
        shared=mlp.under(f"{block}.shared_expert"),
    )
    step = config.integer("interleave_moe_layer_step", 1)
    sparse = frozenset(range(step - 1, len(base.layers), step))
    if config.has("moe_layers"):
        sparse = config.indices("moe_layers")
    return base.map(Mlp, lambda layer, _: moe if layer in sparse else dense)


def _rope_layers(config: Config, count: int) -> tuple[bool, ...]:
    """Whether each layer has RoPE. Despite its name, `no_rope_layers` has 1 for those that do."""
    if config.values.get("no_rope_layers"):
        return config.flags("no_rope_layers", count)
    interval = config.integer("no_rope_layer_interval", 4)
    return tuple((layer + 1) % interval > 0 for layer in range(count))


def _with_default_rope(config: Config, parameters: dict[str, object]) -> Config:
    if config.has("rope_parameters") or config.has("rope_scaling"):
        return config
    return config.with_values(rope_parameters=parameters)
