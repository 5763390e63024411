"""Gemma 4's text model. `specs.vision` has its vision tower; an audio tower is not served."""

from dataclasses import replace

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import (
    read_experts,
    read_kv_heads,
    read_shape,
    with_bias,
    with_windows,
)
from tgi_py.specs.families.llama_like import QK_NORMS, SANDWICH_NAMES, attention_bias
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import BranchNorms, MoE
from tgi_py.specs.per_layer_input import PerLayerInput
from tgi_py.specs.positions import read_rope
from tgi_py.specs.spec import DecoderSpec, Wiring

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def gemma4(config: Config) -> DecoderSpec:
    config = config.text_model().with_defaults(
        vocab_size=262144,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=512,
        hidden_size_per_layer_input=256,
    )
    if config.values.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        config.refuse("use_bidirectional_attention")
    base = read_shape(config, activation=("hidden_activation", "gelu_pytorch_tanh"), tied=True)
    base = with_windows(with_bias(base, attention_bias(config)), config, lambda i: (i + 1) % 6 > 0)
    last = len(base.layers) - 1  # it has full attention, whatever the config says
    base = base.map(Attention, lambda i, each: each.replace(window=None) if i == last else each)
    base = base.map(Attention, lambda i, each: _attention(config, i, each))
    spec = replace(
        _with_shared_kv(base, config),
        wiring=Wiring.SANDWICH,
        names=replace(SANDWICH_NAMES, layer_scale="layer_scalar"),
        embedding_scale=base.hidden**0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        per_layer_input=_per_layer_input(base, config),
    )
    if config.flag("enable_moe_block"):
        return spec.map(Mlp, lambda _, dense: _experts_beside(dense, config))
    return spec


def gemma4_unified(config: Config) -> DecoderSpec:
    """The 12B model, whose config has no keys for per-layer inputs or experts."""
    config = config.text_model().with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _attention(config: Config, layer: int, base: Attention) -> Attention:
    """Layers with full attention have wider heads, and may have fewer, whose V is their K."""
    full = base.window is None
    values_are_keys = full and config.flag("attention_k_eq_v")
    sizes, size, kv_heads = _layer_config(config, layer), base.head_size, base.kv_heads
    if sizes is not None:
        size = sizes.integer("head_dim", size)
        if sizes.has("num_key_value_heads"):
            kv_heads = read_kv_heads(sizes, "num_key_value_heads", base.heads)
    elif full:
        size = config.integer("global_head_dim", 512)
        if values_are_keys and config.has("num_global_key_value_heads"):
            kv_heads = read_kv_heads(config, "num_global_key_value_heads", base.heads)
    if size % 2:
        raise config.bad("per_layer_config" if sizes else "global_head_dim", "an even head size")

    ropes = config if config.has("rope_parameters") else config.with_values(rope_parameters=_ROPES)
    if full:
        rope = read_rope(ropes, size, "full_attention")
    else:  # the RoPE flags leave these layers alone
        rope = read_rope(ropes.with_values(rope_scaling=None), size, "sliding_attention")
    q, k, v = base.qkv
    return base.replace(
        head_size=size,
        kv_heads=kv_heads,
        scale=1.0,
        rope=rope,
        qkv=(q, k, k if values_are_keys else v),
        qk_norms=QK_NORMS,
        bare_v_norm=True,
    )


def _layer_config(config: Config, layer: int) -> Config | None:
    """The layer's own sizes, if the config gives them by layer, as transformers saves it."""
    if not config.has("per_layer_config"):
        return None
    layers = config.section("per_layer_config")
    by_index = {str(key).lstrip("0") or "0": key for key in layers.values}
    sizes = layers.section(by_index.get(str(layer), ""))
    sizes.refuse(*sizes.values.keys() - _PER_LAYER_KEYS)
    return sizes


def _with_shared_kv(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """The last layers read the cache of the last layer before them that has the same window."""
    layers = list(spec.every(Attention))
    first = len(layers) - config.integer("num_kv_shared_layers", 0, minimum=0, maximum=len(layers))
    sources = {each.window: i for i, each in enumerate(layers[:first])}
    for each in layers[first:]:
        if each.window not in sources or layers[sources[each.window]] != each:
            expected = "a number that leaves each kind of layer one with keys of its own"
            raise config.bad("num_kv_shared_layers", expected)
    spec = spec.map(
        Attention,
        lambda i, each: each if i < first else each.replace(kv_source=sources[each.window]),
    )
    if not config.flag("use_double_wide_mlp"):
        return spec
    return spec.map(Mlp, lambda i, mlp: mlp if i < first else mlp.replace(width=2 * mlp.width))


def _per_layer_input(base: DecoderSpec, config: Config) -> PerLayerInput | None:
    if not (width := config.optional_integer("hidden_size_per_layer_input")):
        return None
    vocab_size = config.integer("vocab_size_per_layer_input", 262144)
    if vocab_size < base.vocab_size:
        raise config.bad("vocab_size_per_layer_input", f"at least `vocab_size`, {base.vocab_size}")
    return PerLayerInput(width, vocab_size, base.first(Mlp).activation)


def _experts_beside(dense: Mlp, config: Config) -> MoE:
    """The dense MLP stays, as the shared expert."""
    chosen = config.integer("top_k_experts", maximum=config.integer("num_experts"))
    moe = read_experts(
        config.with_values(num_experts_per_tok=chosen), dense, "moe_intermediate_size"
    )
    return moe.replace(
        expert=moe.expert.replace(up=("experts.gate_up_proj",), down="experts.down_proj"),
        router="router.proj",
        expert_scales="router.per_expert_scale",
        shared=dense,
        branch_norms=BranchNorms(),
    )
