import gc
import os
import weakref
from unittest.mock import MagicMock, create_autospec, patch

import pytest
import torch

from tgi_py.core.errors import Fault

pytest.importorskip("triton")

from tgi_py.kernels.triton import runtime
from tgi_py.kernels.triton.tiles import SM_90

GIB = 1 << 30


@pytest.fixture
def cuda():
    """torch.cuda, with its real signatures and no effect."""
    names = "Stream Event CUDAGraph graph stream device current_stream synchronize empty_cache"
    names += " get_device_properties mem_get_info max_memory_allocated memory_allocated"
    names += " reset_peak_memory_stats"
    mocks = {name: create_autospec(getattr(torch.cuda, name)) for name in names.split()}
    mocks["get_device_properties"].return_value = MagicMock(major=9, minor=0)
    with patch.multiple(torch.cuda, **mocks):
        yield torch.cuda


def test_the_pool_gets_what_is_free_less_scratch_and_the_fraction_held_back(cuda):
    gpu = runtime.CudaRuntime(torch.device("cuda:1"), memory_fraction=0.75)
    cuda.mem_get_info.return_value = (60 * GIB, 80 * GIB)
    cuda.max_memory_allocated.return_value, cuda.memory_allocated.return_value = 19 * GIB, 18 * GIB
    assert (gpu.tiles, gpu.free_memory()) == (SM_90, (60 - 2 - 20) * GIB)


def test_a_step_runs_once_before_its_capture_and_graphs_share_a_pool(cuda):
    gpu, captures_begun = runtime.CudaRuntime(torch.device("cuda:0"), 1.0), []
    for _ in range(2):
        gpu.capture(lambda: captures_begun.append(cuda.graph.call_count))
    assert captures_begun == [0, 1, 1, 2]
    pools = [arguments.args[1] for arguments in cuda.graph.call_args_list]
    assert pools == [None, cuda.CUDAGraph().pool()]


def test_old_graphs_are_freed_before_a_capture_and_never_during_one(cuda):
    def old_graph():
        pass

    old_graph.cycle, alive = old_graph, weakref.ref(old_graph)
    del old_graph
    gpu, seen = runtime.CudaRuntime(torch.device("cuda:0"), 1.0), []
    gpu.capture(lambda: seen.append((alive(), gc.isenabled())))
    assert seen == [(None, True), (None, False)] and gc.isenabled()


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
