"""Rebuilds each family's config.json from a GGUF file's metadata.

The converter leaves out what llama.cpp knows by the architecture's name, so that is restated here.
"""

from collections.abc import Sequence
from typing import Any

from tgi_py.store.gguf.model import GgufModel

RawConfig = dict[str, Any]

_SOFTMAX, _SIGMOID = 1, 2  # values of `expert_gating_func`
_UNROTATED_FACTOR = 1e20  # Gemma 4's file gives a pair that does not rotate a factor above this
# The 27B models scale queries by hidden / heads, and not by the head's size.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def llama(model: GgufModel) -> RawConfig:
    """Also Mistral and Mixtral, whose sliding window the converter drops."""
    config = _decoder(model, "llama")
    if model.metadata.integer(".expert_count", 0, minimum=0):
        return config | _experts(model) | {"model_type": "mixtral"}
    return config


def mistral3(model: GgufModel) -> RawConfig:
    config, metadata = _decoder(model, "ministral3"), model.metadata
    rope = config["rope_parameters"]
    if mscale := metadata.optional_number(".rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale}
    rope["llama_4_scaling_beta"] = metadata.optional_number(".attention.temperature_scale")
    return config


def llama4(model: GgufModel) -> RawConfig:
    config = _decoder(model, "llama4_text") | _experts(model) | _rope_layers(model)
    if model.metadata.integer(".attention.sliding_window", 1, minimum=0) == 0:
        config |= {"attention_chunk_size": None, "no_rope_layers": [1] * model.num_layers}
    return config | {
        "intermediate_size": config["moe_intermediate_size"],
        "intermediate_size_mlp": config["intermediate_size"],
        "moe_layers": _indices(model.layers_with("ffn_gate_inp.weight")),
        "use_qk_norm": config["num_experts"] != 128,  # Maverick has none
    }


def smollm3(model: GgufModel) -> RawConfig:
    return _decoder(model, "smollm3") | _rope_layers(model)


def granite(model: GgufModel) -> RawConfig:
    config, metadata = _decoder(model, "granite"), model.metadata
    if metadata.integer(".expert_count", 0, minimum=0):
        config |= _experts(model) | {"model_type": "granitemoe"}
    return config | {
        "attention_multiplier": metadata.optional_number(".attention.scale")
        or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.optional_number(".embedding_scale"),
        "residual_multiplier": metadata.optional_number(".residual_scale"),
        "logits_scaling": metadata.optional_number(".logit_scale"),
    }


def qwen2(model: GgufModel) -> RawConfig:
    return _decoder(model, "qwen2")


def qwen3(model: GgufModel) -> RawConfig:
    return _decoder(model, "qwen3")


def qwen2_moe(model: GgufModel) -> RawConfig:
    config = _decoder(model, "qwen2_moe") | _qwen_experts(model, renormalize=False)
    return config | {"qkv_bias": model.has("attn_q.bias", "attn_qkv.bias")}


def qwen3_moe(model: GgufModel) -> RawConfig:
    return _decoder(model, "qwen3_moe") | _qwen_experts(model, renormalize=True)


def qwen3_5(model: GgufModel) -> RawConfig:
    metadata = model.metadata
    heads = metadata.integer(".ssm.time_step_rank")
    return _decoder(model, "qwen3_5_text") | {
        "layer_types": _recurrent_layers(model, "ssm_out.weight"),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": metadata.integer(".ssm.group_count"),
        "linear_key_head_dim": metadata.integer(".ssm.state_size"),
        "linear_value_head_dim": metadata.integer(".ssm.inner_size") // heads,
        "linear_conv_kernel_dim": metadata.integer(".ssm.conv_kernel"),
    }


def qwen3_5_moe(model: GgufModel) -> RawConfig:
    """Also Qwen3-Next, whose fused projections the converter has taken apart."""
    config = qwen3_5(model) | _qwen_experts(model, renormalize=True)
    return config | {"model_type": "qwen3_5_moe_text"}


def gemma(model: GgufModel) -> RawConfig:
    return _decoder(model, "gemma")


def gemma2(model: GgufModel, period: int = 2) -> RawConfig:
    config, metadata = _decoder(model, "gemma2") | _windows(model, period), model.metadata
    scalar = config["head_dim"]
    if model.num_layers == _GEMMA_27B_LAYERS.get(metadata.architecture):
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": metadata.optional_number(".attn_logit_softcapping"),
        "final_logit_softcapping": metadata.optional_number(".final_logit_softcapping"),
    }


