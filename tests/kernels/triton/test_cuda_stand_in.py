"""The CUDA stand-in is as strict as CUDA: each test here is a mistake that it must expose."""

import threading
from contextlib import suppress

import pytest
import torch

pytest.importorskip("triton")

from tests.support.cuda import CudaError, FakeCuda
from tests.support.cuda.memory import POISON_INT32

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")


@pytest.fixture
def cuda():
    with FakeCuda(total_bytes=16 << 20) as cuda:
        yield cuda


def pinned(*values):
    buffer = torch.empty(len(values), dtype=torch.int32, pin_memory=True)
    return buffer.copy_(torch.tensor(values))


def on_device(*values):
    return torch.tensor(values).to(FakeCuda.device)


def record_event():
    event = torch.cuda.Event()
    event.record()
    return event


def capture(run, stream=None, mode="thread_local"):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream or torch.cuda.Stream(), capture_error_mode=mode):
        run()
    return graph


def test_a_download_is_poison_until_its_own_fence(cuda):
    x = on_device(1, 2).int()
    first, done_first = (x + 1).to("cpu", non_blocking=True), record_event()
    second, done_second = (x + 2).to("cpu", non_blocking=True), record_event()
    assert first.tolist() == [POISON_INT32] * 2 and not done_first.query()
    done_first.synchronize()
    assert (first.tolist(), second.tolist()) == ([2, 3], [POISON_INT32] * 2)
    while not done_second.query():
        pass
    assert second.tolist() == [3, 4]


def test_an_upload_reads_pinned_memory_late_and_pageable_memory_at_once(cuda):
    hosts = pinned(1), torch.tensor([1], dtype=torch.int32)
    uploads = [host.to(cuda.device, non_blocking=True) for host in hosts]
    for host in hosts:
        host.fill_(2)
    assert [upload.item() for upload in uploads] == [2, 1]


def test_a_freed_pinned_buffer_is_reused_only_after_its_copy(cuda):
    uploads = [pinned(value).to(cuda.device, non_blocking=True) for value in (1, 2)]
    assert [upload.item() for upload in uploads] == [1, 2]
    pinned(3)
    assert cuda.pinned.host_allocs == [4, 4]


def test_torchs_capture_empties_the_pinned_pool(cuda):
    pinned(1)
    capture(lambda: None)
    pinned(1)
    assert cuda.pinned.host_allocs == [4, 4]


@pytest.mark.parametrize(("waits", "seen"), [(False, 1), (True, 2)])
def test_streams_are_ordered_only_by_waits(cuda, waits, seen):
    x, side = on_device(1), torch.cuda.Stream()
    x.add_(1)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert x.item() == seen


def test_a_freed_tensor_serves_its_own_stream_but_no_other(cuda):
    x, side = on_device(1.0), torch.cuda.Stream()
    own = x + 1
    with torch.cuda.stream(side):
        other = x + 1
    del x
    assert own.item() == 2
    with torch.cuda.stream(side):
        assert other.isnan().item()


def test_a_capture_runs_nothing_and_freezes_scalars_and_addresses(cuda):
    total, state = on_device(0.0), {"x": on_device(1.0), "factor": 2}
    graph = capture(lambda: total.add_(state["x"] * state["factor"]))
    assert total.item() == 0
    captured = state["x"].fill_(3)
    state.update(x=on_device(100.0), factor=100)
    graph.replay()
    graph.replay()
    assert total.item() == 12
    del captured
    graph.replay()
    assert total.isnan().item()


REFUSED = {
    "item": lambda x: x.sum().item(),
    "mask": lambda x: x[x > 0],
    "download": lambda x: x.cpu(),
    "pageable upload": lambda x: x.copy_(torch.ones(1, 1), non_blocking=True),
    "device sync": lambda x: torch.cuda.synchronize(),
    "stream sync": lambda x: torch.cuda.current_stream().synchronize(),
    "event query": lambda x: torch.cuda.Event().query(),
    "first use of cuBLAS": lambda x: x @ x,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_capture_refuses_what_cuda_refuses(cuda, name):
    x = on_device([1.0])
    with pytest.raises(CudaError, match="not permitted during a capture"):
        capture(lambda: REFUSED[name](x))


def test_another_thread_may_sync_only_during_a_thread_local_capture(cuda):
    def sync():
        with suppress(CudaError):
            torch.cuda.Stream().synchronize()

    def run():
        thread = threading.Thread(target=sync)
        thread.start()
        thread.join()

    capture(run, mode="thread_local")
    with pytest.raises(CudaError, match="the capture is void"):
        capture(run, mode="global")


def test_freeing_a_graph_breaks_the_matmuls_of_its_streams_other_graphs(cuda):
    x, out, stream = on_device([2.0]), on_device([0.0]), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.mm(x, x, out=out)
    graphs = [capture(lambda: torch.mm(x, x, out=out), stream) for _ in range(2)]
    graphs[0].replay()
    assert out.item() == 4
    graphs.pop()
    graphs[0].replay()
    with pytest.raises(CudaError, match="workspace was freed"):
        out.item()


def test_memory_is_cached_by_torch_and_pooled_by_graphs(cuda):
    def scratch():
        torch.empty(4 << 20, dtype=torch.uint8, device=cuda.device)

    def taken():
        free, total = torch.cuda.mem_get_info()
        return (total - free) >> 20

    scratch()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 4 << 20)
    assert taken() == 4
    graph = capture(scratch)
    torch.cuda.empty_cache()
    assert taken() == 4 + 1  # the graph's pool, and the graph
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(12 << 20, dtype=torch.uint8, device=cuda.device)
    del graph
    torch.cuda.empty_cache()
    assert taken() == 0


def test_a_kernel_refuses_a_host_tensor(cuda):
    with pytest.raises(CudaError, match="on cpu, not on the device"):
        on_device(1.0, 2.0).add_(torch.ones(2))
