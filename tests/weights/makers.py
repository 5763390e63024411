"""Has each format's own library quantise a tiny Llama: `python -m tests.weights.makers FOLDER`.

Beside each checkpoint, `expected.pt` holds the weights as that library reads them back, and the
logprobs that they give. It runs apart from the tests, since PEFT adopts these libraries on sight.
"""

import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.support.tiny import oracle_logprobs, tiny_model, write_tokenizer

ORACLES = Path(sys.prefix, "oracles")  # see oracles.txt
PROMPT = list(range(5, 300, 7))


def new_model():
    return tiny_model(hidden_size=128, intermediate_size=192, num_hidden_layers=1)


def linears(model):
    found = model.named_modules()
    return {n: m for n, m in found if isinstance(m, torch.nn.Linear) and n != "lm_head"}


def submodule(name):
    """Skips the package's `__init__`, which wants its whole stack of dependencies."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def save(folder, model, convert, config):
    """`convert` gives a module's stored tensors and its weight as they mean it."""
    tensors, weights = model.state_dict(), {}
    for name, linear in linears(model).items():
        stored, weights[name] = convert(linear)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in stored.items()}
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return weights


def gptq(folder, bits, group, act_order, sym):
    algorithm = submodule("auto_gptq.quantization.gptq")
    packer = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def convert(linear):
        outputs, inputs = linear.weight.shape
        torch.manual_seed(0)  # modules with the same inputs get the same order, as in a real run
        solver = algorithm.GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(512, inputs) * (0.5 + torch.rand(inputs)), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, index = solver.fasterquant(group_size=group, actorder=act_order)
        packed = packer(bits, group, inputs, outputs, False)
        packed.pack(linear, scales, zeros, index)
        return packed.state_dict(), packed(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return save(folder, new_model(), convert, config)


def awq(folder):
    gemm = submodule("awq.modules.linear.gemm")

    def convert(linear):
        low, high = linear.weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scales = ((high - low) / 14).half()
        zeros = (-low / scales).ceil()
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T)
        weight = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        return packed.state_dict(), weight.T

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return save(folder, new_model(), convert, config)


def bitsandbytes(folder, **options):
    from bitsandbytes import functional
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    new_model().save_pretrained(folder / "dense")
    write_tokenizer(folder / "dense")
    model = AutoModelForCausalLM.from_pretrained(
        folder / "dense", quantization_config=BitsAndBytesConfig(**options), dtype=torch.float32
    )
    model.save_pretrained(folder)

    def widen(weight):
        if options.get("load_in_8bit"):
            return functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        return functional.dequantize_4bit(weight.data, weight.quant_state)

    return {name: widen(linear.weight) for name, linear in linears(model).items()}


def block_fp8(folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(32, 64))
    quantizer = mock.Mock(quantization_config=config)

    def convert(linear):
        stored = Fp8Quantize(quantizer).convert({"m.weight": [linear.weight]})
        weight, scales = stored["m.weight"], stored["m.weight_scale_inv"]
        read = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
        return {"weight": weight, "weight_scale_inv": scales}, read

    return save(folder, new_model(), convert, json.loads(config.to_json_string(use_diff=False)))


