import pytest

from tests.specs.test_config import LLAMA
from tgi_py.settings import Settings
from tgi_py.specs import choose_dtypes, estimate_memory, match_tensors, spec_from_config
from tgi_py.system.devices import Gpu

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


def test_harmless_extras_are_told_from_unexpected_tensors():
    extras = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.attn.masked_bias"]
    unexpected = ("model.layers.2.input_layernorm.weight", "model.layers.0.self_attn.q_proj.bias")
    result = match_tensors(SPEC, SHAPES | dict.fromkeys([*extras, *unexpected], (4,)))
    assert (result.faults, result.unexpected) == ([], unexpected)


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
        result = match_tensors(tied, shapes)
        assert (result.faults, result.unexpected) == ([], ())
    assert (
        "embed_tokens" in match_tensors(tied, without("lm_head", "embed_tokens")).faults[0].problem
    )


def test_quantised_tensors_without_a_config_for_them_name_the_flag():
    modules = [name.removesuffix("weight") for name in SHAPES if "proj" in name]
    parts = {module + part: (1,) for module in modules for part in ("qweight", "qzeros", "scales")}
    shapes = without("proj") | parts
    assert "--quantize gptq" in match_tensors(SPEC, shapes).faults[0].remedy
    assert match_tensors(spec_from_config(LLAMA, Settings(quantize="gptq")), shapes).faults == []


H100 = Gpu("NVIDIA H100", 80 << 30, (9, 0))
MATRICES, NORMS = 2 * (2 * 64 + 2 * 16 + 3 * 128) * 64 + 2 * 100 * 64, 5 * 64 * 4


@pytest.mark.parametrize(
    ("flags", "gpu", "stored", "weight", "head"),
    [
        ({}, None, "float32", 4, 20),
        ({}, H100, "float32", 2, 16),
        ({"dtype": "bfloat16"}, None, "float32", 2, 20),
        ({"dtype": "float32"}, None, "float16", 4, 32),
        ({"kv_cache_dtype": "int8"}, H100, "float16", 2, 12),
        ({"quantize": "int8"}, None, "float16", 8.5 / 8, 20),
    ],
)
def test_the_estimate_follows_the_flags(flags, gpu, stored, weight, head):
    settings = Settings(**flags)
    result = estimate_memory(
        spec_from_config(LLAMA, settings), choose_dtypes(settings, stored, gpu)
    )
    assert result.weights == (MATRICES * weight + NORMS,)
    assert result.kv_per_token == (2 * 2 * 2 * head,)
