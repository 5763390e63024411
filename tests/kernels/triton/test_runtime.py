"""`CudaRuntime` on the CUDA stand-in, and Triton's start."""

import gc
import os
import threading
from unittest.mock import patch

import pytest
import torch

from tgi_py.errors import Fault

pytest.importorskip("triton")

from tests.support.cuda import CudaError, FakeCuda
from tgi_py.kernels.triton import runtime
from tgi_py.kernels.triton.tiles import SM_90

MIB = 1 << 20


@pytest.fixture
def cuda():
    if torch.cuda.is_available():
        pytest.skip("it replaces torch.cuda")
    with FakeCuda(total_bytes=80 * MIB, graph_bytes=MIB) as cuda:
        yield cuda


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=FakeCuda.device)


def squaring():
    """A step with a matmul, and its input and output."""
    x = torch.full((1, 1), 2.0, device=FakeCuda.device)
    out = torch.empty_like(x)
    return lambda: torch.mm(x, x, out=out), x, out


def test_the_pool_gets_what_is_free_less_scratch_and_the_fraction_held_back(cuda):
    gpu = runtime.CudaRuntime(cuda.device, memory_fraction=0.75)
    weights = allocate(18)
    allocate(30)  # while loading, which is over
    gpu.reset_peak_memory()
    allocate(2)
    assert (gpu.tiles, gpu.free_memory()) == (SM_90, (80 - 2 - 20) * MIB - weights.nbytes)


def test_graphs_share_a_pool_and_give_all_memory_back_when_dropped(cuda):
    gpu = runtime.CudaRuntime(cuda.device, 1.0)
    replays = [gpu.capture(lambda: allocate(4)) for _ in range(3)]
    assert gpu.free_memory() == (80 - 3 - 4 - 4) * MIB  # the graphs, their pool, an eager step
    gpu.drop_captures()
    assert torch.cuda.mem_get_info() == (80 * MIB, 80 * MIB)
    with pytest.raises(CudaError, match="was reset"):
        replays[0]()


def test_a_capture_waits_for_the_inputs_and_sets_cublas_up_first(cuda):
    step, x, out = squaring()
    seen = []
    replay = runtime.CudaRuntime(cuda.device, 1.0).capture(lambda: seen.append(step().clone()))
    assert seen[0].item() == 4  # from the run before the capture
    x.fill_(3)
    replay()
    assert out.item() == 9


def test_no_graph_loses_its_cublas_workspace_to_the_freeing_of_another(cuda):
    gpu, (step, x, out) = runtime.CudaRuntime(cuda.device, 1.0), squaring()
    trial = gpu.capture(step)
    gpu.drop_captures()
    forgotten, kept, last = (gpu.capture(step) for _ in range(3))
    del trial, forgotten, last
    x.fill_(3)
    kept()
    assert out.item() == 9


def test_old_graphs_are_collected_before_a_capture_and_never_during_one(cuda):
    old = runtime.CudaRuntime(cuda.device, 1.0)
    old.capture(lambda: None)
    old.cycle = old
    del old
    gpu, seen = runtime.CudaRuntime(cuda.device, 1.0), []
    gpu.capture(lambda: seen.append((cuda.memory.driver_bytes, gc.isenabled())))
    assert seen == [(0, True), (0, False)] and gc.isenabled()


def test_another_thread_can_work_aside_during_a_capture(cuda):
    gpu, x = runtime.CudaRuntime(cuda.device, 1.0), torch.tensor([0]).to(cuda.device)

    def add_aside():
        with cuda.attach(), gpu.side_stream():
            x.add_(1)

    def step():
        thread = threading.Thread(target=add_aside)
        thread.start()
        thread.join()

    gpu.capture(step)()
    assert x.item() == 2  # before and during the capture, and in no replay


def test_weights_go_through_a_few_pinned_buffers_and_the_host_does_not_wait(cuda, monkeypatch):
    monkeypatch.setattr(runtime, "_UPLOAD_BYTES", 1024)
    gpu, stream = runtime.CudaRuntime(cuda.device, 1.0), cuda.context.default_stream
    weights = [torch.randn(33, 100).bfloat16() for _ in range(3)] + [torch.tensor(2.0)]
    expected = [weight.clone() for weight in weights]
    copies = [gpu.upload_weight(weight) for weight in weights]
    assert stream.done < stream.queued and cuda.pinned.host_allocs.count(1024) <= 5
    for weight in weights:
        weight.zero_()
    assert all(map(torch.equal, (copy.cpu() for copy in copies), expected))
    assert torch.equal(gpu.upload_weight(expected[0].T).cpu(), expected[0].T)


def test_the_interpreter_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(Fault, match=r"TRITON_INTERPRET is set.*--device cpu"):
        runtime.open_runtime(torch.device("cuda:0"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="here Triton starts")
def test_triton_failing_to_start_gets_a_sentence_even_with_no_writable_home(tmp_path):
    (tmp_path / "file").touch()
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "file")):
        for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
            os.environ.pop(name, None)
        with pytest.raises(Fault, match=r"Triton cannot start \(.+\).*triton-unusable"):
            runtime.start_triton()
        assert os.access(os.environ["TRITON_CACHE_DIR"], os.W_OK)
