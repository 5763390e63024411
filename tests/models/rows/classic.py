"""Rows for the families in `llama_like.py` and `gpt_like.py`."""

from tests.models.rows.traits import (
    attention_off,
    experts_off,
    like_first_layer,
    mlp_off,
    no_bias,
    no_qk_norm,
    no_slopes,
    no_window,
    off,
    rms,
    sequential,
    stacked,
    unnamed,
    unscaled_slopes,
    usual_scale,
    whole_rope,
)
from tgi_py.specs.activation import Activation
from tgi_py.specs.spec import Wiring

BIASED = {"attention_bias": True}
GRANITE = [off(embedding_scale=1), off(residual_scale=1), off(logit_scale=1), usual_scale]
SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
LINEAR_GLOBALS = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}

ROWS = {
    "llama": ("llama", {}, [attention_off(paired_rope=True)]),
    "llama-biased": ("llama", BIASED | {"mlp_bias": True, "tie_word_embeddings": True}, [no_bias]),
    "mistral": ("mistral", {"head_dim": 32}, [no_window]),
    "mixtral": ("mixtral", {"sliding_window": 9}, [experts_off(renormalize=False), no_window]),
    "qwen2": ("qwen2", {}, [no_bias, like_first_layer("window")]),
    "qwen2_moe": (
        "qwen2_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1]},
        [experts_off(shared=None), experts_off(renormalize=True), no_window],
    ),
    "qwen3": ("qwen3", BIASED, [no_qk_norm, no_window, no_bias]),
    "qwen3_moe": ("qwen3_moe", {"decoder_sparse_step": 2}, [experts_off(renormalize=False)]),
    "gemma": ("gemma", {}, [rms, off(embedding_scale=1), mlp_off(activation=Activation.SILU)]),
    "gemma2": (
        "gemma2",
        {},
        [
            attention_off(cap=None),
            off(logit_cap=None),
            unnamed("output_norms"),
            usual_scale,
            like_first_layer("window"),
        ],
    ),
    "gemma3": ("gemma3_text", LINEAR_GLOBALS, [no_qk_norm, like_first_layer("rope"), no_window]),
    "phi": ("phi", {}, [whole_rope, off(head_bias=False), rms]),
    "phi-qk-tied": ("phi", {"qk_layernorm": True, "tie_word_embeddings": True}, [no_qk_norm]),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.75},
        [attention_off(interleaved=True), whole_rope],
    ),
    "granite": ("granite", BIASED | {"mlp_bias": True}, GRANITE),
    "granitemoe": ("granitemoe", {}, [experts_off(renormalize=False), *GRANITE]),
    "cohere": ("cohere", {}, [attention_off(paired_rope=False), off(logit_scale=1), rms]),
    "cohere-qk": ("cohere", {"use_qk_norm": True}, [no_qk_norm]),
    "cohere2": ("cohere2", {}, [like_first_layer("rope"), no_window]),
    "starcoder2": ("starcoder2", {}, [no_window, no_bias, rms]),
    "falcon-7b": ("falcon", {}, [rms]),
    "falcon-40b": ("falcon", NEW_FALCON, [stacked, off(wiring=Wiring.PARALLEL)]),
    "falcon-11b": ("falcon", NEW_FALCON | {"num_ln_in_parallel_attn": 1}, [stacked]),
    "falcon-rw": (
        "falcon",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
        [unscaled_slopes, stacked, no_bias],
    ),
    "gpt_bigcode": ("gpt_bigcode", {}, [unnamed("positions")]),
    "gpt_bigcode-mha": ("gpt_bigcode", {"multi_query": False}, [stacked]),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [usual_scale, no_bias]),
    "gpt_neox": ("gpt_neox", {}, [sequential, whole_rope, stacked]),
    "gpt_neox-sequential": ("gpt_neox", {"use_parallel_residual": False}, [no_bias]),
    "gptj": ("gptj", {}, [attention_off(paired_rope=False), whole_rope, off(head_bias=False)]),
    "opt": ("opt", {}, [mlp_off(activation=Activation.GELU), unnamed("final_norm")]),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}, [sequential]),
    "opt-bare": (
        "opt",
        {
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            "_remove_final_layer_norm": True,
        },
        [unnamed("positions")],
    ),
    "bloom": ("bloom", SIX_HEADS, [no_slopes, unnamed("embedding_norm"), stacked]),
    "bloom-normed": ("bloom", {"apply_residual_connection_post_layernorm": True}, [sequential]),
    "mpt": (
        "mpt",
        SIX_HEADS | {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.4}},
        [no_slopes, attention_off(clip=None), usual_scale],
    ),
}
