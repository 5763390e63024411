"""Recurrent families beyond their rows: as they are published, and with bad configs."""

import math

import pytest
import transformers

from tests.models.compare import TOLERANCE, error_of, resaved
from tests.models.rows.recurrent import DELTA_RULE, QWEN_EXPERTS, ROWS
from tests.support.tiny import CONFIGS, randomize, write_tokenizer
from tgi_py import specs
from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.layers.mamba2 import Mamba2
from tgi_py.specs.layers.mlp import Mlp


def made(tiny, row):
    family, changes, _ = ROWS[row]
    return tiny(family, **changes)


def spec_of(tiny, row, drop=(), **changes):
    saved = made(tiny, row)[1].config.to_dict()
    config = {key: value for key, value in saved.items() if key not in drop} | changes
    return specs.spec_from_config(config, Settings())


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_5", DELTA_RULE), ("qwen3_5_moe", QWEN_EXPERTS)]
)
def test_qwen3_5_under_its_multimodal_wrapper(tmp_path, caplog, family, changes):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    tower |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    text = CONFIGS["llama"] | changes
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    oracle = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert b"model.language_model.layers.0" in (tmp_path / "model.safetensors").read_bytes()
    assert error_of(tmp_path, oracle) < TOLERANCE
    assert "visual" not in caplog.text and "through transformers" not in caplog.text


def test_a_mamba_in_the_form_of_its_first_uploads(tiny, tmp_path):
    """Its config names no model type, and gives the vocabulary before padding."""
    source, oracle = tiny("mamba")
    config = {"d_model": 64, "n_layer": 2, "vocab_size": 317, "pad_vocab_size_multiple": 8}
    config |= {"ssm_cfg": {}, "rms_norm": True, "residual_in_fp32": True, "fused_add_norm": True}

    def renamed(tensors):
        tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
        return tensors

    folder = resaved(source, tmp_path, config, drop=oracle.config.to_dict(), tensors=renamed)
    assert error_of(folder, oracle) < TOLERANCE


@pytest.mark.parametrize(
    ("row", "drop", "changes"),
    [
        ("qwen3_5", ["layer_types"], {"full_attention_interval": 2}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-"}),
        ("nemotron_h", [], {"layers_block_type": ["mamba", "moe", "attention", "mlp"]}),
        ("nemotron_h", ["head_dim"], {"attention_head_dim": 16}),
        ("nemotron_h", ["n_groups"], {"mamba_n_groups": 4, "time_step_limit": [0, 1e308]}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"}),
        ("lfm2", ["layer_types"], {"full_attn_idxs": [1]}),
        ("lfm2", ["intermediate_size"], {"block_ff_dim": 128}),
    ],
)
def test_older_spellings_give_the_same_spec(tiny, row, drop, changes):
    assert spec_of(tiny, row, drop, **changes) == spec_of(tiny, row)


def test_sizes_and_limits_that_a_config_only_implies(tiny):
    lfm2 = spec_of(tiny, "lfm2", block_ff_dim=6656, block_multiple_of=256)
    assert lfm2.first(Mlp).width == 4608
    limits = spec_of(tiny, "mamba2", time_step_limit=[0.1, {"__float__": "Infinity"}])
    assert limits.first(Mamba2).step_limits == (0.1, math.inf)
    config = made(tiny, "mamba")[1].config.to_dict()
    assert specs.spec_from_config(config, Settings(max_total_tokens=99_000)).max_length == 99_000


@pytest.mark.parametrize(
    ("row", "key", "value"),
    [
        ("qwen3_5", "linear_num_key_heads", 3),
        ("qwen3_5", "linear_value_head_dim", 512),
        ("qwen3_5", "linear_conv_kernel_dim", 17),
        ("qwen3_5", "layer_types", ["linear_attention", "sliding_attention"]),
        ("qwen3_5", "hidden_act", "gelu"),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("nemotron_h", "layers_block_type", "M*"),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("granitemoehybrid", "mamba_n_heads", 3),
        ("mamba2", "time_step_limit", [2, 1]),
        ("mamba2", "time_step_limit", "none"),
        ("mamba", "time_step_rank", "large"),
    ],
)
def test_a_value_that_cannot_be_computed_is_refused_with_its_key(tiny, row, key, value):
    with pytest.raises(Fault, match=f"`{key}` = "):
        spec_of(tiny, row, **{key: value})
