"""Families with recurrent mixers: hybrids that also have attention, and the pure Mambas."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import (
    MAX_SIZE,
    Bias,
    read_experts,
    read_shape,
    with_bias,
    with_rope,
)
from tgi_py.specs.families.experts import read_biased_experts, read_granite_experts
from tgi_py.specs.families.llama_like import QK_NORMS, attention_bias, granite, qwen_experts
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.delta_rule import DeltaRule
from tgi_py.specs.layers.mamba import Mamba
from tgi_py.specs.layers.mamba2 import Mamba2
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import LatentExperts, MoE
from tgi_py.specs.layers.short_conv import ShortConv
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.routing import Scoring
from tgi_py.specs.spec import DecoderSpec, LayerSpec, Mixer, Names

# What the kernels can take.
_MAX_HEAD_SIZE = 256  # of a key, a value or a state
_MAX_TAPS = 16

_SILU = {"silu": None, "swish": None}  # the only activation that follows a convolution
_IS_RECURRENT = {
    **dict.fromkeys(("linear_attention", "mamba", "conv"), True),
    **dict.fromkeys(("full_attention", "attention"), False),
}
_NEMOTRON_LETTERS = {
    **dict.fromkeys(("linear_attention", "mamba"), "M"),
    **dict.fromkeys(("full_attention", "attention"), "*"),
    **{"mlp": "-", "moe": "E"},
}
# Older spellings, which take precedence.
_NEMOTRON_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
_BACKBONE = Names(
    prefix="backbone.", embedding="embeddings", final_norm="norm_f", input_norm="norm"
)
_MAMBA_LENGTH = 8192  # a pure Mamba has no last position, and its config states none


def qwen3_5(config: Config, interleaved: bool = False) -> DecoderSpec:
    """Qwen3.5's text model."""
    config = config.text_model().with_defaults(
        head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768
    )
    config.choice("hidden_act", _SILU, "silu")
    config.choice("output_gate_type", _SILU, "silu")  # of the delta rule; no tensor shows it
    base = with_bias(with_rope(read_shape(config), config), attention_bias(config))
    base = base.update(Attention, qk_norms=QK_NORMS, output_gate=True)
    heads, key_heads = _heads(config, ("linear_num_value_heads", 32), ("linear_num_key_heads", 16))
    mixer = DeltaRule(
        heads=heads,
        key_heads=key_heads,
        key_size=config.integer("linear_key_head_dim", 128, maximum=_MAX_HEAD_SIZE),
        value_size=config.integer("linear_value_head_dim", 128, maximum=_MAX_HEAD_SIZE),
        taps=config.integer("linear_conv_kernel_dim", 4, maximum=_MAX_TAPS),
        interleaved=interleaved,
    )
    period = config.integer("full_attention_interval", 4)
    recurrent = [(i + 1) % period > 0 for i in range(len(base.layers))]
    return replace(_with_mixer(base, config, mixer, recurrent), norm=NormKind.RMS_PLUS_ONE)


def qwen3_5_moe(config: Config) -> DecoderSpec:
    config = config.text_model().with_values(
        intermediate_size=1, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]
    )
    shared_width = config.integer("shared_expert_intermediate_size", 512)
    return qwen_experts(qwen3_5(config), config, shared_width)


def qwen3_next(config: Config) -> DecoderSpec:
    config = config.with_defaults(norm_topk_prob=True)
    base = qwen3_5(config, interleaved=True)
    if not config.optional_integer("num_experts"):
        return base
    return qwen_experts(base, config, config.integer("shared_expert_intermediate_size", 512))


