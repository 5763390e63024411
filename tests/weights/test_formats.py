"""Quantised checkpoints, each written and read back by its makers' own library."""

import json
import subprocess
import sys

import pytest
import torch

from tests.models.compare import resaved
from tests.support.runner import Driver
from tests.support.server import ROOT
from tests.weights.makers import FORMATS, ORACLES, PROMPT
from tests.weights.reading import projection, reader_of
from tgi_py.errors import Fault
from tgi_py.kernels.operands import Quantized
from tgi_py.protocol.request import LogprobOptions
from tgi_py.specs.projection import Part
from tgi_py.weights.formats import StoredModule, read_stored
from tgi_py.weights.raw_quantized import dequantize

GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """made(name) gives a checkpoint's folder, and what its library says it holds."""
    if not ORACLES.is_dir():
        pytest.skip("the makers' libraries are not installed: run `make oracles`")
    root = tmp_path_factory.mktemp("formats")
    command = [sys.executable, "-m", "tests.weights.makers", root]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]

    def get(name):
        if not (root / name).exists():
            pytest.skip("auto-gptq has no wheel for this platform")
        return root / name, torch.load(root / name / "expected.pt")

    return get


def assert_same(weight, expected):
    assert isinstance(weight, Quantized)
    width = weight.scales.shape[1] * weight.group
    assert weight.group % 16 == 0 or weight.group == width
    torch.testing.assert_close(
        dequantize(weight, expected.shape[1]), expected, rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_their_makers_whole_sliced_and_fused(made, name):
    folder, expected = made(name)
    reader, weights = reader_of(folder), expected["weights"]
    for module, weight in weights.items():
        assert_same(reader.read(projection([module], weight.shape))[0], weight)
    for columns in (range(96), range(64, 192), range(48, 144), range(7, 100), range(130, 133)):
        part, _ = reader.read(projection([DOWN], (128, 192), columns=columns))
        assert_same(part, weights[DOWN][:, columns])
    rows = (range(100, 141), range(3, 20))
    fused, _ = reader.read(projection([GATE, UP], (192, 128), rows))
    assert_same(fused, torch.cat([weights[m][run] for m in (GATE, UP) for run in rows]))


@pytest.mark.parametrize(
    "name",
    [
        "gptq-act-order",
        "gptq-8",
        "awq",
        "bitsandbytes-nested",
        "compressed-fp8-blocks",
        "modelopt-nvfp4",
        "compressed-mxfp4",
    ],
)
def test_logprobs_are_those_of_the_makers_weights(made, name, caplog):
    folder, expected = made(name)
    driver = Driver(folder, device="cpu", dtype="float32", threads=1, max_batch_size=2)
    [out] = driver.generate([PROMPT], 1, logprob_options=LogprobOptions(prompt_logprobs=True))
    wanted = expected["logprobs"][range(len(PROMPT) - 1), PROMPT[1:]]
    assert out.prompt_logprobs == pytest.approx(wanted.tolist(), abs=2e-3)
    assert not caplog.messages  # no tensor was taken for a stray


@pytest.mark.parametrize("name", ["bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"])
def test_rounding_at_load_is_bitsandbytes_own(made, name):
    folder, expected = made(name)
    reader = reader_of(folder / "dense", quantize=name)
    for module, weight in expected["weights"].items():
        ours = dequantize(reader.read(projection([module], weight.shape))[0], weight.shape[1])
        # They differ where a weight lies halfway between two codes.
        agreed = torch.isclose(ours, weight, rtol=2e-3, atol=1e-4).float().mean()
        assert agreed > 0.99


@pytest.mark.parametrize(("name", "flag"), [("gptq-3", "marlin"), ("gptq", "gptq"), ("awq", "awq")])
def test_the_flag_stands_in_for_a_missing_config(made, name, flag):
    folder, expected = made(name)
    reader = reader_of(folder, {"quantization_config": None}, quantize=flag)
    assert_same(reader.read(projection([DOWN], (128, 192)))[0], expected["weights"][DOWN])


def test_gptq_v2_stores_zero_points_as_they_are(made, tmp_path):
    source, expected = made("gptq")
    config = {"quant_method": "gptq", "group_size": 32, "checkpoint_format": "gptq_v2"}

    def add_one(old):
        return {k: v + 0x11111111 if k.endswith("qzeros") else v for k, v in old.items()}

    folder = resaved(source, tmp_path, {"quantization_config": config}, tensors=add_one)
    weight, _ = reader_of(folder).read(projection([DOWN], (128, 192)))
    assert_same(weight, expected["weights"][DOWN])


def test_act_order_gives_each_shard_and_expert_one_small_shape(made):
    folder, expected = made("gptq-act-order")
    reader = reader_of(folder)
    stored = read_stored(StoredModule(reader.checkpoint, reader.scheme, Part(DOWN, 128, ()), 192))
    halves = [stored.cut(half, uniform=True) for half in (range(96), range(96, 192))]
    assert halves[0].codes.shape == halves[1].codes.shape == (128, (96 + 3 * 16) // 2)
    assert_same(halves[1], expected["weights"][DOWN][:, 96:])


def test_modules_in_different_orders_are_still_fused_rightly(made, tmp_path):
    def reorder(old):
        return old | {f"{UP}.g_idx": old[f"{UP}.g_idx"].flip(0)}

    reader = reader_of(resaved(made("gptq-act-order")[0], tmp_path, tensors=reorder))
    each = [dequantize(reader.read(projection([m], (192, 128)))[0], 128) for m in (GATE, UP)]
    fused, _ = reader.read(projection([GATE, UP], (192, 128)))
    assert torch.equal(fused, torch.cat(each).half())


def with_state(**changes):
    """Edits the JSON in which bitsandbytes describes a 4-bit weight."""

    def edit(tensor):
        state = json.loads(tensor.numpy().tobytes()) | changes
        return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)

    return edit


@pytest.mark.parametrize(
    ("name", "suffix", "damage"),
    [
        ("gptq", "qweight", lambda t: t[:-1]),
        ("gptq", "scales", lambda t: t[:, :-8].clone()),
        ("gptq-act-order", "g_idx", lambda t: t + 1),
        ("awq", "qzeros", lambda t: t[1:]),
        ("bitsandbytes-nf4", "weight.absmax", lambda t: t[1:]),
        ("bitsandbytes-nf4", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:]),
        ("bitsandbytes-nf4", "weight.quant_state.bitsandbytes__nf4", with_state(blocksize=0)),
        (
            "bitsandbytes-nested",
            "weight.quant_state.bitsandbytes__fp4",
            with_state(nested_offset=None),
        ),
        ("bitsandbytes-nested", "weight.nested_absmax", lambda t: t[1:]),
        ("compressed-int4", "weight_packed", lambda t: t[:, 1:].clone()),
        ("compressed-fp8-rows", "weight_scale", lambda t: t[1:]),
        ("compressed-mxfp4", "weight_scale", lambda t: t[1:]),
        ("compressed-nvfp4", "weight_global_scale", lambda t: t * 0),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(made, tmp_path, name, suffix, damage):
    key = f"{DOWN}.{suffix}"
    folder = resaved(made(name)[0], tmp_path, tensors=lambda old: old | {key: damage(old[key])})
    with pytest.raises(Fault, match=f"{key} .* does not fit"):
        reader_of(folder).read(projection([DOWN], (128, 192)))


def test_fp8_without_its_config_is_not_read_as_plain_numbers(made):
    reader = reader_of(made("compressed-fp8")[0], {"quantization_config": None})
    with pytest.raises(Fault, match="float8_e4m3fn, and has no scales"):
        reader.read(projection([DOWN], (128, 192)))
