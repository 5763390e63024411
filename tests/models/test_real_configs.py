"""Published configs, cut down to a tiny size, against transformers.

Every key that is not a size keeps its published value and spelling, and so do the sizes of heads
and states, and the number of experts. So a key that is misread or ignored shows here.
"""

import copy
import json

import pytest
import transformers

from tests.models.compare import TOLERANCE, error_of
from tests.specs.test_real_configs import CONFIGS, unquantised
from tests.support.tiny import VOCAB_SIZE, randomize, write_tokenizer
from tgi_py.settings import Settings
from tgi_py.specs import spec_from_config

pytestmark = [
    pytest.mark.skipif(not CONFIGS, reason="the collection of configs is not here"),
    pytest.mark.slow,
]

SMALL = {
    "vocab_size": VOCAB_SIZE,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 32,
    "intermediate_size_mlp": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "moe_latent_size": 32,
    "q_lora_rank": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mamba_num_heads": 16,
    "num_global_key_value_heads": 1,
    "pad_token_id": 0,
}
PER_LAYER = ("layer_types", "attn_type_list", "no_rope_layers", "mlp_layer_types")

# name: how many layers it takes to have one of each kind
MODELS = {
    "Qwen--Qwen3.5-35B-A3B": 4,
    "nvidia--Qwen3.6-27B-NVFP4": 4,
    "google--gemma-4-26B-A4B": 6,
    "nvidia--Gemma-4-31B-IT-NVFP4": 6,
    "openai--gpt-oss-120b": 2,
    "deepseek-ai--DeepSeek-R1": 4,
    "moonshotai--Kimi-K2-Instruct": 2,
    "moonshotai--Kimi-K2.5": 2,
    "nvidia--Kimi-K2.7-Code-NVFP4": 2,
    "minicpm3_4b": 2,
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 3,
    "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": 3,
    "nvidia--Nemotron-H-56B-Base-8K": 3,
    "MiniMaxAI--MiniMax-M2.7": 1,
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct": 4,
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": 4,
    "phimoe": 1,
}


def cut_down(config, layers):
    config = unquantised(copy.deepcopy(config))
    text = config.get("text_config", config)
    text |= {key: size for key, size in SMALL.items() if text.get(key)}
    text |= {key: text[key][:layers] for key in PER_LAYER if text.get(key)}
    if kinds := text.get("layers_block_type"):
        text["layers_block_type"] = list(dict.fromkeys(kinds))
    if letters := text.get("hybrid_override_pattern"):
        text["hybrid_override_pattern"] = "".join(dict.fromkeys(letters))
    if text.get("moe_layers"):
        text["moe_layers"] = [layer for layer in text["moe_layers"] if layer < layers]
    if text["model_type"] == "phimoe":
        text["hidden_size"] = 4 * 128  # it has no `head_dim`
    kv_heads = 4 if "kv_lora_rank" in text else 2
    text |= {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": kv_heads}
    return config


def text_model_of(config):
    values = copy.deepcopy(config)
    family = {"kimi_k2": "deepseek_v3"}.get(values["model_type"], values["model_type"])
    if "time_step_limit" in values:  # its largest float64 overflows in transformers
        values["time_step_limit"] = [min(limit, 1e30) for limit in values["time_step_limit"]]
    text = transformers.CONFIG_MAPPING[family].from_dict(values | {"model_type": family})
    model = transformers.AutoModelForCausalLM.from_config(
        text.get_text_config(), attn_implementation="eager", dtype="float32"
    )
    return randomize(model)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_frequencies_are_those_of_transformers(tmp_path, name):
    config = cut_down(CONFIGS[name], MODELS[name])
    oracle = text_model_of(config)
    oracle.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error_of(tmp_path, oracle, (21,), 2, kernels="auto", max_total_tokens=256) < TOLERANCE

    # A short prompt hardly turns the slow pairs, which are those that a scaling changes.
    expected = [t.tolist() for key, t in oracle.named_buffers() if key.endswith("inv_freq")]
    for rope in spec_from_config(config, Settings()).ropes:
        assert pytest.approx(rope.frequencies(), rel=1e-5, abs=0) in expected