def nemotron_h(config: Config) -> DecoderSpec:
    """Nemotron-H and Nemotron 3. A layer is one sublayer, and attention has no positions."""
    letters = _nemotron_letters(config)
    renamed = {key: config.values[old] for old, key in _NEMOTRON_KEYS.items() if config.has(old)}
    config = config.with_values(num_hidden_layers=len(letters), **renamed).with_defaults(
        head_dim=config.integer("attention_head_dim", 128),
        num_key_value_heads=8,
        max_position_embeddings=4096,
    )
    config.choice("mamba_hidden_act", _SILU, "silu")
    base = read_shape(
        config, eps=("layer_norm_epsilon", 1e-5), activation=("mlp_hidden_act", "relu2")
    )
    base = with_bias(base, Bias.MLP.when(config.flag("mlp_bias")))
    attention = base.first(Attention).replace(
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"), out="mixer.o_proj"
    )
    mixer = _read_mamba2(config, "mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    mlp = _ungated(base.first(Mlp), "mixer")
    layers = {"M": LayerSpec(mixer, None), "*": LayerSpec(attention, None)}
    layers["-"] = LayerSpec(None, mlp)
    if "E" in letters:
        layers["E"] = LayerSpec(None, _nemotron_experts(config, mlp))
    return replace(base, layers=tuple(layers[letter] for letter in letters), names=_BACKBONE)


def granite_hybrid(config: Config) -> DecoderSpec:
    """Granite 4. Every layer has `shared_mlp`, with or without routed experts beside it."""
    config = config.with_defaults(num_experts=8, num_experts_per_tok=2)
    config.choice("hidden_act", _SILU, "silu")
    base = granite(config)
    if config.values.get("position_embedding_type") != "rope":
        base = base.update(Attention, rope=None)
    heads, groups = _heads(config, ("mamba_n_heads", 128), ("mamba_n_groups", 1))
    head_size, rest = divmod(config.integer("mamba_expand", 2) * base.hidden, heads)
    if rest or head_size > _MAX_HEAD_SIZE:
        expected = f"a divisor of the expanded size, for heads of up to {_MAX_HEAD_SIZE}"
        raise config.bad("mamba_n_heads", expected)
    mixer = Mamba2(
        heads=heads,
        groups=groups,
        head_size=head_size,
        state_size=config.integer("mamba_d_state", 256, maximum=_MAX_HEAD_SIZE),
        taps=config.integer("mamba_d_conv", 4, maximum=_MAX_TAPS),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
        step_limits=_step_limits(config),
        module="mamba",
    )
    shared = base.first(Mlp).replace(
        width=config.integer("shared_intermediate_size", 1024),
        bias=False,
        up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
    )
    feed_forward: Mlp | MoE = shared
    if config.flag("split_shared_mlp"):  # set for a GGUF file, which has gate and up apart
        feed_forward = shared = shared.under("shared_mlp")
    if config.optional_integer("num_experts"):
        feed_forward = read_granite_experts(config, base.first(Mlp)).replace(shared=shared)
    base = base.map(Mlp, lambda *_: feed_forward)
    return _with_mixer(base, config, mixer, [True] * len(base.layers))


def lfm2(config: Config) -> DecoderSpec:
    width = config.optional_integer("block_ff_dim") or config.integer("intermediate_size", 12288)
    config = config.with_defaults(block_ffn_dim_multiplier=1.0)
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.has("block_ffn_dim_multiplier"):
            width = int(config.number("block_ffn_dim_multiplier", maximum=MAX_SIZE) * width)
            width += -width % config.integer("block_multiple_of", 256)
    return _lfm2(config, width)


def lfm2_moe(config: Config) -> DecoderSpec:
    base = _lfm2(config, config.integer("intermediate_size"))
    moe = read_experts(config, base.first(Mlp), "moe_intermediate_size")
    moe = moe.replace(
        expert=_numbered(moe.expert, "feed_forward.experts.{}"),
        router="feed_forward.gate",
        selection_bias="feed_forward.expert_bias" if config.flag("use_expert_bias", True) else None,
    ).routed(
        scoring=Scoring.SIGMOID,
        eps=1e-6,
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
    )
    dense_layers = config.integer("num_dense_layers", 2, minimum=0)
    return base.map(Mlp, lambda i, mlp: mlp if i < dense_layers else moe)


def mamba(config: Config) -> DecoderSpec:
    if config.has("ssm_cfg") and not config.has("model_type"):
        return _first_mamba(config)
    hidden = config.integer("hidden_size")
    is_auto = config.values.get("time_step_rank") in (None, "auto")
    mixer = Mamba(
        width=config.integer("intermediate_size", config.integer("expand", 2) * hidden),
        state_size=config.integer("state_size", 16, maximum=_MAX_HEAD_SIZE),
        step_rank=-(-hidden // 16) if is_auto else config.integer("time_step_rank"),
        taps=config.integer("conv_kernel", 4, maximum=_MAX_TAPS),
        conv_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
    )
    return _only(mixer, config, tied=True)


def falcon_mamba(config: Config) -> DecoderSpec:
    return mamba(config).update(Mamba, selection_eps=config.number("mixer_rms_eps", 1e-6))


def mamba2(config: Config) -> DecoderSpec:
    return _only(_read_mamba2(config, "num_heads", "head_dim", "state_size"), config, tied=False)


def _read_mamba2(config: Config, heads_key: str, head_size_key: str, state_size_key: str) -> Mamba2:
    heads, groups = _heads(config, (heads_key, 128), ("n_groups", 8))
    return Mamba2(
        heads=heads,
        groups=groups,
        head_size=config.integer(head_size_key, 64, maximum=_MAX_HEAD_SIZE),
        state_size=config.integer(state_size_key, 128, maximum=_MAX_HEAD_SIZE),
        taps=config.integer("conv_kernel", 4, maximum=_MAX_TAPS),
        conv_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
        step_limits=_step_limits(config),
    )


def _first_mamba(config: Config) -> DecoderSpec:
    """The form that the `mamba_ssm` package saves, as in state-spaces/mamba-130m."""
    config.refuse("d_intermediate", "attn_layer_idx")
    if not config.flag("rms_norm", True):
        raise config.bad("rms_norm", "true")
    options = config.section("ssm_cfg")
    options.choice("layer", {"Mamba1": None}, "Mamba1")
    vocab_size = config.integer("vocab_size")
    config = config.with_values(
        model_type="mamba",
        vocab_size=vocab_size + -vocab_size % config.integer("pad_vocab_size_multiple", 8),
        state_size=options.integer("d_state", 16),
        conv_kernel=options.integer("d_conv", 4),
        time_step_rank=options.values.get("dt_rank"),
        expand=options.integer("expand", 2),
        use_conv_bias=options.flag("conv_bias", True),
        use_bias=options.flag("bias"),
        tie_word_embeddings=config.flag("tie_embeddings", True),
    )
    return replace(mamba(config), names=replace(_BACKBONE, embedding="embedding"))


def _with_mixer(
    base: DecoderSpec, config: Config, mixer: Mixer, recurrent: Iterable[bool]
) -> DecoderSpec:
    """Puts `mixer` in place of attention, in the layers that the config's `layer_types` names.

    `recurrent` is the family's rule, for configs that do not list them.
    """
    key = "layers_block_type" if config.has("layers_block_type") else "layer_types"
    if config.has(key):
        recurrent = config.choices(key, _IS_RECURRENT, len(base.layers))
    chosen = list(recurrent)
    return base.map(Attention, lambda i, attention: mixer if chosen[i] else attention)


def _only(mixer: Mixer, config: Config, tied: bool) -> DecoderSpec:
    """A model whose every layer is this mixer alone."""
    config.choice("hidden_act", _SILU, "silu")
    return DecoderSpec(
        vocab_size=config.integer("vocab_size"),
        hidden=config.integer("hidden_size"),
        max_length=config.integer("max_position_embeddings", _MAMBA_LENGTH),
        layers=(LayerSpec(mixer, None),) * config.integer("num_hidden_layers", maximum=MAX_SIZE),
        eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", tied),
        names=_BACKBONE,
    )


def _heads(config: Config, heads: tuple[str, int], shared: tuple[str, int]) -> tuple[int, int]:
    """The number of heads, and of the key heads that they share. Each is a key and its default."""
    num_heads, num_shared = config.integer(*heads, maximum=MAX_SIZE), config.integer(*shared)
    if num_heads % num_shared:
        raise config.bad(shared[0], f"a divisor of `{heads[0]}`, {num_heads}")
    return num_heads, num_shared


def _step_limits(config: Config) -> tuple[float, float]:
    if not config.has(key := "time_step_limit"):
        return 0.0, math.inf
    # transformers 5 writes infinity as an object, since JSON has none.
    limits = [
        math.inf if x == {"__float__": "Infinity"} else x for x in _as_list(config.values[key])
    ]
    is_pair = len(limits) == 2 and all(type(x) in (int, float) for x in limits)
    if not (is_pair and 0 <= limits[0] <= limits[1]):
        raise config.bad(key, "the least and the greatest time step, such as [0.0, Infinity]")
    low, high = (float(x) if x < 1e30 else math.inf for x in limits)
    return low, high


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _nemotron_letters(config: Config) -> str:
    """Each layer's kind: M for Mamba-2, * for attention, - for an MLP and E for experts."""
    for key in ("layers_block_type", "layer_types"):
        if config.has(key):
            count = max(len(_as_list(config.values[key])), 1)
            return "".join(config.choices(key, _NEMOTRON_LETTERS, count))
    pattern = config.values.get("hybrid_override_pattern")
    if not (isinstance(pattern, str) and pattern and set(pattern) <= set("M*-E")):
        raise config.bad("hybrid_override_pattern", "a letter for each layer: M, *, - or E")
    return pattern


def _nemotron_experts(config: Config, dense: Mlp) -> MoE:
    moe = read_biased_experts(config, dense, "mixer")
    shared = dense.replace(width=config.integer("moe_shared_expert_intermediate_size"))
    latent = config.optional_integer("moe_latent_size")
    names = "mixer.fc1_latent_proj", "mixer.fc2_latent_proj"
    return moe.replace(
        expert=_ungated(moe.expert, "mixer.experts.{}"),
        shared=_ungated(shared, "mixer.shared_experts"),
        latent=LatentExperts(latent, *names, dense.bias) if latent else None,
    )


def _ungated(mlp: Mlp, module: str) -> Mlp:
    return mlp.replace(gated=False, up=(f"{module}.up_proj",), down=f"{module}.down_proj")


def _numbered(mlp: Mlp, module: str) -> Mlp:
    return mlp.replace(up=(f"{module}.w1", f"{module}.w3"), down=f"{module}.w2")


def _lfm2(config: Config, width: int) -> DecoderSpec:
    config = config.with_defaults(rope_theta=1e6, max_position_embeddings=128000)
    if config.has("tie_embedding"):
        config = config.with_values(tie_word_embeddings=config.flag("tie_embedding"))
    base = with_rope(read_shape(config, inner=width, eps=("norm_eps", 1e-5), tied=True), config)
    qk_norms = "self_attn.q_layernorm", "self_attn.k_layernorm"
    base = base.update(Attention, qk_norms=qk_norms, out="self_attn.out_proj")
    base = base.map(Mlp, lambda _, mlp: _numbered(mlp, "feed_forward"))
    mixer = ShortConv(
        taps=config.integer("conv_L_cache", 3, maximum=_MAX_TAPS), bias=config.flag("conv_bias")
    )
    layers = range(len(base.layers))
    attending = config.indices("full_attn_idxs") if config.has("full_attn_idxs") else layers
    return replace(
        _with_mixer(base, config, mixer, [i not in attending for i in layers]),
        names=Names(final_norm="embedding_norm", input_norm="operator_norm", mlp_norm="ffn_norm"),
    )
