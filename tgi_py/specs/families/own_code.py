"""Families that transformers lacks, whose uploads bring their own modelling code."""

from dataclasses import replace

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import Bias, read_shape, with_bias, with_rope, with_windows
from tgi_py.specs.families.llama_like import llama
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.positions import alibi_slopes
from tgi_py.specs.spec import DecoderSpec, Names, Skip

# Baichuan's four models share a `model_type` and differ in their code, so sizes tell them apart.
_BAICHUAN_13B_HIDDEN = 5120
_BAICHUAN_2_VOCABULARY = 125696  # version 1 has 64,000, and a fine-tune may add tokens


def baichuan(config: Config) -> DecoderSpec:
    """Baichuan 1 and 2. The 7B has RoPE and the 13B ALiBi; version 2 normalises its head's rows."""
    config = config.with_defaults(max_position_embeddings=config.integer("model_max_length", 4096))
    base = read_shape(config, grouped=False).update(Attention, qkv=("self_attn.W_pack",))
    base = replace(base, unit_head=base.vocab_size >= _BAICHUAN_2_VOCABULARY)
    if base.hidden == _BAICHUAN_13B_HIDDEN:
        return base.update(Attention, slopes=alibi_slopes(base.first(Attention).heads))
    return with_rope(base, config)


def qwen(config: Config) -> DecoderSpec:
    """The first Qwen, whose `intermediate_size` counts gate and up together."""
    # Beyond `seq_length` these two options begin to act, and we compute neither.
    if config.flag("use_dynamic_ntk", True) or config.flag("use_logn_attn", True):
        config = config.with_values(max_position_embeddings=config.integer("seq_length", 8192))
    inner = config.integer("intermediate_size", minimum=2) // 2
    base = read_shape(config, inner=inner, eps=("layer_norm_epsilon", 1e-6), grouped=False)
    base = with_rope(base, config).update(Attention, qkv=("attn.c_attn",), out="attn.c_proj")
    base = base.update(Mlp, up=("mlp.w2", "mlp.w1"), down="mlp.c_proj")
    if not config.flag("scale_attn_weights", True):
        base = base.update(Attention, scale=1.0)
    names = Names(
        prefix="transformer.",
        embedding="wte",
        final_norm="ln_f",
        layers="h",
        input_norm="ln_1",
        mlp_norm="ln_2",
    )
    bias = Bias.QKV if config.flag("no_bias", True) else Bias.BODY
    return replace(with_bias(base, bias), names=names)


def solar(config: Config) -> DecoderSpec:
    """Solar Pro: a Llama in which some layers' inputs are mixed with an earlier layer's."""
    base = with_windows(llama(config), config)
    _, weight = config.numbers("bskcn_tv", 2)  # the first is for training
    skips = []
    for saved, mixed in (("bskcn_1", "bskcn_3"), ("bskcn_2", "bskcn_4")):
        for target in sorted(config.indices(mixed)):
            sources = [layer for layer in config.indices(saved) if 0 <= layer <= target]
            if not sources or target >= len(base.layers):
                raise config.bad(mixed, f"layers that each follow one in `{saved}`")
            skips.append(Skip(max(sources), target, weight))
    return replace(base, skips=tuple(skips))
