"""Rows for the families in `mixtures.py`."""

from tests.models.rows.traits import (
    attention_off,
    experts_off,
    no_bias,
    no_qk_norm,
    off,
    rms,
    whole_rope,
)
from tgi_py.specs.routing import Scoring

GLM = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "use_qk_norm": True,
    "attention_bias": True,
}
DBRX = {
    "d_model": 64,  # transformers sizes the experts before it reads `hidden_size`
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 300.0},
    "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},  # transformers reads this
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0, 2.0, 2.5],
    "long_factor": [4.0] * 8,
    "short_mscale": 1.3,
    "long_mscale": 1.3,
    "original_max_position_embeddings": 256,
}
PHIMOE = {
    "num_local_experts": 6,
    "router_jitter_noise": 0.3,
    "attention_bias": True,
    "lm_head_bias": True,
    "rope_parameters": LONGROPE,
}

ROWS = {
    "glm4_moe": (
        "glm4_moe",
        GLM,
        [
            experts_off(selection_bias=None),
            experts_off(groups=1, chosen_groups=1),
            experts_off(group_top=1),
            experts_off(scoring=Scoring.SOFTMAX),
            experts_off(renormalize=False),
            experts_off(scale=1.0),
            experts_off(shared=None),
            no_qk_norm,
            no_bias,
            whole_rope,
        ],
    ),
    "dbrx": ("dbrx", DBRX, [experts_off(renormalize=False), attention_off(clip=None), rms]),
    "phimoe": (
        "phimoe",
        PHIMOE,
        [experts_off(margin=0.0), experts_off(scoring=Scoring.SOFTMAX), off(head_bias=False), rms],
    ),
}
