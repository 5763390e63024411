"""Published configs: how many run on our kernels, and that we expect the tensors they have."""

import copy
import json

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from tests.support.server import ROOT
from tgi_py.settings import Settings
from tgi_py.specs import FAMILIES, match_tensors, spec_from_config
from tgi_py.specs.families.wrappers import WRAPPERS
from tgi_py.specs.vision.matching import match_tower
from tgi_py.specs.vision.registry import has_tower, read_vision

CONFIGS = {
    path.stem: json.loads(path.read_bytes())
    for path in sorted((ROOT.parent / "shared/data/configs").glob("*.json"))
}
BUILT_IN = {*FAMILIES, *WRAPPERS}
NATIVE = [name for name, config in CONFIGS.items() if config.get("model_type") in BUILT_IN]
ALWAYS = ("Qwen--Qwen3.5-27B", "openai--gpt-oss-20b", "dbrx_132b", "phimoe")

pytestmark = pytest.mark.skipif(not CONFIGS, reason="the collection of configs is not here")


def test_most_are_native():
    specs = [spec_from_config(config, Settings()) for config in CONFIGS.values()]
    assert sum(spec is not None for spec in specs) == len(NATIVE) >= 100


def test_every_tower_parses():
    specs = [(CONFIGS[name], spec_from_config(CONFIGS[name], Settings())) for name in NATIVE]
    towers = [read_vision(config, {}, text) for config, text in specs if has_tower(config, text)]
    families = {"gemma3", "gemma4", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
    assert {tower.family for tower in towers} == families and len(towers) >= 27


def unquantised(config):
    """Without `quantization_config` and `auto_map`, at any depth."""
    return {
        key: unquantised(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "auto_map")
    }


def saved_shapes(values):
    """The tensors that transformers would save for this config."""
    values = copy.deepcopy(values)
    if values["model_type"] == "kimi_k2":  # its uploads bring DeepSeek-V3's code
        values["model_type"] = "deepseek_v3"
    family = values["model_type"]
    if family == "dbrx":  # transformers takes the activation only as an object
        values["ffn_config"]["ffn_act_fn"] = {"name": "silu"}
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("transformers lacks this family")
    config = transformers.CONFIG_MAPPING[family].from_dict(values)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto.from_config(config)
    tensors = revert_weight_conversion(model, model.state_dict())
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ALWAYS else pytest.mark.slow) for n in NATIVE]
)
def test_tensor_names_and_shapes_are_those_of_transformers(name):
    config = unquantised(CONFIGS[name])
    match = match_tensors(spec_from_config(config, Settings()), shapes := saved_shapes(config))
    assert [fault.problem for fault in match.faults] == []
    assert match.unexpected == ()
    if has_tower(config, match.spec):  # this raises if a tensor is missing or misshapen
        match_tower(match.spec, config, {"preprocessor_config.json": b'{"do_resize": 1}'}, shapes)
