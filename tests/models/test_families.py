"""Every family against transformers, and each of its traits shown to matter to the comparison."""

from dataclasses import replace
from itertools import repeat

import pytest

from tests.models.compare import (
    MOVED,
    TOLERANCE,
    distance,
    error_after_prefix_hit_and_preemption,
    error_of,
    generate_scored,
    prompt,
    start,
)
from tgi_py.specs import FAMILIES
from tgi_py.specs.activation import Activation
from tgi_py.specs.spec import Bias, Experts, NormKind, Wiring


def off(**fields):
    return lambda spec: replace(spec, **fields)


def unnamed(module):
    return lambda spec: replace(spec, names=replace(spec.names, **{module: None}))


def experts_off(**fields):
    def change(mlp):
        return replace(mlp, **fields) if isinstance(mlp, Experts) else mlp

    return lambda spec: spec.by_layer(mlp=[change(layer.mlp) for layer in spec.layers])


def like_first_layer(field):
    return lambda spec: spec.by_layer(**{field: repeat(getattr(spec.layers[0], field))})


def no_window(spec):
    return spec.by_layer(window=repeat(None))


def usual_scale(spec):
    return spec.by_layer(scale=repeat(spec.head_size**-0.5))


def whole_rope(spec):
    rope = replace(spec.ropes[0], divisors=(1.0,) * (spec.head_size // 2))
    return spec.by_layer(rope=repeat(rope))


def unscaled_slopes(spec):
    return replace(spec, slopes=tuple(slope * spec.head_size**0.5 for slope in spec.slopes))


no_bias, no_qk_norm = off(bias=Bias.NONE), unnamed("qk_norms")
stacked, no_slopes = off(interleaved=False), off(slopes=None)
rms, sequential = off(norm=NormKind.RMS), off(wiring=Wiring.SEQUENTIAL)
BIASED = {"attention_bias": True}
GRANITE = [off(embedding_scale=1), off(residual_scale=1), off(logit_scale=1), usual_scale]
SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
LINEAR_GLOBALS = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}

# name: (family, changes to its tiny config, ways to switch off one of its traits)
ROWS = {
    "llama": ("llama", {}, [off(paired_rope=True)]),
    "llama-biased": ("llama", BIASED | {"mlp_bias": True, "tie_word_embeddings": True}, [no_bias]),
    "mistral": ("mistral", {"head_dim": 32}, [no_window]),
    "mixtral": ("mixtral", {"sliding_window": 9}, [experts_off(renormalize=False), no_window]),
    "qwen2": ("qwen2", {}, [no_bias, like_first_layer("window")]),
    "qwen2_moe": (
        "qwen2_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1]},
        [experts_off(shared_width=None), experts_off(renormalize=True), no_window],
    ),
    "qwen3": ("qwen3", BIASED, [no_qk_norm, no_window, no_bias]),
    "qwen3_moe": ("qwen3_moe", {"decoder_sparse_step": 2}, [experts_off(renormalize=False)]),
    "gemma": ("gemma", {}, [rms, off(embedding_scale=1), off(activation=Activation.SILU)]),
    "gemma2": (
        "gemma2",
        {},
        [
            off(attention_cap=None),
            off(logit_cap=None),
            unnamed("output_norms"),
            usual_scale,
            like_first_layer("window"),
        ],
    ),
    "gemma3": ("gemma3_text", LINEAR_GLOBALS, [no_qk_norm, like_first_layer("rope"), no_window]),
    "phi": ("phi", {}, [whole_rope, off(bias=Bias.BODY), rms]),
    "phi-qk-tied": ("phi", {"qk_layernorm": True, "tie_word_embeddings": True}, [no_qk_norm]),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75}, [off(interleaved=True), whole_rope]),
    "granite": ("granite", BIASED | {"mlp_bias": True}, GRANITE),
    "granitemoe": ("granitemoe", {}, [experts_off(renormalize=False), *GRANITE]),
    "cohere": ("cohere", {}, [off(paired_rope=False), off(logit_scale=1), rms]),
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
    "gptj": ("gptj", {}, [off(paired_rope=False), whole_rope, off(bias=Bias.MLP)]),
    "opt": ("opt", {}, [off(activation=Activation.GELU), unnamed("final_norm")]),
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
        [no_slopes, off(clip=None), usual_scale],
    ),
}


def test_every_family_has_a_row():
    tested = {FAMILIES[family] for family, _, _ in ROWS.values()}
    assert tested | {FAMILIES["phi-msft"]} == set(FAMILIES.values())  # it is in test_spellings


# Without a GPU, "auto" is the CPU back end.
@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("row", ROWS)
def test_logprobs_are_those_of_transformers(tiny, row, kernels):
    family, changes, _ = ROWS[row]
    folder, oracle = tiny(family, **changes)
    driver, prompts = start(folder, kernels=kernels), [prompt(37), prompt(3)]
    assert distance(oracle, prompts, generate_scored(driver, prompts)) < TOLERANCE
    assert error_after_prefix_hit_and_preemption(driver, oracle) < TOLERANCE


@pytest.mark.parametrize("row", ROWS)
def test_the_comparison_fails_without_each_trait(tiny, monkeypatch, row):
    family, changes, traits = ROWS[row]
    whole = FAMILIES[family]
    for number, trait in enumerate(traits):
        monkeypatch.setitem(FAMILIES, family, lambda config, trait=trait: trait(whole(config)))
        assert error_of(*tiny(family, **changes), (12,), 1) > MOVED, f"trait {number}"
