"""Families with latent attention (MLA): DeepSeek's, and those built on it."""

from dataclasses import replace

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import read_experts, read_shape
from tgi_py.specs.families.experts import read_biased_experts, with_deepseek_layers, with_groups
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.latent_attention import LatentAttention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.positions import read_rope, scaling_options, yarn_mscale
from tgi_py.specs.spec import DecoderSpec

_IS_GROUPED = {"greedy": False, "group_limited_greedy": True}
_IS_SPARSE = {"dense": False, "sparse": True}


def deepseek_v2(config: Config) -> DecoderSpec:
    config = config.with_defaults(q_lora_rank=1536, num_experts=64, n_shared_experts=2)
    # DeepSeek's own code and transformers disagree on what the first does. No upload sets either.
    config.refuse("norm_topk_prob", "mlp_bias")
    config.choice("scoring_func", {"softmax": None}, "softmax")
    base = _latent_decoder(config, paired_rope=True)
    if not _has_experts(base, config):
        return base
    moe = read_experts(config, base.first(Mlp), "moe_intermediate_size")
    moe = moe.routed(renormalize=False, scale=config.number("routed_scaling_factor", 1.0))
    if config.choice("topk_method", _IS_GROUPED, "greedy"):
        moe = with_groups(moe, config, group_top=1)
    return with_deepseek_layers(base, config, moe)


def deepseek_v3(config: Config) -> DecoderSpec:
    """DeepSeek-V3 and R1, and Kimi K2. Of Kimi K2.5, only the text model is served."""
    config = config.text_model().with_defaults(
        q_lora_rank=1536,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
        max_position_embeddings=4096,
    )
    config.refuse("index_topk")  # V3.2's sparse attention, under V3's model type
    config.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    base = _latent_decoder(config, config.flag("rope_interleave", True))
    if not _has_experts(base, config):
        return base
    return with_deepseek_layers(base, config, read_biased_experts(config, base.first(Mlp)))


def glm4_moe_lite(config: Config) -> DecoderSpec:
    """GLM-4.7-Flash."""
    config = config.with_defaults(
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.8,
        first_k_dense_replace=1,
        rms_norm_eps=1e-5,
        max_position_embeddings=202752,
    )
    if not config.has("mlp_layer_types"):
        return deepseek_v3(config)
    sparse = deepseek_v3(config.with_values(first_k_dense_replace=0))
    dense = deepseek_v3(config.with_values(first_k_dense_replace=len(sparse.layers)))
    kinds = config.choices("mlp_layer_types", _IS_SPARSE, len(sparse.layers))
    layers = [(sparse if is_sparse else dense).layers[i] for i, is_sparse in enumerate(kinds)]
    return replace(sparse, layers=tuple(layers))


def minicpm3(config: Config) -> DecoderSpec:
    hidden, depth = config.integer("hidden_size"), config.integer("num_hidden_layers")
    if not config.has("v_head_dim"):
        config = config.with_values(v_head_dim=hidden // config.integer("num_attention_heads"))
    config = config.with_defaults(
        q_lora_rank=768,
        kv_lora_rank=256,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
        scale_depth=1.4,
        dim_model_base=256,
    )
    config.refuse("mlp_bias")
    return replace(
        _latent_decoder(config, paired_rope=False),
        embedding_scale=config.number("scale_emb", 12),
        residual_scale=config.number("scale_depth", depth**0.5) / depth**0.5,
        logit_scale=config.integer("dim_model_base", hidden) / hidden,
    )


def _has_experts(base: DecoderSpec, config: Config) -> bool:
    return config.integer("first_k_dense_replace", 0, minimum=0) < len(base.layers)


def _latent_decoder(config: Config, paired_rope: bool) -> DecoderSpec:
    """A dense Llama whose attention is latent."""
    latent, rotary = _even(config, "kv_lora_rank", 512), _even(config, "qk_rope_head_dim", 64)
    plain = config.integer("qk_nope_head_dim", 128)
    base = read_shape(config.with_values(head_dim=rotary), grouped=False)
    if not config.has("q_lora_rank"):
        config.refuse("attention_bias")
    attention = LatentAttention(
        heads=base.first(Attention).heads,
        query_rank=config.optional_integer("q_lora_rank"),
        latent_size=latent,
        plain_size=plain,
        rotary_size=rotary,
        value_size=config.integer("v_head_dim", 128),
        scale=(plain + rotary) ** -0.5 * _yarn_sharpening(config) ** 2,
        rope=read_rope(config.with_values(rotary_dim=rotary), rotary),
        paired_rope=paired_rope,
        bias=config.flag("attention_bias"),
        split_kv_up=config.flag("split_kv_b_proj"),  # set for a GGUF file
    )
    return replace(base.map(Attention, lambda *_: attention), max_length=attention.rope.max_length)


def _even(config: Config, key: str, default: int) -> int:
    if (size := config.integer(key, default)) % 2:
        raise config.bad(key, "an even number")
    return size


def _yarn_sharpening(config: Config) -> float:
    """What YaRN multiplies whole queries and keys by, and not their rotary parts alone."""
    options = scaling_options(config, config.section("rope_parameters"))
    mscale = options.optional_number("mscale_all_dim")
    return yarn_mscale(options.number("factor", 1.0), mscale) if mscale else 1.0
