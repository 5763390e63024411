import contextlib
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs import (
    FAMILIES,
    check_fallback,
    choose_dtypes,
    estimate_memory,
    match_tensors,
    spec_from_config,
)

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def fault_of(changes, **flags):
    with pytest.raises(Fault) as caught:
        spec_from_config(LLAMA | changes, Settings(**flags))
    return caught.value


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": None, "n_embd": -1}, "n_embd"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_attention_heads": 7}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"vocab_size": True}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"hidden_act": "banana"}, "hidden_act"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"model_type": None}, "model_type"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "spiral"}}, "rope_scaling.type"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor"),
        ({"rope_scaling": {"type": "su", "short_factor": [1]}}, "rope_scaling.short_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e-320}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": 1e-320}}, "rope_scaling.beta_fast"),
        ({"model_type": "mpt", "expansion_ratio": 1e29}, "expansion_ratio"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        (EXPERTS | {"model_type": "mixtral", "num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"model_type": "gemma3", "text_config": {}}, "text_config.hidden_size"),
    ],
)
def test_a_bad_value_is_named(changes, key):
    fault = fault_of(changes)
    assert fault.code == "bad-config" and f"`{key}`" in fault.problem


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("attn_config", "qk_ln", True), ("ffn_config", "ffn_type", "mptglu")],
)
def test_an_option_that_we_cannot_compute_is_refused(section, key, value):
    fault = fault_of({"model_type": "mpt", section: {key: value}})
    assert fault.code == "unsupported-config" and f"{section}.{key}" in fault.problem


def test_sparse_attention_under_deepseek_v3s_model_type_is_refused():
    assert "`index_topk`" in fault_of({"model_type": "deepseek_v3", "index_topk": 2048}).problem


def test_gemma3_states_its_scaled_length_and_only_the_flags_add_to_it():
    config = LLAMA | {"model_type": "gemma3_text", "num_hidden_layers": 6}
    scaled = config | {"rope_scaling": {"rope_type": "linear", "factor": 8}}
    assert spec_from_config(scaled, Settings()).max_length == 131072
    assert spec_from_config(config, Settings(rope_factor=2.0)).max_length == 2 * 131072


KEYS = [*LLAMA, *EXPERTS, "head_dim", "rope_theta", "partial_rotary_factor", "sliding_window"]
KEYS += ["rope_scaling", "rope_parameters", "layer_types", "attn_config", "expansion_ratio"]
KEYS += ["max_position_embeddings", "rotary_dim", "text_config", "architectures"]
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(-2, 9), st.just(10**400), st.floats(), st.text(max_size=2)
)
ROPES = st.fixed_dictionaries(
    {"type": st.sampled_from(["linear", "dynamic", "yarn", "llama3", "su"])},
    optional=dict.fromkeys(["factor", "low_freq_factor", "high_freq_factor", "beta_fast"], SCALARS),
)


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    st.sampled_from(list(FAMILIES)),
    st.dictionaries(st.sampled_from(KEYS), SCALARS | ROPES | st.lists(SCALARS), max_size=2),
)
def test_any_config_gives_a_usable_spec_or_a_fault(family, changes):
    with contextlib.suppress(Fault):
        config = LLAMA | EXPERTS | {"model_type": family, "rotary_dim": 4} | changes
        if spec := spec_from_config(config, Settings()):
            assert all(len(rope.frequencies(10**6)) == rope.pairs for rope in spec.ropes)
            assert estimate_memory(spec, choose_dtypes(Settings(), "float16")).weights[0] > 0
            assert match_tensors(spec, {}).faults


def test_rope_flags_that_cannot_apply_are_refused():
    assert "no rotary" in fault_of({"model_type": "gpt2"}, rope_factor=2.0).problem
    assert "--rope-factor" in fault_of({}, rope_factor=0.5).problem


def test_only_alibi_lets_the_context_outgrow_the_config():
    longer = Settings(max_total_tokens=9000)
    assert spec_from_config(LLAMA | {"model_type": "bloom"}, longer).max_length == 9000
    assert spec_from_config(LLAMA, longer).max_length == 2048


def test_another_family_is_left_to_transformers():
    config = {"model_type": "t5", "auto_map": {"AutoModel": "own.Model"}}
    assert spec_from_config(config, Settings()) is None
    assert "slower" in check_fallback(config, Settings())  # transformers has its own T5


def test_the_fallback_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Fault, match="pip install 'transformers>="):
        check_fallback({"model_type": "t5"}, Settings())


@pytest.mark.parametrize(
    ("flags", "named"),
    [({"num_shard": 2}, "--num-shard 1"), ({"quantize": "int8"}, "--quantize")],
)
def test_the_fallback_refuses_flags_that_it_would_ignore(flags, named):
    with pytest.raises(Fault, match=named):
        check_fallback({"model_type": "t5"}, Settings(**flags))
