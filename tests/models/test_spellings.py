"""The same model, saved in the other ways that uploads have it."""

import re

import pytest
import torch

from tests.models.compare import MOVED, TOLERANCE, error_of, resaved
from tests.support.runner import Driver
from tests.support.tiny import randomize, tiny_model, write_tokenizer

SHAPE = ("hidden_size", "num_attention_heads", "num_hidden_layers")
NEW = ("rope_parameters", "layer_types")
FALCON = (*SHAPE, *NEW, "new_decoder_architecture", "num_kv_heads", "num_key_value_heads")
FALCON += ("ffn_hidden_size", "activation", "num_ln_in_parallel_attn", "tie_word_embeddings")
OWN_CODE = {"auto_map": {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}}
OLD_FALCON = OWN_CODE | {"hidden_size": 64, "n_head": 4, "n_layer": 2}
LINEAR = {"rope_type": "linear", "factor": 8.0}

# name: (family, its tiny config's changes, the old keys, the new keys that they stand for)
CONFIGS = {
    "early-llama": (
        "llama",
        {"num_key_value_heads": 4},
        {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 512, "pad_token_id": -1},
        (*NEW, "model_type", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    ),
    "qwen2": ("qwen2", {}, {"rope_theta": 10000, "rope_scaling": None}, NEW),
    "qwen2-window-off": ("qwen2", {"use_sliding_window": False}, {"sliding_window": 4}, NEW),
    "qwen2_moe": ("qwen2_moe", {}, {}, (*NEW, "qkv_bias", "mlp_only_layers")),
    "gemma-gelu": ("gemma", {}, {"hidden_act": "gelu"}, (*NEW, "tie_word_embeddings")),
    "gemma2": ("gemma2", {}, {}, NEW),
    "gemma3": (
        "gemma3_text",
        {"rope_scaling": LINEAR, "rope_local_base_freq": 300.0},
        {"rope_scaling": LINEAR, "rope_local_base_freq": 300, "sliding_window_pattern": 2},
        NEW,
    ),
    "cohere2": ("cohere2", {}, {"sliding_window_pattern": 2}, NEW),
    "mixtral": ("mixtral", {}, {}, NEW),
    "phi": ("phi", {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.25}, NEW),
    "gpt_neox": (
        "gpt_neox",
        {"rotary_pct": 0.5, "rotary_emb_base": 200},
        {"rotary_pct": 0.5, "rotary_emb_base": 200},
        NEW,
    ),
    "bloom": ("bloom", {}, {"n_embed": 64, "num_attention_heads": 4}, ("hidden_size", "n_head")),
    "falcon-7b": ("falcon", {}, OLD_FALCON | {"model_type": "RefinedWebModel"}, FALCON),
    "falcon-40b": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        OLD_FALCON | {"model_type": "RefinedWeb", "n_head_kv": 2},
        (*FALCON, "multi_query"),
    ),
    "mpt": (
        "mpt",
        {},
        OWN_CODE | {"attn_config": {"alibi": True, "attn_impl": "triton", "clip_qkv": None}},
        ("layer_norm_epsilon", "tie_word_embeddings"),
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_old_configs(tiny, tmp_path, name):
    family, changes, old, new = CONFIGS[name]
    folder, oracle = tiny(family, **changes)
    assert error_of(resaved(folder, tmp_path, old, new), oracle) < TOLERANCE


def test_a_known_family_stays_on_our_kernels_when_its_code_is_trusted(tiny, tmp_path):
    folder = resaved(tiny("mpt")[0], tmp_path, OWN_CODE)
    assert Driver(folder, kernels="reference", trust_remote_code=True).model.paged


def renamed(*rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        ("gpt2", r"^transformer\.", ""),
        ("bloom", r"^transformer\.", ""),
        ("opt", r"^model\.", ""),
        ("gpt_neox", r"^embed_out", "lm_head"),
        ("gemma", r"^model\.embed_tokens", "lm_head"),
    ],
)
def test_other_prefixes_and_names_for_the_head(tiny, tmp_path, family, pattern, replacement):
    folder, oracle = tiny(family)
    resaved(folder, tmp_path, tensors=renamed((pattern, replacement)))
    assert error_of(tmp_path, oracle) < TOLERANCE


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe"])
def test_experts_stacked_as_transformers_holds_them(tiny, tmp_path, family):
    folder, oracle = tiny(family)
    assert any(name.endswith("experts.gate_up_proj") for name in oracle.state_dict())
    resaved(folder, tmp_path, tensors=lambda _: oracle.state_dict())
    assert error_of(tmp_path, oracle) < TOLERANCE


def test_a_tied_head_that_was_saved_too_is_held_once(tiny, tmp_path):
    folder, oracle = tiny("gemma")
    head = oracle.lm_head.weight.detach().clone()
    resaved(folder, tmp_path, tensors=lambda tensors: tensors | {"lm_head.weight": head})
    once, twice = (Driver(path, kernels="reference").model for path in (folder, tmp_path))
    assert twice.weight_bytes == once.weight_bytes == sum(p.nbytes for p in oracle.parameters())


def test_a_saved_head_that_differs_outranks_the_tie_in_the_config(tiny, tmp_path, caplog):
    folder, oracle = tiny("llama")
    assert error_of(resaved(folder, tmp_path, {"tie_word_embeddings": True}), oracle) < TOLERANCE
    assert "they differ" in caplog.text


def test_the_first_phi_uploads(tiny, tmp_path):
    folder, oracle = tiny("phi", num_key_value_heads=4)

    def old_tensors(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            qkv = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("self_attn.q_proj", "mixer.Wqkv")] = torch.cat(qkv)
        return renamed(
            ("^lm_head", "lm_head.linear"),
            ("model.final_layernorm", "lm_head.ln"),
            ("model.embed_tokens", "transformer.embd.wte"),
            ("model.layers", "transformer.h"),
            ("input_layernorm", "ln"),
            ("self_attn.dense", "mixer.out_proj"),
        )(tensors)

    old = {"model_type": "phi-msft", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 128}
    old |= OWN_CODE | {"rotary_dim": 8, "n_head_kv": None}
    resaved(folder, tmp_path, old, (*SHAPE, *NEW, "num_key_value_heads"), old_tensors)
    assert error_of(tmp_path, oracle) < TOLERANCE


def test_mpt_options_that_only_its_own_code_has(tiny, tmp_path):
    """With biases, learned positions and one KV head, MPT is GPTBigCode by other names."""
    folder, oracle = tiny("gpt_bigcode", activation_function="gelu", n_inner=128)
    rules = [(r"\.h\.", ".blocks."), (r"\.ln_", ".norm_"), ("c_attn", "Wqkv")]
    rules += [("attn.c_proj", "attn.out_proj"), ("mlp.c_fc", "ffn.up_proj")]
    config = {"model_type": "mpt", "no_bias": False, "expansion_ratio": 2}
    config["attn_config"] = {"alibi": False, "attn_type": "multiquery_attention"}
    drop = ("n_inner", "num_key_value_heads")
    resaved(folder, tmp_path, config, drop, renamed(*rules, ("mlp.c_proj", "ffn.down_proj")))
    assert error_of(tmp_path, oracle) < TOLERANCE


def test_gemma3_with_a_vision_tower_serves_its_text_model(tmp_path, caplog):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=tiny_model("gemma3_text").config,
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    oracle = randomize(Gemma3ForConditionalGeneration(config))
    oracle.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert error_of(tmp_path, oracle) < TOLERANCE
    assert "vision_tower" not in caplog.text
    assert error_of(tmp_path, oracle, rope_factor=8.0) > MOVED
