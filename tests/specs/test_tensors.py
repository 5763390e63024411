import pytest

from tests.specs.test_config import LLAMA
from tgi_py.settings import Settings
from tgi_py.specs import estimate_memory, match_tensors, spec_from_config

LAYER = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (16, 64),
    "self_attn.v_proj": (16, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}
SHAPES = {f"model.layers.{i}.{name}.weight": LAYER[name] for i in range(2) for name in LAYER} | {
    "model.embed_tokens.weight": (100, 64),
    "model.norm.weight": (64,),
    "lm_head.weight": (100, 64),
}
SPEC = spec_from_config(LLAMA, Settings())


def without(*words):
    return {name: shape for name, shape in SHAPES.items() if not any(w in name for w in words)}


def test_harmless_extras_are_told_from_strays():
    extras = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.attn.masked_bias"]
    strays = ("model.layers.2.input_layernorm.weight", "model.layers.0.self_attn.q_proj.bias")
    found = match_tensors(SPEC, SHAPES | dict.fromkeys([*extras, *strays], (4,)))
    assert (found.faults, found.strays, set(found.used)) == ([], strays, set(SHAPES))


def test_missing_and_misshapen_tensors_are_reported_together():
    missing, misshapen = match_tensors(
        SPEC, without("layers.1.") | {"lm_head.weight": (101, 64)}
    ).faults
    assert (
        "model.layers.1.input_layernorm.weight" in missing.problem and "4 more" in missing.problem
    )
    assert "lm_head.weight is [101, 64], not [100, 64]" in misshapen.problem


def test_a_head_is_missing_only_if_the_config_does_not_tie_it():
    [fault] = match_tensors(SPEC, without("lm_head")).faults
    assert "tie_word_embeddings" in fault.remedy

    tied = spec_from_config(LLAMA | {"tie_word_embeddings": True}, Settings())
    for shapes in (SHAPES, without("lm_head"), without("embed_tokens")):
        found = match_tensors(tied, shapes)
        assert (found.faults, found.strays) == ([], ())
    assert (
        "embed_tokens" in match_tensors(tied, without("lm_head", "embed_tokens")).faults[0].problem
    )


def test_quantised_tensors_without_a_config_for_them_name_the_flag():
    modules = [name.removesuffix("weight") for name in SHAPES if "proj" in name]
    parts = {module + part: (1,) for module in modules for part in ("qweight", "qzeros", "scales")}
    shapes = without("proj") | parts
    assert "--quantize gptq" in match_tensors(SPEC, shapes).faults[0].remedy
    assert match_tensors(spec_from_config(LLAMA, Settings(quantize="gptq")), shapes).faults == []


MATRICES, NORMS = 2 * (2 * 64 + 2 * 16 + 3 * 128) * 64 + 2 * 100 * 64, 5 * 64 * 4


@pytest.mark.parametrize(
    ("flags", "device", "stored", "weight", "head"),
    [
        ({}, "cpu", 4, 4, 20),
        ({}, "cuda", 4, 2, 16),
        ({"dtype": "bfloat16"}, "cpu", 4, 2, 20),
        ({"dtype": "float32"}, "cpu", 2, 4, 32),
        ({"kv_cache_dtype": "int8"}, "cuda", 2, 2, 12),
        ({"quantize": "int8"}, "cpu", 2, 8.5 / 8, 20),
    ],
)
def test_the_estimate_follows_the_flags(flags, device, stored, weight, head):
    settings = Settings(**flags)
    found = estimate_memory(spec_from_config(LLAMA, settings), settings, 1, device, stored)
    assert found.weights == (MATRICES * weight + NORMS,)
    assert found.kv_per_token == (2 * 2 * 2 * head,)
