"""The self-check at start, on the code that Triton compiles."""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.compiled.test_checks import mutate
from tests.kernels.triton.aot import compiling
from tests.models.checked import Checked, ignore
from tests.support.ptx import install
from tests.support.tiny import make_tiny
from tgi_py.errors import Fault
from tgi_py.kernels.triton import sampling
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import architecture
from tgi_py.models.self_check import products
from tgi_py.models.self_check.harness import Harness
from tgi_py.shard.worker import ModelWorker

BF16, FP16 = torch.bfloat16, torch.float16
MARGIN = 0.5  # right kernels must stay within this share of the error that is allowed
PROCESSORS = 8  # few, so that the check's padded steps are small


def back_end(capability, dtype=BF16, kv_dtype=None, processors=PROCESSORS):
    runtime = TritonRuntime(torch.device("cpu"), architecture(divmod(capability, 10)), processors)
    return TritonOps(runtime, dtype, kv_dtype or dtype, graph_batch_sizes=(1, 24))


def test_it_passes_the_sampler_and_catches_a_deleted_loop(tmp_path, monkeypatch):
    """Started as aliases, the draw's variables make Triton delete its loop over the vocabulary."""
    install(90)
    checked = Checked(make_tiny(tmp_path, vocab_size=8448), back_end(90), PROCESSORS)
    assert checked.run("sample") < MARGIN
    start = "chosen, chosen_target = tl.zeros([], tl.int32), tl.zeros([], tl.float32)"
    mutant = mutate(sampling, start, "chosen, chosen_target = first, target", tmp_path)
    monkeypatch.setattr(sampling, "sample", mutant.sample)
    with pytest.raises(Fault, match=r"The sample kernel .* 8191 for 8447.*\[kernel-mismatch\]"):
        checked.run("sample")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "family", "dtype", "kv_dtype", "flags"),
    [
        (90, "llama", BF16, None, {"quantize": "int4"}),
        (90, "qwen2_moe", BF16, torch.float8_e4m3fn, {"lora": False}),
        (80, "gemma2", FP16, torch.int8, {"quantize": "fp8", "lora": False}),
        (80, "mpt", BF16, torch.float8_e5m2, {"lora": False}),
        (90, "gemma2", BF16, None, {"quantize": "int4", "world_size": 3}),  # strided logits
    ],
)
def test_right_kernels_pass(tmp_path, capability, family, dtype, kv_dtype, flags):
    install(capability)
    ops = back_end(capability, dtype, kv_dtype)
    assert 0 < Checked(make_tiny(tmp_path, family), ops, PROCESSORS, **flags).run() < MARGIN


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_trained_weights_pass_on_an_h100(smollm, quantize):
    install(90)
    assert 0 < Checked(smollm, back_end(90, processors=132), 132, quantize=quantize).run() < MARGIN


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quantize"), [("llama", "int4"), ("qwen2_moe", None)])
def test_it_launches_the_compiled_variants_that_serving_does(
    tmp_path, monkeypatch, family, quantize
):
    """So it checks all the code that serves, and adds no compile to a start."""
    ops = back_end(90)
    ops.runtime.compiles = True  # or there would be no warm-up
    flags = {"quantize": quantize, "max_batch_prefill_tokens": 512}
    checked = Checked(make_tiny(tmp_path, family), ops, PROCESSORS, **flags)
    # Nothing is executed here, so there are no results to judge.
    monkeypatch.setattr(Harness, "expect", lambda *arguments, **options: None)
    monkeypatch.setattr(products, "_expect_written", lambda *arguments: None)
    with compiling(90) as launched:
        checked.run()
        count = len(launched)
        ModelWorker().init_runtime(checked.model, checked.load, ignore)
    by_check, by_warm_up = (
        {(kernel.name, kernel.hash) for kernel in kernels}
        for kernels in (launched[:count], launched[count:])
    )
    assert by_check == by_warm_up
