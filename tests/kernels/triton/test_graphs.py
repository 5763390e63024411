"""Steps padded to a bucket and replayed, against the same steps run as they are."""

from itertools import product

import pytest
import torch

from tests.support.random_llama import LLAMA_8B, TOY, write_model
from tests.support.runner import Driver
from tgi_py.kernels.batch import BatchShape
from tgi_py.shard.inputs import BatchRow, shape_of

triton = pytest.importorskip("triton")

from tgi_py.kernels.triton import shapes  # noqa: E402
from tgi_py.kernels.triton.ops import TritonOps  # noqa: E402
from tgi_py.kernels.triton.runtime import TritonRuntime  # noqa: E402

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if GPU else []


def decode(rows, tokens=1, adapters=False):
    return BatchShape(rows * tokens, rows, rows, tokens, 0, rows * tokens, adapters)


def warmed(buckets, rows=100, tokens=4096, row_tokens=4):
    ops = TritonOps(TritonRuntime(torch.device("cpu")), torch.float16, torch.float16, buckets)
    ops.runtime.warm_up_shapes(rows, tokens, row_tokens)
    return ops


def test_a_step_takes_the_smallest_bucket_that_holds_it():
    ops = warmed(None)
    assert ops.runtime.bucket(decode(1)) == decode(1)
    assert ops.runtime.bucket(decode(17, adapters=True)) == decode(24, adapters=True)
    assert ops.runtime.bucket(BatchShape(4, 3, 3, 2, 0, 4)) == decode(4, 4)
    assert ops.runtime.bucket(decode(97)) == decode(100)  # the most rows that there can be


def mixed(tokens, rows, adapters=False):
    return BatchShape(tokens, rows, rows, 8, tokens, 0, adapters)


def test_a_step_with_a_prompt_takes_a_graph_for_any_mix_of_rows():
    bucket = warmed(None).runtime.bucket
    assert bucket(BatchShape(10, 2, 1, 1, 9, 2)) == bucket(decode(1, 5)) == mixed(32, 32)
    assert bucket(BatchShape(300, 1, 0, 0, 300, 1, adapters=True)) == mixed(320, 64, adapters=True)
    assert bucket(BatchShape(300, 65, 64, 1, 236, 65)) == mixed(320, 100)


@pytest.mark.parametrize("max_rows", [1, 20, 100, 512])
def test_any_prompt_of_up_to_512_tokens_has_a_graph_beside_any_number_of_streams(max_rows):
    bucket = warmed(None, max_rows).runtime.bucket
    lengths, streams = (1, 2, 5, 8, 9, 33, 200, 511, 512), range(max_rows)
    for length, num_streams, adapter in product(lengths, streams, (-1, 0)):
        rows = [BatchRow(0, 0, 1, 1)] * num_streams + [BatchRow(0, 0, length, 1, adapter)]
        graph = bucket(step := shape_of(rows))
        assert graph.adapters == step.adapters and graph.rows >= step.rows
        assert graph.tokens >= step.tokens
        assert graph.outputs or graph.tokens < step.tokens + 128
        assert bucket(graph) == graph, "the warm-up would not capture it"


def test_other_steps_run_eagerly():
    assert warmed(None).runtime.bucket(BatchShape(700, 1, 0, 0, 700, 1)) is None
    assert warmed(None).runtime.bucket(BatchShape(9, 1, 0, 0, 9, 1, images=True)) is None
    assert warmed((1, 2)).runtime.bucket(decode(3)) is None
    assert warmed(()).runtime.bucket(decode(1)) is None


def test_a_large_eager_step_is_padded_to_a_size_that_was_warmed():
    padded = warmed(None, tokens=1000).runtime.padded_tokens
    expected = {1: 1, 511: 511, 512: 512, 513: 576, 576: 576, 961: 1000, 1000: 1000}
    assert {tokens: padded(tokens) for tokens in expected} == expected


def test_padding_a_prompts_step_changes_no_token(tmp_path, monkeypatch):
    monkeypatch.setattr(shapes, "_EXACT_TOKENS", 8)
    monkeypatch.setattr(shapes, "_TOKEN_MULTIPLE", 16)
    folder, prompts = write_model(tmp_path, TOY | {"num_hidden_layers": 1}), [[5, 6], [*range(9)]]
    flags = {"dtype": "float32", "max_batch_prefill_tokens": 32, "cuda_graphs": ()}
    padding = Driver(folder, kernels="triton", **flags)
    assert padding.model.ops.runtime.padded_tokens(11) == 16
    expected = Driver(folder, kernels="reference", dtype="float32").generate(prompts, 1)
    for ours, reference in zip(padding.generate(prompts, 1), expected, strict=True):
        assert ours.tokens == reference.tokens
        assert ours.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def test_graphs_give_what_eager_steps_give(tmp_path):
    """Without a GPU nothing is captured, but the steps are padded all the same."""
    folder = write_model(tmp_path, TOY | {"num_hidden_layers": 2 if GPU else 1})
    prompts, flags = [[5, 6] * 5, [9], [3, 4]], {"kernels": "triton", "dtype": "float32"}
    replayed, eager = (
        Driver(folder, cuda_graphs=buckets, speculate=3, **flags).generate(
            prompts, 70 if GPU else 2
        )
        for buckets in ((4,), ())
    )
    for ours, expected in zip(replayed, eager, strict=True):
        assert ours.tokens == expected.tokens
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.skipif(not GPU, reason="needs a CUDA device")
@pytest.mark.parametrize(
    "flags", [{}, {"quantize": "int4", "kv_cache_dtype": "fp8_e4m3fn"}], ids=["bf16", "quantised"]
)
def test_at_real_widths_no_step_compiles_or_syncs(tmp_path, monkeypatch, flags):
    folder = write_model(tmp_path, LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 32000})
    driver = Driver(folder, max_batch_total_tokens=16384, **flags)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = driver.generate([list(range(1, 1 + n)) for n in (1, 7, 33, 300, 3000)], 40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
    assert all(len(out.tokens) == 40 and out.error is None for out in outs)
