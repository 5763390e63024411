"""Files that llama.cpp's own converter and quantiser made, against transformers."""

import pytest
from safetensors.torch import load_file, save_file

from tests.models.compare import TOLERANCE, distance, error_of, generate_scored, prompt, start
from tests.models.test_qwen_vl import wrapper
from tests.store.starting import edit_json, warnings
from tests.support import llama_cpp
from tests.support.gguf_files import save_distinct, stored_values, with_values_of
from tgi_py.store.gguf.architectures import ARCHITECTURES

pytestmark = [pytest.mark.slow, llama_cpp.needs_llama_cpp]


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 300.0, **parameters}}


# K-quants need rows of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {"query_pre_attn_scalar": 32}
GEMMA4 = {"sliding_window": 6, "head_dim": 32, "global_head_dim": 64}
LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
DELTA = {
    "head_dim": 32, "layer_types": [LINEAR, FULL], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 128,
}  # fmt: skip
DELTA_MOE = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 96}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
GROUPED |= {"routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
LATENT = GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
LATENT |= {"qk_rope_head_dim": 8, "v_head_dim": 16}
NEMOTRON = {"num_hidden_layers": 3, "head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 64}
NEMOTRON |= {"n_groups": 4, "ssm_state_size": 16, "chunk_size": 16}
HYBRID = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16}
HYBRID |= {"mamba_chunk_size": 16, "residual_multiplier": 0.6, "attention_multiplier": 0.2}

# By name: the architecture, the family, and the changes to its tiny config. A config keeps to what
# a GGUF file can state: the converter drops Mistral's and Qwen's windows, for one.
MODELS = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama", {"tie_word_embeddings": True} | rope(
        rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "mistral": ("llama", "mistral", NO_WINDOW | {"head_dim": 32} | rope(
        rope_type="linear", factor=2.0)),
    "mixtral": ("llama", "mixtral", {}),
    "ministral3": ("mistral3", "ministral3", {"head_dim": 32} | rope(
        rope_type="yarn", factor=128.0, original_max_position_embeddings=4, mscale=1.0,
        mscale_all_dim=1.0, llama_4_scaling_beta=0.5)),
    "llama4": ("llama4", "llama4_text", LOCAL_EXPERTS | {
        "head_dim": 32, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2,
        "num_hidden_layers": 4}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", {}),
    "granitemoe": ("granitemoe", "granitemoe", {}),
    "granitehybrid": ("granitehybrid", "granitemoehybrid", HYBRID | LOCAL_EXPERTS | {
        "shared_intermediate_size": 64}),
    "granitehybrid-dense": ("granitehybrid", "granitemoehybrid", HYBRID | {
        "shared_intermediate_size": 256, "num_local_experts": 0, "num_experts_per_tok": 0}),
    "qwen2": ("qwen2", "qwen2", NO_WINDOW | rope(rope_type="yarn", **SCALED)),
    "qwen2_moe": ("qwen2moe", "qwen2_moe", NO_WINDOW),
    "qwen3": ("qwen3", "qwen3", NO_WINDOW),
    "qwen3_moe": ("qwen3moe", "qwen3_moe", {"moe_intermediate_size": 256}),
    "qwen3_5": ("qwen35", "qwen3_5_text", DELTA),
    "qwen3_5_moe": ("qwen35moe", "qwen3_5_moe_text", DELTA_MOE),
    "qwen3_next": ("qwen3next", "qwen3_next", DELTA_MOE),
    "gemma": ("gemma", "gemma", {}),
    "gemma2": ("gemma2", "gemma2", GEMMA),
    "gemma3": ("gemma3", "gemma3_text", GEMMA | {
        "sliding_window_pattern": 6, "num_hidden_layers": 6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": ("gemma4", "gemma4_text", GEMMA4 | {
        "layer_types": [LOCAL, FULL, LOCAL, FULL], "num_hidden_layers": 4,
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 320, "final_logit_softcapping": 6.0}),
    "gemma4-moe": ("gemma4", "gemma4_text", GEMMA4 | {
        "layer_types": [LOCAL, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4,
        "top_k_experts": 2, "moe_intermediate_size": 32}),
    "gpt_oss": ("gpt-oss", "gpt_oss", LOCAL_EXPERTS | {"sliding_window": 6, "head_dim": 64}),
    "phi": ("phi2", "phi", {"num_key_value_heads": 4, "intermediate_size": 1024}),
    "phi3": ("phi3", "phi3", {}),
    "phi3-long": ("phi3", "phi3", {"original_max_position_embeddings": 16} | rope(
        rope_type="longrope", partial_rotary_factor=0.25, long_factor=[1.0, 2, 3, 4, 5, 6, 7, 8],
        short_factor=[1.5] * 8)),
    "olmo2": ("olmo2", "olmo2", {}),
    "olmo3": ("olmo2", "olmo3", {"sliding_window": 6, "layer_types": [LOCAL, FULL],
        "rope_parameters": {
            LOCAL: {"rope_type": "default"}, FULL: {"rope_type": "yarn", **SCALED}}}),
    "cohere": ("command-r", "cohere", {"use_qk_norm": True}),
    "cohere2": ("cohere2", "cohere2", {"sliding_window_pattern": 4, "num_hidden_layers": 4}),
    "starcoder2": ("starcoder2", "starcoder2", NO_WINDOW),
    "minimax_m2": ("minimax-m2", "minimax_m2", LOCAL_EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
    "glm4_moe": ("glm4moe", "glm4_moe", GROUPED | {
        "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True}),
    "deepseek_v2": ("deepseek2", "deepseek_v2", LATENT | {
        "q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek2", "deepseek_v3", LATENT | {"q_lora_rank": 32} | rope(
        rope_type="yarn", mscale=0.7, mscale_all_dim=0.7, **SCALED)),
    "lfm2": ("lfm2", "lfm2", {"layer_types": ["conv", FULL], "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2moe", "lfm2_moe", EXPERTS | {
        "layer_types": ["conv", FULL], "num_experts": 4, "num_dense_layers": 1}),
    "mamba": ("mamba", "mamba", {"intermediate_size": 512}),
    "falcon_mamba": ("mamba", "falcon_mamba", {"intermediate_size": 512}),
    "mamba2": ("mamba2", "mamba2", {
        "num_heads": 8, "head_dim": 64, "n_groups": 2, "state_size": 16, "chunk_size": 16,
        "intermediate_size": 512}),
    "nemotron_h": ("nemotron_h", "nemotron_h", NEMOTRON | {
        "layers_block_type": [LINEAR, FULL, "mlp"]}),
    "nemotron_h_moe": ("nemotron_h_moe", "nemotron_h", NEMOTRON | EXPERTS | {
        "layers_block_type": [LINEAR, "moe", FULL], "n_routed_experts": 4, "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5}),
}  # fmt: skip
# What the converter reads from a published config.json, and transformers no longer saves.
PUBLISHED_KEYS = {
    "cohere2": {"rotary_pct": 1.0},
    "granitemoehybrid": {"layer_types": HYBRID["layer_types"]},
    "deepseek_v2": {"q_lora_rank": 0},  # llama-quantize wants the key, unless there are 27 layers
}


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """By name, for the tests that were chosen: the folder with the GGUF files, and the model."""
    calls = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    made = {}
    for name in {params["model"] for params in calls if params.get("model") in list(MODELS)}:
        folder, (_, family, changes) = tmp_path_factory.mktemp(name), MODELS[name]
        made[name] = folder, save_distinct(folder, family, **WIDE | changes)
        edit_json(folder / "config.json", **PUBLISHED_KEYS.get(family, {}))
    llama_cpp.convert_tiny(folder for folder, _ in made.values())
    return made


def test_every_architecture_has_a_model():
    with_towers = {"qwen2vl", "qwen3vl", "qwen3vlmoe"}
    assert {row[0] for row in MODELS.values()} | with_towers == set(ARCHITECTURES)


def test_a_vision_model_serves_text_and_says_so(tmp_path, caplog):
    families = "qwen2_vl", "qwen3_vl", "qwen3_vl_moe"
    oracles = {tmp_path / family: wrapper(family, tmp_path / family) for family in families}
    weights = tmp_path / "qwen3_vl_moe/model.safetensors"  # its published experts are transposed
    saved = load_file(weights).items()
    save_file({k: v.mT.contiguous() if ".experts." in k else v.clone() for k, v in saved}, weights)
    llama_cpp.convert_tiny(oracles)
    for folder, oracle in oracles.items():
        assert not (failure := folder / "failure.txt").exists(), failure.read_text()
        assert error_of(folder / "F32.gguf", oracle) < TOLERANCE
    assert ["Only text is served" in warning for warning in warnings(caplog)] == [True] * 3


@pytest.mark.parametrize("model", MODELS)
def test_logprobs_are_those_of_transformers_on_the_files_values(converted, caplog, model):
    folder, oracle = converted[model]
    failure, exact = folder / "failure.txt", folder / "F32.gguf"
    assert not failure.exists(), failure.read_text()
    assert MODELS[model][0].encode() in exact.read_bytes()[:128]
    assert error_of(exact, oracle) < TOLERANCE
    assert error_of(folder / "fused.gguf", oracle) < TOLERANCE
    rounded = llama_cpp.quantize(exact, "MXFP4_MOE" if model == "gpt_oss" else "Q4_K_M")
    assert {"Q4_K", "MXFP4"} & {kind.name for kind, _ in stored_values(rounded).values()}
    driver, prompts = start(rounded), [prompt(37), prompt(3)]
    outs = generate_scored(driver, prompts)
    assert distance(with_values_of(oracle, exact, rounded), prompts, outs) < TOLERANCE
    assert driver.model.weight_bytes <= 1.15 * rounded.stat().st_size  # nothing was widened
    assert not warnings(caplog)