def gemma3(model: GgufModel) -> RawConfig:
    config = gemma2(model, period=6)
    ropes = _two_ropes(model, config["rope_parameters"], local_theta=1e4)
    return config | {"model_type": "gemma3_text", "rope_parameters": ropes}


def gemma4(model: GgufModel) -> RawConfig:
    metadata, count = model.metadata, model.num_layers
    config = _common(model, "gemma4_text") | _windows(model, 6)
    widths = metadata.by_layer(".feed_forward_length", count)
    kv_heads = metadata.by_layer(".attention.head_count_kv", count)
    is_full = [kind == "full_attention" for kind in config["layer_types"]]
    head_size = metadata.integer(".attention.key_length")
    if "rope_freqs" not in model.factors:
        raise metadata.damaged("lacks the tensor rope_freqs.weight")
    rotating = sum(factor < _UNROTATED_FACTOR for factor in model.factors["rope_freqs"])
    full_rope = {
        "rope_type": "proportional",
        "rope_theta": metadata.number(".rope.freq_base"),
        "partial_rotary_factor": 2 * rotating / head_size,
    }
    has_keys, has_values = (model.layers_with(f"attn_{name}.weight") for name in "kv")
    config |= {
        "num_attention_heads": model.size(".attention.head_count"),
        "num_key_value_heads": kv_heads[0],
        "head_dim": metadata.integer(".attention.key_length_swa"),
        "per_layer_config": {
            str(layer): {"head_dim": head_size, "num_key_value_heads": kv_heads[layer]}
            for layer in _indices(is_full)
        },
        "attention_k_eq_v": has_keys != has_values,
        "rope_parameters": _two_ropes(model, full_rope, local_theta=1e4),
        "num_kv_shared_layers": metadata.integer(".attention.shared_kv_layers", 0, minimum=0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.integer(
            ".embedding_length_per_layer_input", 0, minimum=0
        ),
        "vocab_size_per_layer_input": model.shapes.get("per_layer_token_embd.weight", [None])[0],
        "final_logit_softcapping": metadata.optional_number(".final_logit_softcapping"),
    }
    if model.has("ffn_gate_inp.weight"):
        config |= _experts(model)
        config |= {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}
    return config


def gpt_oss(model: GgufModel) -> RawConfig:
    config = _decoder(model, "gpt_oss") | _windows(model, 2) | _experts(model)
    config["rope_parameters"].setdefault("truncate", False)
    return config | {"intermediate_size": config["moe_intermediate_size"]}


def phi2(model: GgufModel) -> RawConfig:
    config = _decoder(model, "phi")
    return config | {"layer_norm_eps": config["rms_norm_eps"]}


def phi3(model: GgufModel) -> RawConfig:
    return _decoder(model, "phi3") | _windows(model, 0)


def olmo2(model: GgufModel) -> RawConfig:
    config = _decoder(model, "olmo2") | _windows(model, 4)
    if not config["sliding_window"]:
        return config
    rope = config["rope_parameters"]
    ropes = _two_ropes(model, rope, rope["rope_theta"])
    return config | {"model_type": "olmo3", "rope_parameters": ropes}


def cohere(model: GgufModel) -> RawConfig:
    config = _decoder(model, "cohere")
    return config | {
        "layer_norm_eps": config["rms_norm_eps"],
        "logit_scale": model.metadata.optional_number(".logit_scale") or 1.0,
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def cohere2(model: GgufModel) -> RawConfig:
    return cohere(model) | _windows(model, 4) | {"model_type": "cohere2"}


def starcoder2(model: GgufModel) -> RawConfig:
    config = _decoder(model, "starcoder2")
    return config | {"norm_epsilon": config["rms_norm_eps"], "use_bias": config["mlp_bias"]}


def minimax_m2(model: GgufModel) -> RawConfig:
    return _decoder(model, "minimax_m2") | _experts(model)


def glm4_moe(model: GgufModel) -> RawConfig:
    config = _decoder(model, "glm4_moe") | _deepseek_experts(model)
    return config | {"use_qk_norm": model.has("attn_q_norm.weight")}


def deepseek2(model: GgufModel) -> RawConfig:
    """DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash."""
    metadata = model.metadata
    rotary = metadata.integer(".rope.dimension_count")
    suffix = "_mla" if metadata.has(".attention.key_length_mla") else ""  # since April 2025
    rope = _rope(model)
    if mscale := metadata.optional_number(".rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * mscale, 6))
    config = _common(model, "deepseek_v3") | _deepseek_experts(model)
    config |= {
        "num_attention_heads": model.size(".attention.head_count"),
        "intermediate_size": model.size(".feed_forward_length"),
        "q_lora_rank": metadata.integer(".attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": metadata.integer(".attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": metadata.integer(f".attention.key_length{suffix}") - rotary,
        "v_head_dim": metadata.integer(f".attention.value_length{suffix}"),
        "split_kv_b_proj": model.has("attn_k_b.weight"),
        "attention_bias": model.has("attn_output.bias"),
        "rope_parameters": rope,
    }
    is_biased = model.has("exp_probs_b.bias")
    if metadata.integer(".expert_gating_func", _SIGMOID if is_biased else _SOFTMAX) == _SOFTMAX:
        config |= {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    return config


def lfm2(model: GgufModel) -> RawConfig:
    config = _decoder(model, "lfm2")
    return config | {
        "layer_types": _recurrent_layers(model, "shortconv.conv.weight"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": model.metadata.integer(".shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
    }


def lfm2_moe(model: GgufModel) -> RawConfig:
    config = lfm2(model) | _experts(model)
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": model.metadata.integer(".leading_dense_block_count", 0, minimum=0),
        "use_expert_bias": model.has("exp_probs_b.bias"),
        "routed_scaling_factor": model.metadata.optional_number(".expert_weights_scale"),
    }


def mamba(model: GgufModel) -> RawConfig:
    metadata = model.metadata
    is_falcon = metadata.get(".ssm.dt_b_c_rms", bool, False)
    config = _common(model, "falcon_mamba" if is_falcon else "mamba") | _state_space(model)
    return config | {
        "max_position_embeddings": None,  # the converter's is arbitrary
        "intermediate_size": metadata.integer(".ssm.inner_size"),
        "time_step_rank": metadata.integer(".ssm.time_step_rank"),
    }


def mamba2(model: GgufModel) -> RawConfig:
    heads, head_size, groups = _mamba2_heads(model)
    config = _common(model, "mamba2") | _state_space(model) | {"max_position_embeddings": None}
    return config | {"num_heads": heads, "head_dim": head_size, "n_groups": groups}


def granite_hybrid(model: GgufModel) -> RawConfig:
    config, mixer, metadata = granite(model), _state_space(model), model.metadata
    heads, head_size, groups = _mamba2_heads(model)
    has_rope = metadata.get(".rope.scaling.finetuned", bool, True)
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": _recurrent_layers(model, "ssm_out.weight"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_experts": config.get("num_experts", 0),
        "shared_intermediate_size": metadata.integer(
            ".expert_shared_feed_forward_length", config["intermediate_size"]
        ),
        "split_shared_mlp": True,
        "mamba_n_heads": heads,
        "mamba_n_groups": groups,
        "mamba_expand": heads * head_size // config["hidden_size"],
        "mamba_d_state": mixer["state_size"],
        "mamba_d_conv": mixer["conv_kernel"],
        "mamba_conv_bias": mixer["use_conv_bias"],
        "mamba_proj_bias": mixer["use_bias"],
    }


def nemotron_h(model: GgufModel) -> RawConfig:
    config = _decoder(model, "nemotron_h") | _state_space(model)
    heads, head_size, groups = _mamba2_heads(model)
    letters = ["-"] * model.num_layers
    for letter, tensor in (("M", "ssm_out"), ("*", "attn_output"), ("E", "ffn_gate_inp")):
        for layer in _indices(model.layers_with(f"{tensor}.weight")):
            letters[layer] = letter
    if "E" in letters:
        config |= _deepseek_experts(model) | {
            "moe_shared_expert_intermediate_size": model.size(".expert_shared_feed_forward_length"),
            "moe_latent_size": model.metadata.integer(".moe_latent_size", 0, minimum=0),
        }
    if "-" in letters:
        config["intermediate_size"] = model.shape(f"blk.{letters.index('-')}.ffn_up.weight")[0]
    return config | {
        "hybrid_override_pattern": "".join(letters),
        "ssm_state_size": config["state_size"],
        "mamba_num_heads": heads,
        "mamba_head_dim": head_size,
        "n_groups": groups,
    }


def _common(model: GgufModel, model_type: str) -> RawConfig:
    metadata = model.metadata
    rms, plain = ".attention.layer_norm_rms_epsilon", ".attention.layer_norm_epsilon"
    return {
        "model_type": model_type,
        "vocab_size": model.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in model.shapes,
        "hidden_size": metadata.integer(".embedding_length"),
        "num_hidden_layers": model.num_layers,
        "max_position_embeddings": metadata.integer(".context_length"),
        "rms_norm_eps": metadata.number(rms, metadata.optional_number(plain)),
    }


def _decoder(model: GgufModel, model_type: str) -> RawConfig:
    """The keys of a Llama."""
    config, metadata = _common(model, model_type), model.metadata
    if not (heads := model.size(".attention.head_count")):
        raise metadata.bad(".attention.head_count", "a number above 0")
    head_size = metadata.integer(".attention.key_length", max(config["hidden_size"] // heads, 1))
    kv_key, width_key = ".attention.head_count_kv", ".feed_forward_length"
    return config | {
        "num_attention_heads": heads,
        "num_key_value_heads": (model.size(kv_key) if metadata.has(kv_key) else 0) or heads,
        "head_dim": head_size,
        # A model whose every layer has experts need not state one.
        "intermediate_size": (model.size(width_key) if metadata.has(width_key) else 0) or 1,
        "rotary_dim": metadata.integer(".rope.dimension_count", head_size, minimum=0) or head_size,
        "rope_parameters": _rope(model),
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias"),
        "mlp_bias": model.has("ffn_down.bias"),
    }


def _rope(model: GgufModel) -> RawConfig:
    metadata, factors, scaling = model.metadata, model.factors, ".rope.scaling."
    rope: RawConfig = {"rope_theta": metadata.number(".rope.freq_base", 1e4)}
    original = metadata.integer(f"{scaling}original_context_length", 0, minimum=0) or None
    if "rope_factors_long" in factors:
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "long_factor": factors["rope_factors_long"],
            "short_factor": factors.get("rope_factors_short"),
            "attention_factor": metadata.optional_number(f"{scaling}attn_factor"),
        }
    # As in llama.cpp, a factor with no type is linear. The oldest files have another key for it.
    factor = metadata.number(f"{scaling}factor", metadata.number(".rope.scale_linear", 0.0))
    kind = metadata.get(f"{scaling}type", str, "linear")
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and "rope_freqs" in factors):
        raise metadata.unsupported(f"scales RoPE by {kind!r:.40}")
    if kind == "yarn" and factor:
        rope |= {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": metadata.optional_number(f"{scaling}yarn_attn_factor"),
            "beta_fast": metadata.optional_number(f"{scaling}yarn_beta_fast"),
            "beta_slow": metadata.optional_number(f"{scaling}yarn_beta_slow"),
        }
        if metadata.has(f"{scaling}yarn_truncate"):
            rope["truncate"] = metadata.get(f"{scaling}yarn_truncate", bool)
        return rope
    linear = factor if kind == "linear" and factor else 1.0
    if "rope_freqs" in factors:  # Llama 3.1's scaling, of which only the result is stored
        divisors = [linear * each for each in factors["rope_freqs"]]
        return rope | {"rope_type": "divisors", "divisors": divisors}
    return rope | ({"rope_type": "linear", "factor": linear} if linear != 1 else {})


def _two_ropes(model: GgufModel, full: RawConfig, local_theta: float) -> RawConfig:
    local = {"rope_theta": model.metadata.number(".rope.freq_base_swa", local_theta)}
    return {"full_attention": full, "sliding_attention": local}


def _rope_layers(model: GgufModel) -> RawConfig:
    """Without the key, the family's rule applies."""
    if not model.metadata.has(key := ".attention.rope_pattern"):
        return {}
    return {"no_rope_layers": list(map(int, model.metadata.array(key, bool, model.num_layers)))}


def _windows(model: GgufModel, period: int) -> RawConfig:
    """Every `period`-th layer has full attention, unless the file has a pattern. 0 is none."""
    metadata, key = model.metadata, ".attention.sliding_window_pattern"
    window = metadata.integer(".attention.sliding_window", 0, minimum=0)
    if metadata.is_array(key):
        sliding = metadata.array(key, bool, model.num_layers)
    else:
        period = metadata.integer(key, period, minimum=0)
        sliding = [not period or (layer + 1) % period > 0 for layer in range(model.num_layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in sliding]
    return {"sliding_window": window or None, "layer_types": kinds}


def _recurrent_layers(model: GgufModel, tensor: str) -> list[str]:
    return ["linear_attention" if each else "full_attention" for each in model.layers_with(tensor)]


def _experts(model: GgufModel) -> RawConfig:
    config: RawConfig = {
        "num_experts": model.metadata.integer(".expert_count"),
        "num_experts_per_tok": model.size(".expert_used_count"),
    }
    # From the tensors, since early files lack the keys for these widths.
    for key, tensor in (("moe", "ffn_down_exps"), ("shared_expert", "ffn_down_shexp")):
        for layer in _indices(model.layers_with(f"{tensor}.weight"))[:1]:
            config[f"{key}_intermediate_size"] = model.shape(f"blk.{layer}.{tensor}.weight")[-1]
    if "moe_intermediate_size" not in config:
        raise model.metadata.damaged("has no stacked experts, like files from before April 2024")
    return config


def _qwen_experts(model: GgufModel, renormalize: bool) -> RawConfig:
    dense = _indices(model.layers_with("ffn_down.weight"))
    return _experts(model) | {"norm_topk_prob": renormalize, "mlp_only_layers": dense}


def _deepseek_experts(model: GgufModel) -> RawConfig:
    metadata = model.metadata
    groups = metadata.integer(".expert_group_count", 0, minimum=0) or 1
    return _experts(model) | {
        "first_k_dense_replace": metadata.integer(".leading_dense_block_count", 0, minimum=0),
        "n_shared_experts": metadata.integer(".expert_shared_count", 0, minimum=0),
        "norm_topk_prob": metadata.get(".expert_weights_norm", bool, False),
        "routed_scaling_factor": metadata.optional_number(".expert_weights_scale") or 1.0,
        "n_group": groups,
        "topk_group": metadata.integer(".expert_group_used_count", 0, minimum=0) or groups,
    }


def _state_space(model: GgufModel) -> RawConfig:
    metadata = model.metadata
    return {
        "layer_norm_epsilon": _common(model, "")["rms_norm_eps"],
        "state_size": metadata.integer(".ssm.state_size"),
        "conv_kernel": metadata.integer(".ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
    }


def _mamba2_heads(model: GgufModel) -> tuple[int, int, int]:
    """The number of heads, their size, and the number of groups."""
    metadata = model.metadata
    heads = metadata.integer(".ssm.time_step_rank")
    head_size = metadata.integer(".ssm.inner_size") // heads
    return heads, head_size, metadata.integer(".ssm.group_count")


def _indices(flags: Sequence[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
