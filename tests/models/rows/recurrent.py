"""Rows for the families in `specs/families/recurrent.py`."""

import math

from tests.models.rows.classic import GRANITE
from tests.models.rows.traits import (
    attention_off,
    experts_off,
    mlp_off,
    no_qk_norm,
    off,
    rms,
    sublayer_off,
    whole_rope,
)
from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.delta_rule import DeltaRule
from tgi_py.specs.layers.mamba import Mamba
from tgi_py.specs.layers.mamba2 import Mamba2
from tgi_py.specs.layers.short_conv import ShortConv
from tgi_py.specs.positions import Rope
from tgi_py.specs.routing import Scoring

# A head of 48 values has a whole block of the CPU's columns, and half of one.
DELTA_RULE = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 64}
NEMOTRON = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
    "routed_scaling_factor": 2.5,
}
GRANITE_4 = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 64,
    "intermediate_size": 32,
    "num_local_experts": 4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
}
LFM2 = {"layer_types": ["conv", "full_attention"]}
MAMBA = {"time_step_rank": 32, "intermediate_size": 160}  # its last group of channels is not full
MAMBA2 = {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": 16}


def with_rope(spec):
    pairs = spec.first(Attention).head_size // 2
    return spec.update(Attention, rope=Rope(10000.0, (1.0,) * pairs, spec.max_length))


def regrouped(spec):
    """The same tensors, with twice the key heads at half the size."""
    return spec.map(
        DeltaRule, lambda _, x: x.replace(key_heads=2 * x.key_heads, key_size=x.key_size // 2)
    )


ROWS = {
    "qwen3_5": ("qwen3_5_text", DELTA_RULE, [rms, whole_rope, no_qk_norm, regrouped]),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN_EXPERTS,
        [experts_off(renormalize=False), experts_off(shared_gate=None)],
    ),
    "qwen3_next": ("qwen3_next", QWEN_EXPERTS | {"mlp_only_layers": [0]}, [rms, regrouped]),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON,
        [
            with_rope,
            mlp_off(activation=Activation.RELU),
            sublayer_off(Mamba2, conv_bias=False),
            sublayer_off(Mamba2, groups=2, state_size=32),
            experts_off(scale=1.0),
            experts_off(shared=None),
        ],
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        GRANITE_4,
        [with_rope, experts_off(shared=None), *GRANITE],
    ),
    "granitemoehybrid-dense": (
        "granitemoehybrid",
        GRANITE_4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
        [attention_off(rope=None), sublayer_off(Mamba2, bias=False)],
    ),
    "lfm2": (
        "lfm2",
        LFM2 | {"conv_bias": True, "block_multiple_of": 32},
        [no_qk_norm, sublayer_off(ShortConv, bias=False)],
    ),
    "lfm2_moe": (
        "lfm2_moe",
        LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
        [experts_off(scoring=Scoring.SOFTMAX), experts_off(selection_bias=None)],
    ),
    "mamba": (
        "mamba",
        {"use_bias": True},
        [sublayer_off(Mamba, conv_bias=False), sublayer_off(Mamba, bias=False)],
    ),
    "falcon_mamba": ("falcon_mamba", MAMBA, [sublayer_off(Mamba, selection_eps=None)]),
    "mamba2": (
        "mamba2",
        MAMBA2 | {"time_step_limit": (0.5, 1.5)},
        [
            sublayer_off(Mamba2, step_limits=(0.0, 1.5)),
            sublayer_off(Mamba2, step_limits=(0.5, math.inf)),
            off(eps=0.1),
        ],
    ),
}