def modelopt(folder):
    """As NVIDIA uploads it, with the settings in a file of their own."""
    package = "modelopt.torch.quantization"
    for name in ("modelopt", "modelopt.torch", package, f"{package}.qtensor"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    unused = [f"{package}.config", f"{package}.backends.utils", "modelopt.torch.utils"]
    unused += [f"{package}.utils.shared_input", "modelopt.torch.utils.network"]
    sys.modules.update((name, mock.MagicMock()) for name in unused)  # imported, but never called
    quantizer = importlib.import_module(f"{package}.qtensor.nvfp4_tensor").NVFP4QTensor
    overall = quantizer.get_weights_scaling_factor_2(torch.tensor([0.7]))

    def convert(linear):
        codes, scales, _ = quantizer.quantize(linear.weight, 16, None, overall)
        weight = codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
        stored = {"weight": codes._quantized_data, "weight_scale": scales}
        return stored | {"weight_scale_2": overall.clone(), "input_scale": torch.ones(())}, weight

    weights = save(folder, new_model(), convert, {})
    settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return weights


def compressed(folder, **weights):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, arguments = new_model(), quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for linear in linears(model).values():
        shape = linear.weight_scale.shape
        rows, groups = (*shape, 1)[:2]
        blocks = linear.weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
        ends = blocks.amin((1, 3)).view(shape), blocks.amax((1, 3)).view(shape)
        overall = getattr(linear, "weight_global_scale", None)
        if overall is not None:  # the same for all, as it is for modules that a server fuses
            overall.data = generate_gparam(torch.tensor(-0.7), torch.tensor(0.7))
        linear.weight_scale.data, linear.weight_zero_point.data = calculate_qparams(
            *ends, arguments, global_scale=overall
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    unpack = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)  # by default, to bf16
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", unpack):
        compressor.decompress_model(model)
    return {name: linear.weight.data for name, linear in linears(model).items()}


_4BIT = {"load_in_4bit": True}
_FP4 = {"num_bits": 4, "type": "float"}
_GROUPS = {"strategy": "group", "group_size": 32}
FORMATS = {
    "gptq": partial(gptq, bits=4, group=32, act_order=False, sym=True),
    "gptq-act-order": partial(gptq, bits=4, group=64, act_order=True, sym=False),
    "gptq-whole-rows": partial(gptq, bits=4, group=-1, act_order=True, sym=False),
    "gptq-short-last-group": partial(gptq, bits=4, group=128, act_order=False, sym=False),
    "gptq-2": partial(gptq, bits=2, group=32, act_order=False, sym=True),
    "gptq-3": partial(gptq, bits=3, group=32, act_order=True, sym=False),
    "gptq-8": partial(gptq, bits=8, group=32, act_order=True, sym=False),
    "awq": awq,
    "bitsandbytes": partial(bitsandbytes, load_in_8bit=True),
    "bitsandbytes-fp4": partial(bitsandbytes, **_4BIT),
    "bitsandbytes-nf4": partial(bitsandbytes, **_4BIT, bnb_4bit_quant_type="nf4"),
    "bitsandbytes-nested": partial(bitsandbytes, **_4BIT, bnb_4bit_use_double_quant=True),
    "fp8-blocks": block_fp8,
    "modelopt-nvfp4": modelopt,
    "compressed-int4": partial(compressed, num_bits=4, **_GROUPS),
    "compressed-int4-asymmetric": partial(compressed, num_bits=4, symmetric=False, **_GROUPS),
    "compressed-int8": partial(compressed, num_bits=8, strategy="channel"),
    "compressed-int8-asymmetric": partial(compressed, num_bits=8, symmetric=False, **_GROUPS),
    "compressed-nvfp4": partial(
        compressed, **_FP4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "compressed-mxfp4": partial(compressed, **_FP4, **_GROUPS, scale_dtype=torch.uint8),
    "compressed-fp8": partial(compressed, type="float", strategy="tensor"),
    "compressed-fp8-rows": partial(compressed, type="float", strategy="channel"),
    "compressed-fp8-blocks": partial(
        compressed, type="float", strategy="block", block_structure=[32, 64]
    ),
}


def main(root):
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    sys.path.append(str(ORACLES))
    for name, make in FORMATS.items():
        if name.startswith("gptq") and not importlib.util.find_spec("auto_gptq"):
            continue
        folder = root / name
        weights, model = make(folder), new_model()
        write_tokenizer(folder)
        for module, linear in linears(model).items():
            linear.weight.copy_(weights[module])
        expected = {"weights": weights, "logprobs": oracle_logprobs(model, PROMPT)}
        torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
