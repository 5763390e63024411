"""One mixture of experts, stored in each of the ways that such models are published."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.compare import TOLERANCE, error_of, resaved
from tests.models.test_quantised import as_gptq
from tests.models.test_shards import split  # noqa: F401 (a fixture)
from tests.support.loading import load_on, prepare_load
from tests.support.tiny import load_oracle
from tgi_py.errors import Fault

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def transposed(make):
    """Codes and scales as [experts, inputs, outputs], like Llama 4's and Qwen3-VL's."""

    def stack(weight):
        stored, values = make(weight)
        return {key: t.mT if t.ndim == 3 else t for key, t in stored.items()}, values

    return stack


# Each takes [experts, outputs, inputs]. It gives tensors by suffix, and the weight that they mean.


def dense(weight):
    return {"": weight}, weight


def mxfp4(weight):
    experts, outputs, inputs = weight.shape
    blocks = random_bytes(experts, outputs, inputs // 32, 16)
    scales = 121 + random_bytes(experts, outputs, inputs // 32) % 3
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"_blocks": blocks, "_scales": scales}, values


def nvfp4(weight):
    experts, outputs, inputs = weight.shape
    codes = random_bytes(experts, outputs, inputs // 2)
    scales = (100 + 200 * torch.rand(experts, outputs, inputs // 16)).to(E4M3)
    overall = (2 + torch.rand(experts, 1)) * torch.tensor([1e-4, 5e-5])  # gate's, and up's
    values = FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()]
    values *= scales.float().repeat_interleave(16, 2)
    values *= overall.repeat_interleave(outputs // 2, 1)[..., None]
    return {"": codes, "_weight_scale": scales, "_weight_scale_2": overall}, values


def nvfp4_as_f4(weight):
    stored, values = nvfp4(weight)
    return stored | {"": stored[""].view(torch.float4_e2m1fn_x2)}, values


def fp8_blocks(weight):
    experts, outputs, inputs = weight.shape
    scales = (1 + torch.rand(experts, outputs // 32, inputs // 32)) / 300
    expanded = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    codes = (weight / expanded).to(E4M3)
    return {"": codes, "_scale_inv": scales}, codes.float() * expanded


def fp8_whole(weight):
    codes = (weight * 300).to(E4M3)
    return {"": codes, "_weight_scale": torch.tensor(1 / 300)}, codes.float() / 300


def int4(weight):
    experts, outputs, inputs = weight.shape
    codes = torch.randint(16, weight.shape)
    scales = (1 + torch.rand(experts, outputs, inputs // 32)) / 40
    words = (codes.unflatten(2, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    stored = {"_weight_packed": words, "_weight_scale": scales}
    return stored, (codes - 8) * scales.repeat_interleave(32, 2)


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"weights": {"num_bits": 4, "group_size": 32}}},
}
STACKS = {
    "dense": (dense, None),
    "dense-transposed": (transposed(dense), None),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "nvfp4": (nvfp4, NVFP4),
    "nvfp4-as-F4": (nvfp4_as_f4, NVFP4),
    "nvfp4-transposed": (transposed(nvfp4), NVFP4),
    "fp8-blocks": (fp8_blocks, FP8_BLOCKS),
    "fp8-blocks-transposed": (transposed(fp8_blocks), FP8_BLOCKS),
    "fp8-whole-transposed": (transposed(fp8_whole), {"quant_algo": "FP8"}),
    "int4": (int4, INT4),
}


def stacked(tiny, folder, name, damage=lambda tensors: tensors):
    """A checkpoint with its experts stacked so, and transformers' model of the same weights."""
    source, oracle = tiny("qwen3_moe", moe_intermediate_size=96)
    (make, config), oracle, stacks = STACKS[name], copy.deepcopy(oracle), {}
    torch.manual_seed(0)
    for module, weight in oracle.named_parameters():
        if ".experts." in module:
            stored, weight.data = make(weight.data)
            stacks |= {module + suffix: t.contiguous() for suffix, t in stored.items()}

    def restack(tensors):
        return damage({key: t for key, t in tensors.items() if ".experts." not in key} | stacks)

    return resaved(source, folder, {"quantization_config": config}, tensors=restack), oracle


