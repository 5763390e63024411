"""Quantised weights in every family's layout. tests/weights checks the formats themselves."""

import re
import zlib

import pytest
import torch
import torch.nn.functional as F

from tests.models.compare import TOLERANCE, distance, error_of, prompt, resaved, serve
from tests.models.rows.table import ROWS
from tests.support.runner import Driver
from tests.support.tiny import load_oracle, oracle_logprobs

GROUP = 32
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}


# Matrices that `--quantize` leaves alone: norms, routers, learned positions and OPT's projections.
# DBRX's attention lies in a module named for its norms.
NEVER_QUANTIZED = (
    r"norm(?!.*\.attn\.)|(?<!input_)gate\.|router|wpe|embed_positions|project_(in|out)"
)
# And in a recurrent mixer, its convolution and what gives the time steps.
TIME_STEPS = r"in_proj_(a|b|ba)\.|A_log|x_proj|dt_proj"
NEVER_QUANTIZED += rf"|conv1d|conv\.conv|{TIME_STEPS}"
# And latent attention's matrices for each head, and the biases of stacked experts.
NEVER_QUANTIZED += r"|kv_b_proj|_bias$"

# By family, the matrices that are stored as [inputs, outputs].
INPUTS_FIRST = {"gpt2": r"\.\d+\.", "gpt_oss": r"\.experts\.", "llama4_text": r"\.experts\."}


def int8_round_trip(weight):
    """[..., inputs] rounded to int8 and back, with an fp16 absmax scale for each 32 inputs."""
    groups = F.pad(weight, (0, -weight.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half().float()
    codes = (groups * scales.reciprocal()).round().clamp(-127, 127)
    return (codes * scales).flatten(-2)[..., : weight.shape[-1]]


def int8_oracle(source, folder, family):
    """transformers' model of the weights that `--quantize int8` should give, dequantised."""

    def round_trip(name, weight):
        if weight.dim() < 2 or re.search(NEVER_QUANTIZED, name):
            return weight
        if name.endswith("experts.mlp.w2"):  # DBRX's [experts * inputs, outputs]
            return int8_round_trip(weight.view(4, -1, weight.shape[1]).mT).mT.flatten(0, 1)
        if re.search(INPUTS_FIRST.get(family, "$^"), name):
            return int8_round_trip(weight.mT).mT.contiguous()
        return int8_round_trip(weight).contiguous()

    def round_all(tensors):
        return {name: round_trip(name, weight) for name, weight in tensors.items()}

    return load_oracle(resaved(source, folder, tensors=round_all))


@pytest.mark.parametrize("row", ROWS)
def test_quantised_at_load(tiny, tmp_path, row):
    """On the reference kernels, which round no activation, so the usual tolerance holds."""
    family, changes, _ = ROWS[row]
    folder, unquantised = tiny(family, **changes)
    oracle, prompts = int8_oracle(folder, tmp_path, family), [prompt(13)]
    outs = serve(folder, prompts, 2, quantize="int8")
    assert distance(oracle, prompts, outs) < TOLERANCE < distance(unquantised, prompts, outs)


@pytest.mark.parametrize("row", ROWS)
def test_quantised_at_load_with_integer_math(tiny, tmp_path, row):
    """The CPU kernels also round activations to 8 bits, which the oracle does not and which may
    send a token to another expert. So this bounds only the median; tests/kernels has the rest."""
    family, changes, _ = ROWS[row]
    folder, ids = tiny(family, **changes)[0], prompt(13)
    oracle = int8_oracle(folder, tmp_path, family)
    [out] = serve(folder, [ids], 1, kernels="auto", quantize="int8")
    expected = oracle_logprobs(oracle, ids)[range(12), ids[1:]]
    assert (torch.tensor(out.prompt_logprobs) - expected).abs().median() < 0.15


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_without_vnni_the_head_of_int8_takes_16_bit_inputs(tiny_llama, scheme):
    model = Driver(tiny_llama, device="cpu", quantize=scheme).model
    is_finer = scheme == "int8" and model.ops.target.dot == "pairs"
    assert model.head.proj.matrix.unit.method == ("words" if is_finer else "integer")


def random_gptq(module, outputs, inputs):
    """A module's tensors with act-order, and its weight. Q, K and V share an order, as do gate
    and up; each expert has its own."""
    generator = torch.Generator().manual_seed(zlib.crc32(module.rpartition(".")[0].encode()))
    groups = torch.randperm(inputs, generator=generator) // GROUP
    generator.manual_seed(zlib.crc32(module.encode()))
    codes = torch.randint(1, 16, (inputs, outputs), generator=generator)
    scales = (1 + torch.rand(inputs // GROUP, outputs, generator=generator)) * 0.2 * inputs**-0.5
    tensors = {
        "qweight": (codes.view(-1, 8, outputs) << torch.arange(0, 32, 4)[:, None]).sum(1).int(),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": scales.half(),
        "g_idx": groups.int(),
    }
    return tensors, (codes - 8) * scales.half().float()[groups]


def as_gptq(source, folder, transposed):
    """A GPTQ copy of a tiny checkpoint, and transformers' model of the same weights."""
    dense = {}

    def quantise(tensors):
        dense.update(tensors)
        for name, weight in list(tensors.items()):
            if (
                weight.dim() == 2
                and re.search(r"\.\d+\.", name)
                and not re.search(rf"norm|gate\.|{TIME_STEPS}", name)
                and not any(size % 8 for size in weight.shape)
            ):
                module, shape = name.removesuffix(".weight"), weight.shape
                stored, values = random_gptq(module, *(shape[::-1] if transposed else shape))
                dense[name] = values if transposed else values.T.contiguous()
                del tensors[name]
                tensors |= {f"{module}.{key}": value for key, value in stored.items()}
        return tensors

    resaved(source, folder / "gptq", {"quantization_config": GPTQ}, tensors=quantise)
    return folder / "gptq", load_oracle(resaved(source, folder / "dense", tensors=lambda _: dense))


# Granite and DBRX stack their experts in one tensor, which GPTQ has no form for.
@pytest.mark.parametrize(
    "row", [row for row in ROWS if row not in ("granitemoe", "granitemoehybrid", "dbrx")]
)
def test_from_a_checkpoint(tiny, tmp_path, row):
    family, changes, _ = ROWS[row]
    folder, oracle = as_gptq(tiny(family, **changes)[0], tmp_path, family == "gpt2")
    assert error_of(folder, oracle, (13,), 2, kernels="auto") < TOLERANCE
