"""What a GPU's warm-up must measure and load before the KV pool takes the memory that is left."""

import pytest
import torch

pytest.importorskip("triton")

from tests.shard.test_sizing import pool_bytes
from tests.support.cuda import FakeCuda
from tests.support.cuda.ops import QuickOps
from tests.support.random_llama import llama, write_model
from tests.support.runner import Driver, SchedulerLoop
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import CudaRuntime
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams
from tgi_py.shard import warm_up
from tgi_py.shard.model_runner import ModelRunner

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")

MIB = 1 << 20
FLAGS = {"device": "cpu", "dtype": "float32", "max_batch_size": 4, "max_active_adapters": 1}
SMALL_POOL = FLAGS | {"max_batch_total_tokens": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its context is so long that only memory bounds the pool."""
    config = llama(128, 128, 1, 2, 2, 256, max_position_embeddings=1 << 18)
    return write_model(tmp_path_factory.mktemp("model"), config)


def prompt(length):
    return [1 + (length + 7 * i) % 255 for i in range(length)]


def start_with_ten_graphs(cuda, folder):
    flags = {"speculate": 3, "max_batch_prefill_tokens": 32, "adapter_memory_fraction": 0.01}
    return Driver(folder, ops=QuickOps(cuda, (2, 4)), admin_key="key", **FLAGS | flags)


@pytest.mark.parametrize("graph_mib", [1, 64])
def test_the_pool_leaves_room_for_the_graphs_whatever_they_cost(folder, graph_mib):
    with FakeCuda(total_bytes=(320 + 10 * graph_mib) * MIB, graph_bytes=graph_mib * MIB) as cuda:
        driver = start_with_ten_graphs(cuda, folder)
        assert cuda.memory.driver_bytes == 10 * graph_mib * MIB  # the profiling pass's are gone
        assert 256 * MIB < cuda.memory.available < 260 * MIB
        assert pool_bytes(driver) > 50 * MIB
        replays = cuda.replays
        [out] = driver.generate([prompt(3)], 4)
        assert (len(out.tokens), out.error) == (4, None) and cuda.replays > replays


def test_adapters_get_memory_and_graphs_only_if_one_can_load(folder):
    def start(**flags):
        with FakeCuda(total_bytes=300 * MIB) as cuda:
            ops, flags = QuickOps(cuda, (2,)), FLAGS | flags
            limits = Driver(folder, ops=ops, max_batch_prefill_tokens=2, **flags).capabilities
            return limits.adapter_bytes, limits.blocks, cuda.captures

    adapter_bytes, blocks, captures = start()
    assert adapter_bytes == 0
    ways = {"admin_key": "key", "allow_adapters_from": ("hub",), "lora_adapters": ("org/a",)}
    for flag, value in (ways | {"mode": "lorax"}).items():
        adapter_bytes, fewer_blocks, more_captures = start(**{flag: value})
        assert adapter_bytes > 0 and more_captures == 2 * captures, flag
        assert fewer_blocks == pytest.approx(0.9 * blocks, rel=0.1) and fewer_blocks < blocks


def test_without_the_profiling_graphs_the_pool_would_take_their_memory(folder, monkeypatch):
    # That frees them just before memory is measured.
    monkeypatch.setattr(ModelRunner, "warm_up_matmuls", ModelRunner.drop_captures)
    with (
        FakeCuda(total_bytes=600 * MIB, graph_bytes=40 * MIB) as cuda,
        pytest.raises(torch.OutOfMemoryError, match="for a graph"),
    ):
        start_with_ten_graphs(cuda, folder)


def test_a_gpu_may_cache_in_its_whole_pool_and_gets_a_gpus_step_deadline(folder):
    with FakeCuda() as cuda:
        limits = Driver(
            folder, ops=QuickOps(cuda, (2,)), max_batch_prefill_tokens=8, **SMALL_POOL
        ).capabilities
    assert (limits.max_cached_blocks, limits.min_weight_bytes_per_second) == (None, 5e12)


def test_the_pool_leaves_room_for_cublas_kernels(folder):
    with FakeCuda(total_bytes=700 * MIB, kernel_bytes=4 * MIB) as cuda:
        start_with_ten_graphs(cuda, folder)
        assert len(cuda.cublas_kernels) == 3 * 32  # matrix shapes, token counts
        assert 256 * MIB < cuda.memory.available < 260 * MIB


def serve_many_sizes(driver):
    """Each prompt alone, so that it sets its step's size; then a batch with every sampler path."""
    loop, scored = SchedulerLoop(driver), LogprobOptions(prompt_logprobs=True)
    outs = []
    for length in (1, 3, 37, 300, 511, 513, 601, 700, 1000):
        outs.append(
            loop.add(Request(prompt=prompt(length), max_new_tokens=2, logprob_options=scored))
        )
        loop.finish()
    sampling = SamplingParams(temperature=1, logit_bias=((40, 14.0),), watermark=True)
    for length in (5, 6, 7, 8):
        fields = {"sampling": sampling, "logprob_options": LogprobOptions(top_n=3)}
        outs.append(loop.add(Request(prompt=prompt(length), max_new_tokens=5, **fields)))
    loop.finish()
    return outs


def start_for_many_sizes(cuda, folder):
    return Driver(folder, ops=QuickOps(cuda, (2,)), max_batch_prefill_tokens=720, **SMALL_POOL)


def test_no_request_loads_a_cublas_kernel_or_pins_memory(folder):
    with FakeCuda() as cuda:
        driver = start_for_many_sizes(cuda, folder)
        kernels, pinned = set(cuda.cublas_kernels), len(cuda.pinned.host_allocs)
        outs = serve_many_sizes(driver)
        assert cuda.cublas_kernels - kernels == set()
        assert cuda.pinned.host_allocs[pinned:] == []
    # The larger steps were padded, which must change nothing.
    expected = serve_many_sizes(Driver(folder, kernels="reference", **SMALL_POOL))
    for out, reference in zip(outs, expected, strict=True):
        assert (out.error, out.tokens) == (None, reference.tokens)
        assert out.prompt_logprobs == pytest.approx(reference.prompt_logprobs, abs=1e-4)


def test_without_their_warm_up_the_first_request_would_do_both(folder, monkeypatch):
    monkeypatch.setattr(ModelRunner, "warm_up_matmuls", lambda self: None)
    monkeypatch.setattr(warm_up, "reserve_staging", lambda runtime, max_words: None)
    with FakeCuda() as cuda:
        driver = start_for_many_sizes(cuda, folder)
        kernels, pinned = len(cuda.cublas_kernels), len(cuda.pinned.host_allocs)
        driver.generate([prompt(650)], 1)  # too long for a graph
        assert len(cuda.cublas_kernels) > kernels and len(cuda.pinned.host_allocs) > pinned


def test_quantised_weights_warm_the_sizes_that_reach_cublas(folder):
    """In bf16, whose fp32 logits are a cuBLAS call of their own. No Triton kernel runs."""
    with FakeCuda() as cuda:
        cuda.launch = lambda kernel, /, *args, **kwargs: None
        ops = TritonOps(CudaRuntime(cuda.device, 1.0), torch.bfloat16, torch.bfloat16, ())
        driver = Driver(
            folder, ops=ops, quantize="int4", max_batch_prefill_tokens=720, **SMALL_POOL
        )
        kernels = set(cuda.cublas_kernels)
        assert {257, 300, 576, 720} <= {layout[0][0][0] for _, layout in kernels}
        for length in (7, 257, 300, 513, 719):
            driver.generate([prompt(length)], 1)
        assert cuda.cublas_kernels - kernels == set()