def assert_loads_whole_and_on_shards(folder, oracle, split, caplog):  # noqa: F811
    assert error_of(folder, oracle, (13,), 2, kernels="auto") < TOLERANCE
    split(2)
    assert error_of(folder, oracle, (13,), 2) < TOLERANCE
    assert "no use for" not in caplog.text  # no tensor was taken for a stray


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_whole_and_on_shards(tiny, split, tmp_path, caplog, name):  # noqa: F811
    folder, oracle = stacked(tiny, tmp_path, name)
    assert_loads_whole_and_on_shards(folder, oracle, split, caplog)


@pytest.mark.parametrize(("name", "bits"), [("mxfp4", 4.5), ("nvfp4", 5)])
def test_fp4_stays_small_in_memory(tiny, tmp_path, name, bits):
    folder, oracle = stacked(tiny, tmp_path, name)
    model = load_on(prepare_load(folder, kernels="reference", dtype="float32")[0], None)
    sizes = {name: weight.numel() for name, weight in oracle.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    held = model.weight_bytes - 4 * (sum(sizes.values()) - experts)
    assert 8 * held / experts == pytest.approx(bits, abs=0.1)


def test_a_stack_that_lacks_an_expert_is_named(tiny, tmp_path):
    key = "model.layers.1.mlp.experts.down_proj_scales"
    folder, oracle = stacked(tiny, tmp_path, "mxfp4", lambda old: old | {key: old[key][1:]})
    with pytest.raises(Fault, match=f"{key} .* does not fit"):
        error_of(folder, oracle)


def test_experts_apart_whose_gate_and_up_have_different_global_scales(tiny, tmp_path):
    source, oracle = tiny("qwen3_moe", moe_intermediate_size=96)
    oracle, modules = copy.deepcopy(oracle), {}
    torch.manual_seed(0)
    for name, weight in oracle.named_parameters():
        if ".experts." in name:
            stored, weight.data = nvfp4(weight.data)
            block, _, projection = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            if len(parts) == 1:  # one global scale, not two
                weight.data[:, weight.shape[1] // 2 :] *= 2
                stored["_weight_scale_2"] = stored["_weight_scale_2"][:, :1]
            for suffix, stack in stored.items():
                for e, entry in enumerate(stack):
                    for part, t in zip(parts, entry.chunk(len(parts)), strict=True):
                        modules[f"{block}.{e}.{part}.{suffix[1:] or 'weight'}"] = t.clone()
    folder = resaved(
        source, tmp_path, {"quantization_config": NVFP4}, tensors=lambda old: old | modules
    )
    assert error_of(folder, oracle, (13,), 2, kernels="auto") < TOLERANCE
    model = load_on(prepare_load(folder, kernels="reference")[0], None)
    assert model.stack.layers[0].second.experts.up_proj.experts[0].weight.codes.shape == (192, 32)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_experts_of_which_only_some_have_zero_points_or_act_order(tiny, tmp_path, kernels):
    folder, _ = as_gptq(tiny("qwen3_moe")[0], tmp_path, transposed=False)
    stored = load_file(folder / "model.safetensors")
    shifted, in_order = (f"model.layers.0.mlp.experts.{i}.down_proj." for i in (1, 2))
    steps = stored[shifted + "scales"].float()[stored[shifted + "g_idx"]].T
    order = stored[in_order + "g_idx"]
    scales = stored[in_order + "scales"].float()
    stored[shifted + "qzeros"] = stored[shifted + "qzeros"] - 0x22222222
    stored[in_order + "g_idx"] = order.sort().values

    def alike(dense):
        dense[shifted + "weight"] = dense[shifted + "weight"] + 2 * steps
        ratios = scales[order.sort().values] / scales[order]
        return dense | {in_order + "weight": (dense[in_order + "weight"] * ratios.T).contiguous()}

    oracle = load_oracle(resaved(tmp_path / "dense", tmp_path / "oracle", tensors=alike))
    folder = resaved(folder, tmp_path / "mixed", tensors=lambda _: stored)
    assert error_of(folder, oracle, (13,), 2, kernels=kernels) < TOLERANCE


def test_one_dense_expert_among_quantised_ones_is_named(tiny, tmp_path):
    folder, oracle = as_gptq(tiny("qwen3_moe")[0], tmp_path, transposed=False)
    module = "model.layers.0.mlp.experts.1.down_proj"

    def one_dense(tensors):
        kept = {name: t for name, t in tensors.items() if not name.startswith(module)}
        return kept | {f"{module}.weight": torch.ones(64, 64)}

    with pytest.raises(Fault, match=f"{module} is not stored in the format"):
        error_of(resaved(folder, tmp_path / "mixed", tensors=one_dense), oracle, kernels="auto")
