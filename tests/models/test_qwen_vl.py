"""The text models of Qwen's vision families, read from whole multimodal checkpoints."""

import pytest
import transformers

from tests.models.compare import TOLERANCE, error_of, resaved
from tests.support.tiny import CONFIGS, randomize, write_tokenizer

ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
QWEN3_TOWER = TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}

# family: (its text model's config, its tower's)
WRAPPERS = {
    "qwen2_vl": (
        CONFIGS["llama"],
        {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
    ),
    "qwen2_5_vl": (CONFIGS["llama"], TOWER | {"out_hidden_size": 64}),
    "qwen3_vl": (CONFIGS["llama"] | {"head_dim": 16}, QWEN3_TOWER),
    "qwen3_vl_moe": (CONFIGS["qwen3_moe"] | {"head_dim": 16}, QWEN3_TOWER),
}


def wrapper(family, folder):
    text, tower = WRAPPERS[family]
    text = text | {"rope_parameters": dict(ROPE)}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    oracle = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(folder)
    write_tokenizer(folder)
    return oracle


@pytest.mark.parametrize("family", WRAPPERS)
def test_logprobs_are_those_of_transformers(tmp_path, caplog, family):
    oracle = wrapper(family, tmp_path)
    assert error_of(tmp_path, oracle, kernels="auto") < TOLERANCE
    assert "no use for" not in caplog.text  # the tower's tensors are not taken for strays


def test_the_first_uploads_flat_config(tmp_path):
    oracle = wrapper("qwen2_vl", tmp_path / "new")
    scaling = {"type": "mrope", "mrope_section": [4, 2, 2]}
    flat = CONFIGS["llama"] | {"rope_theta": 500, "rope_scaling": scaling}
    folder = resaved(tmp_path / "new", tmp_path / "old", flat, ["text_config"])
    assert error_of(folder, oracle) < TOLERANCE
