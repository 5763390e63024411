import pytest

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.projection import Role
from tgi_py.specs.quantization import quant_scheme_of


def scheme(config, flag=None):
    return quant_scheme_of({"quantization_config": config}, Settings(quantize=flag))


def compressed(layout, bits=4, weights=None, **more):
    groups = {"g": {"weights": {"num_bits": bits} | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | more


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(({"quant_method": name}, name) for name in ("exl2", "hqq", "eetq", "aqlm")),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 5}, "5 bits"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"bits": 4, "group_size": 64, "mode": "affine"}, "mlx"),
        (compressed("mxfp8-quantized"), "mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "malformed"),
        (compressed("pack-quantized", 3), "3 bits"),
        (compressed("int-quantized", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed("pack-quantized", transform_config={"config_groups": 1}), "transform_config"),
        (["gptq"], "malformed"),
        *(
            ({"quant_method": "fp8", "weight_block_size": size}, "malformed")
            for size in ([0, 128], [128, -1], ["128", "128"], [128.0, 128.0])
        ),
        (compressed("float-quantized", 8, {"block_structure": [0, 0]}), "malformed"),
    ],
)
def test_any_other_format_is_refused_by_name(config, named):
    with pytest.raises(Fault, match=named) as caught:
        scheme(config)
    assert caught.value.code == "quantization-unsupported"


@pytest.mark.parametrize(
    ("config", "flag", "name"),
    [
        ({"quant_method": "gptq"}, "marlin", "gptq"),
        ({"bits": 4, "group_size": 128}, None, "gptq"),
        ({"quant_method": "awq"}, "marlin", "awq"),
        ({"load_in_8bit": True}, "bitsandbytes", "bitsandbytes"),
        (compressed("float-quantized", 8), "fp8", "compressed-tensors"),
        ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, "fp8", "fp8"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}, None, "nvfp4"),
    ],
)
def test_a_flag_may_name_the_checkpoints_format(config, flag, name):
    found = scheme(config, flag)
    assert (found.name, found.stored) == (name, True)


def test_a_flag_that_disagrees_with_the_checkpoint_is_refused():
    with pytest.raises(Fault, match="int4 is given, but the checkpoint is already awq"):
        scheme({"quant_method": "awq"}, "int4")
    with pytest.raises(Fault, match="gptq weights are asked for, but the checkpoint holds none"):
        scheme(None, "gptq").check(["model.layers.0.mlp.up_proj.weight"])
    with pytest.raises(Fault, match="no kernels for EXL2"):
        scheme(None, "exl2")


def test_the_estimate_knows_which_modules_a_checkpoint_keeps_wider():
    layers = {
        "model.language_model.layers.1.mlp.up_proj": {"quant_algo": "FP8"},
        "lm_head": {"quant_algo": "NVFP4"},
    }
    ignore = ["model.layers.*.self_attn", "re:.*shared_experts.*", "gate"]
    found = scheme({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ignore})
    expected = {
        "1.self_attn.q_proj": None,
        "1.mlp.shared_experts.up_proj": None,
        "1.mlp.up_proj": 8,
        "1.mlp.gate_proj": 5,
        "11.mlp.up_proj": 5,
    }
    assert {name: found.bits(Role.BODY, f"model.layers.{name}") for name in expected} == expected
