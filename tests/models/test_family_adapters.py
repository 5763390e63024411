"""An adapter on the linear layers of every family, against PEFT. test_lora has PEFT's options."""

import re

import pytest
import torch

from tests.models.compare import FLAGS, TOLERANCE, distance
from tests.models.rows.table import ROWS
from tests.models.test_lora import PROMPT, assert_matches
from tests.models.test_qwen_vl import wrapper
from tests.support.adapters import choose, generate, make_adapter, rewrite
from tests.support.ranks import sharded
from tests.support.runner import Driver
from tgi_py.errors import RequestError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUICK_ROWS = {
    "qwen3_5",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid-dense",
    "lfm2",
    "mamba",
    "deepseek_v3",
}
# transformers would run `dt_proj` without its adapter, and PEFT refuses a Mamba's `out_proj`.
LEFT_OUT = r"lm_head|embed_out|kv_b_proj|dt_proj|mixer\.out_proj|router$"


def made(tiny, row):
    family, changes, _ = ROWS[row]
    return tiny(family, **changes)


def linear_layers(model):
    """A pattern for them. PEFT takes any "up_proj" to mean routed experts of that name too."""
    has_experts = any(name.endswith("mlp.experts.gate_up_proj") for name in model.state_dict())
    left_out = LEFT_OUT + "|(gate|up|down)_proj" * has_experts
    kinds = ("Linear", "Conv1D", "FalconLinear")
    names = [name for name, module in model.named_modules() if type(module).__name__ in kinds]
    return "|".join(re.escape(name) for name in names if not re.search(left_out, name))


def start(folder, adapter, **flags):
    return Driver(folder, allow_adapters_from=(str(adapter),), device="cpu", **FLAGS | flags)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    "row", [row if row in QUICK_ROWS else pytest.param(row, marks=pytest.mark.slow) for row in ROWS]
)
def test_logprobs_are_those_of_peft(tiny, tmp_path, row, shards):
    folder, base = made(tiny, row)
    oracle = make_adapter(tmp_path, base, strength=0.6, target_modules=linear_layers(base))
    with sharded(shards):
        driver = start(folder, tmp_path, kernels="reference" if shards > 1 else "auto")
        assert_matches(driver, choose(tmp_path), oracle, base)


def test_an_adapter_on_kv_b_proj_works_merged_and_is_otherwise_refused(tiny, tmp_path):
    folder, base = made(tiny, "deepseek_v3")
    oracle = make_adapter(tmp_path, base, target_modules=["q_b_proj", "kv_b_proj"])
    with pytest.raises(RequestError, match=r"kv_b_proj.*--merge-adapter-weights"):
        generate(start(folder, tmp_path), [choose(tmp_path)], [PROMPT])
    driver = start(folder, tmp_path, adapter_id=str(tmp_path), merge_adapter_weights=True)
    assert distance(oracle, [PROMPT], generate(driver, [None], [PROMPT])) < TOLERANCE


def test_an_adapter_may_also_change_the_vision_tower(tmp_path):
    base, adapter = wrapper("qwen3_vl", tmp_path / "model"), tmp_path / "adapter"
    oracle = make_adapter(adapter, base)
    assert b"visual.blocks.0" in (adapter / "adapter_model.safetensors").read_bytes()
    assert_matches(start(tmp_path / "model", adapter), choose(adapter), oracle, base)


def test_an_adapter_may_also_change_the_keys_of_a_layer_that_shares_them(tiny, tmp_path):
    folder, base = made(tiny, "gemma4")
    oracle = make_adapter(tmp_path, base, strength=1.0, target_modules=["q_proj", "k_proj"])
    module = "base_model.model.model.layers.3.self_attn.k_proj"
    unused = {"lora_A": torch.ones(4, 64), "lora_B": torch.ones(32, 4)}
    rewrite(tmp_path, lambda old: old | {f"{module}.{k}.weight": t for k, t in unused.items()})
    assert_matches(start(folder, tmp_path), choose(tmp_path), oracle, base)
