"""The table of GGUF architectures: each one's config, tensor names and transforms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tgi_py.store.gguf import configs
from tgi_py.store.gguf.configs import RawConfig
from tgi_py.store.gguf.model import GgufModel

Names = Mapping[str, str]


_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


@dataclass(frozen=True, slots=True)
class Architecture:
    """How to undo llama.cpp's converter for one value of `general.architecture`.

    The tables go from GGUF's names to transformers'. A key is a module, whose ".weight" or ".bias"
    is kept, or else a whole tensor's name. In a stack's new name, `{}` is the expert's number.
    """

    config: Callable[[GgufModel], RawConfig]
    layer: Names
    outer: Names = field(default_factory=lambda: _OUTER)
    layers_prefix: str = "model.layers"
    paired_rope: bool = False  # Q's and K's rows were reordered so that RoPE's pairs are adjacent
    norms_plus_one: bool = False  # 1 was added to the norms' weights
    tiled_value_heads: bool = False  # the delta rule's value heads were dealt out by key head


def _mlp(module: str, suffix: str = "", names: str = "gate_proj up_proj down_proj") -> Names:
    parts = zip(("gate", "up", "down"), names.split(), strict=True)
    return {f"ffn_{part}{suffix}": f"{module}.{name}" for part, name in parts}


def _experts(block: str, router: str = "gate", names: str = "gate_proj up_proj down_proj") -> Names:
    return {"ffn_gate_inp": f"{block}.{router}", **_mlp(f"{block}.experts.{{}}", "_exps", names)}


def _attention(module: str) -> Names:
    names = {f"attn_{name}": f"{module}.{name}_proj" for name in "qkv"}
    norms = {f"attn_{name}_norm": f"{module}.{name}_norm" for name in "qk"}
    return {**names, **norms, "attn_output": f"{module}.o_proj"}


def _state_space(module: str) -> Names:
    names = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {key: f"{module}.{name}" for key, name in names.items()}


_BACKBONE = {**_OUTER, "token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
_LLAMA = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **_attention("self_attn"),
    **_mlp("mlp"),
}
_SANDWICH = {
    **_LLAMA,
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = {
    **_LLAMA,
    **_experts("block_sparse_moe", names="w1 w3 w2"),
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
}
_GRANITE = {**_LLAMA, **_experts("block_sparse_moe", "router.layer")}
_QWEN = {
    **_LLAMA,
    **_experts("mlp"),
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN3_5 = {
    **_QWEN,
    **_state_space("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}
_DEEPSEEK = {
    **_LLAMA,
    **_experts("mlp"),
    **_mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}
_GEMMA4 = {
    **_SANDWICH,
    **_mlp("experts.{}", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA4_OUTER = {
    **_OUTER,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GPT_OSS = {**_LLAMA, **_experts("mlp", "router"), "attn_sinks.weight": "self_attn.sinks"}
_LLAMA4 = {
    **_LLAMA,
    **_mlp("feed_forward"),
    **_experts("feed_forward", "router"),
    **_mlp("feed_forward.shared_expert", "_shexp"),
}
_PHI2 = {**_LLAMA, **_mlp("mlp", names="- fc1 fc2"), "attn_output": "self_attn.dense"}
_PHI3 = {**_LLAMA, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_LFM2 = {
    **_attention("self_attn"),
    **_mlp("feed_forward", names="w1 w3 w2"),
    **_experts("feed_forward", names="w1 w3 w2"),
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM2_OUTER = {**_OUTER, "token_embd_norm": "model.embedding_norm"}
_MAMBA2 = {"attn_norm": "norm", **_state_space("mixer")}
_MAMBA = {
    **_MAMBA2,
    "ssm_x": "mixer.x_proj",
    "ssm_dt": "mixer.dt_proj",
    "ssm_dt.bias": "mixer.dt_proj.bias",
}
_GRANITE_HYBRID = {
    **_GRANITE,
    **_state_space("mamba"),
    **_mlp("shared_mlp"),
    **_mlp("shared_mlp", "_shexp"),
}
_NEMOTRON_H = {
    **_MAMBA2,
    **_attention("mixer"),
    **_mlp("mixer"),
    **_experts("mixer"),
    **_mlp("mixer.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_NEMOTRON = Architecture(
    configs.nemotron_h, _NEMOTRON_H, _BACKBONE, "backbone.layers", paired_rope=True
)

# By `general.architecture`.
ARCHITECTURES = {
    "llama": Architecture(configs.llama, _MIXTRAL, paired_rope=True),
    "mistral3": Architecture(configs.mistral3, _LLAMA, paired_rope=True),
    "llama4": Architecture(configs.llama4, _LLAMA4),
    "smollm3": Architecture(configs.smollm3, _LLAMA, paired_rope=True),
    "granite": Architecture(configs.granite, _GRANITE, paired_rope=True),
    "granitemoe": Architecture(configs.granite, _GRANITE, paired_rope=True),
    "granitehybrid": Architecture(configs.granite_hybrid, _GRANITE_HYBRID, paired_rope=True),
    "qwen2": Architecture(configs.qwen2, _QWEN),
    "qwen2moe": Architecture(configs.qwen2_moe, _QWEN),
    "qwen2vl": Architecture(configs.qwen2, _QWEN),
    "qwen3": Architecture(configs.qwen3, _QWEN),
    "qwen3moe": Architecture(configs.qwen3_moe, _QWEN),
    "qwen3vl": Architecture(configs.qwen3, _QWEN),
    "qwen3vlmoe": Architecture(configs.qwen3_moe, _QWEN),
    "qwen3next": Architecture(configs.qwen3_5_moe, _QWEN3_5, norms_plus_one=True),
    "qwen35": Architecture(configs.qwen3_5, _QWEN3_5, norms_plus_one=True, tiled_value_heads=True),
    "qwen35moe": Architecture(
        configs.qwen3_5_moe, _QWEN3_5, norms_plus_one=True, tiled_value_heads=True
    ),
    "gemma": Architecture(configs.gemma, _LLAMA, norms_plus_one=True),
    "gemma2": Architecture(configs.gemma2, _SANDWICH, norms_plus_one=True),
    "gemma3": Architecture(configs.gemma3, _SANDWICH, norms_plus_one=True),
    "gemma4": Architecture(configs.gemma4, _GEMMA4, _GEMMA4_OUTER),
    "gpt-oss": Architecture(configs.gpt_oss, _GPT_OSS),
    "phi2": Architecture(configs.phi2, _PHI2, {**_OUTER, "output_norm": "model.final_layernorm"}),
    "phi3": Architecture(configs.phi3, _PHI3),
    "olmo2": Architecture(configs.olmo2, _SANDWICH),
    "command-r": Architecture(configs.cohere, _LLAMA),
    "cohere2": Architecture(configs.cohere2, _LLAMA),
    "starcoder2": Architecture(
        configs.starcoder2, {**_LLAMA, **_mlp("mlp", names="- c_fc c_proj")}
    ),
    "minimax-m2": Architecture(configs.minimax_m2, _MIXTRAL),
    "glm4moe": Architecture(configs.glm4_moe, _DEEPSEEK),
    "deepseek2": Architecture(configs.deepseek2, _DEEPSEEK),
    "lfm2": Architecture(configs.lfm2, _LFM2, _LFM2_OUTER),
    "lfm2moe": Architecture(configs.lfm2_moe, _LFM2, _LFM2_OUTER),
    "mamba": Architecture(configs.mamba, _MAMBA, _BACKBONE, "backbone.layers"),
    "mamba2": Architecture(configs.mamba2, _MAMBA2, _BACKBONE, "backbone.layers"),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
}
