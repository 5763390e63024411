"""What compiling shows without a GPU: legality, resources, and a step's traffic with the host."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.kernels.triton.aot import defined_kernels
from tgi_py.kernels.triton.tiles import architecture

SCENARIOS = {
    90: ["llama_8b", "mixtral_int4", "beyond_llama"],
    80: ["one_layer_of_llama_8b", "beyond_llama"],
    89: ["one_layer_of_llama_8b", "beyond_llama"],
}


def compile_for(capability, scenarios):
    child = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton.aot", str(capability), *scenarios],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr[-4000:]
    return json.loads(child.stdout)


def kernels_of(report):
    return [kernel for scenario in report.values() for kernel in scenario["kernels"]]


@pytest.fixture(scope="module")
def reports():
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(compile_for, SCENARIOS, SCENARIOS.values())
        return dict(zip(SCENARIOS, reports, strict=True))


def check_code(kernels, capability):
    for kernel in kernels:
        assert kernel["shared"] <= architecture(divmod(capability, 10)).shared_memory, kernel
        assert "cos.approx" not in kernel["uses"], "too coarse for long contexts"
        assert not kernel["hazards"], kernel
        assert not kernel["frozen"], kernel


def check_steps(steps):
    for name, step in steps.items():
        assert step["compiled"] == [], name
        assert set(step["events"]) <= {"replay", "event", "wait"}, name


@pytest.mark.parametrize("capability", SCENARIOS)
def test_every_kernel_compiles_soundly_within_shared_memory(reports, capability):
    kernels = kernels_of(reports[capability])
    assert {kernel["name"] for kernel in kernels} == defined_kernels()
    check_code(kernels, capability)


@pytest.mark.parametrize("capability", SCENARIOS)
def test_products_use_tensor_cores_and_do_not_spill(reports, capability):
    spill_checks = 0
    for kernel in kernels_of(reports[capability]):
        constants, uses = kernel["constants"], set(kernel["uses"])
        if kernel["name"] in ("_attend", "_latent_attend", "_multiply"):
            assert "cp.async" in uses and uses & {"mma.sync", "wgmma.mma_async"}, kernel
        if kernel["name"] == "_multiply":
            assert kernel["spilled"] == 0, kernel
        if kernel["name"] == "_attend" and constants["SIZE"] == "128":
            spill_checks += 1
            if constants["SHORT"] == "True" and constants["FORMAT"] == "None":
                assert kernel["shared"] >= 2 * 2 * 64 * 128 * 2, "one K/V tile cannot be prefetched"
            assert kernel["spilled"] == 0, kernel
            if capability == 90 and constants["SHORT"] == "False":
                assert "wgmma.mma_async" in uses
    assert spill_checks >= 2


@pytest.mark.parametrize("scenario", ["llama_8b", "mixtral_int4"])
def test_no_step_compiles_captures_or_blocks_on_a_copy(reports, scenario):
    check_steps(reports[90][scenario]["steps"])


def test_a_prompt_goes_through_all_32_layers(reports):
    layer = ["_rope_store", "_attend", "_merge", "_norm", "_activate", "_norm"]
    before, after = ["_angles", "_read_tokens", "_gather", "_norm"], ["_gather", "_sample"]
    first_layer = [layer[0], "_list_tiles", "_list_work", *layer[1:]]
    step = reports[90]["llama_8b"]["steps"]["prompt"]
    assert step["launches"] == [*before, *first_layer, *layer * 31, *after, "_write_tokens"]


def test_decode_is_one_replay_that_is_queued_before_the_last_step_is_awaited(reports):
    steps = reports[90]["llama_8b"]["steps"]
    assert steps["decode"]["launches"] == ["_sample", "_write_tokens"]
    for name in ("decode", "crowd", "crowd with an adapter"):
        assert steps[name]["events"] == ["replay", "event", "wait"], name
    assert steps["more rows than any graph"]["events"] == ["event", "wait"]


@pytest.mark.parametrize("scenario", ["llama_8b", "mixtral_int4"])
def test_a_step_with_a_prompt_of_up_to_512_tokens_is_one_replay(reports, scenario):
    """Only the head and the sampler are launched after it."""
    for name in ("mixed", "tails", "512 tokens", "adapter"):
        step = reports[90][scenario]["steps"][name]
        assert step["events"] == ["replay", "event", "wait"], name
        assert step["launches"][0] == "_gather" and len(step["launches"]) <= 9, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["attention", "wide_head", "scan", "mixture", "matrix", "block_format", "small_kernel"]
)
@pytest.mark.parametrize("capability", SCENARIOS)
def test_every_variant_compiles_soundly_within_shared_memory(capability, kind):
    check_code(kernels_of(compile_for(capability, [f"every_{kind}"])), capability)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["qwen3_5", "gemma4", "deepseek_v3"])
def test_the_warm_up_covers_other_kinds_of_layer(scenario):
    report = compile_for(90, [scenario])
    check_code(kernels_of(report), 90)
    check_steps(report[scenario]["steps"])
