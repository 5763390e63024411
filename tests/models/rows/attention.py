"""Rows for the families in `gemma4.py`, `latent.py` and `attention_variants.py`."""

from dataclasses import replace

from tests.models.rows.traits import (
    attention_off,
    expert_off,
    experts_off,
    like_first_layer,
    no_bias,
    no_qk_norm,
    no_window,
    off,
    sublayer_off,
    unnamed,
    usual_scale,
    whole_rope,
)
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.latent_attention import LatentAttention
from tgi_py.specs.routing import Scoring

WINDOW = {"sliding_window": 6}
ALTERNATING = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def rope_off(kind=Attention, **fields):
    def change(_, each):
        return each.replace(rope=each.rope and replace(each.rope, **fields))

    return lambda spec: spec.map(kind, change)


def reads_the_first_layers_cache(spec):
    return spec.map(Attention, lambda _, a: a.replace(kv_source=0) if a.kv_source == 2 else a)


def latent_off(**fields):
    return sublayer_off(LatentAttention, **fields)


def unsharpened(spec):
    first = spec.first(LatentAttention)
    return spec.update(LatentAttention, scale=(first.plain_size + first.rotary_size) ** -0.5)


GEMMA4 = WINDOW | {"head_dim": 16, "global_head_dim": 32, "layer_types": ALTERNATING}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [*ALTERNATING, "sliding_attention", *ALTERNATING],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 200.0,
        },
    },
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
DEEPSEEK = LATENT | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
DEEPSEEK_YARN = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 2.0}}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = LOCAL_EXPERTS | {
    "head_dim": 16,
    "intermediate_size": 64,
    "intermediate_size_mlp": 96,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 5,
    "floor_scale": 4,
    "attn_scale": 0.5,
}
MINISTRAL3_YARN = YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
OLMO3_ROPES = {"sliding_attention": {"rope_type": "default"}, "full_attention": YARN}

no_sinks, no_query_scaling = attention_off(sinks=None), attention_off(query_scaling=None)
no_shared_expert = experts_off(shared=None)

ROWS = {
    "gemma4": (
        "gemma4_text",
        GEMMA4_SMALL,
        [
            off(per_layer_input=None),
            unnamed("layer_scale"),
            reads_the_first_layers_cache,
            attention_off(bare_v_norm=False),
            rope_off(rotating_pairs=None),
            no_qk_norm,
            no_window,
            usual_scale,
            off(logit_cap=None),
        ],
    ),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE, [experts_off(expert_scales=None)]),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_LARGE, [attention_off(bare_v_norm=False)]),
    "gpt_oss": (
        "gpt_oss",
        WINDOW | LOCAL_EXPERTS | {"head_dim": 16, "intermediate_size": 32, "swiglu_limit": 1.5},
        [
            no_sinks,
            no_window,
            no_bias,
            rope_off(amplitude=1.0),
            experts_off(router_bias=False),
            expert_off(limit=7.0),
            expert_off(interleaved=False),
            expert_off(bias=False),
        ],
    ),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "topk_group": 1},
        [latent_off(paired_rope=False), experts_off(groups=1), experts_off(renormalize=True)],
    ),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | DEEPSEEK_YARN | {"attention_bias": True},
        [
            unsharpened,
            rope_off(LatentAttention, amplitude=1.0),
            latent_off(bias=False),
            experts_off(selection_bias=None),
            experts_off(scale=1.0),
            no_shared_expert,
        ],
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        DEEPSEEK
        | {"num_attention_heads": 5, "num_key_value_heads": 5, "v_head_dim": 32}
        | {"rope_interleave": False, "mlp_layer_types": ["sparse", "dense"]},
        [latent_off(paired_rope=True)],
    ),
    "minicpm3": (
        "minicpm3",
        LATENT | {"scale_emb": 3, "dim_model_base": 48, "scale_depth": 0.9},
        [off(embedding_scale=1), off(residual_scale=1), off(logit_scale=1)],
    ),
    "olmo2": ("olmo2", {}, [no_qk_norm, unnamed("output_norms")]),
    "olmo3": (
        "olmo3",
        WINDOW | {"layer_types": ALTERNATING, "rope_parameters": OLMO3_ROPES},
        [no_window, like_first_layer("rope")],
    ),
    "minimax_m2": (
        "minimax_m2",
        LOCAL_EXPERTS | {"head_dim": 32, "rotary_dim": 16, "intermediate_size": 64},
        [
            no_qk_norm,
            whole_rope,
            experts_off(selection_bias=None),
            experts_off(scoring=Scoring.SOFTMAX),
        ],
    ),
    "smollm3": (
        "smollm3",
        WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
        [like_first_layer("rope"), no_window],
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": MINISTRAL3_YARN | {"factor": 128.0}},
        [no_query_scaling],
    ),
    "llama4": (
        "llama4_text",
        LLAMA4,
        [
            attention_off(chunked=False),
            attention_off(bare_qk_norm=False),
            attention_off(paired_rope=False),
            no_query_scaling,
            like_first_layer("rope"),
            experts_off(weigh_inputs=False),
            no_shared_expert,
        ],
    ),
}
