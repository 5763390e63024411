import pytest
import torch

from tgi_py.errors import Fault
from tgi_py.kernels import select
from tgi_py.settings import Settings
from tgi_py.system import devices
from tgi_py.system.devices import Gpu, GpuInventory

H100, T4 = Gpu("NVIDIA H100", 80 << 30, (9, 0)), Gpu("Tesla T4", 16 << 30, (7, 5))
NO_GPU = Fault("no-gpu", "No GPU is visible", "give it one")


@pytest.fixture
def choose(monkeypatch):
    """`meta` stands in for a GPU."""
    threads = torch.get_num_threads()

    def choose(gpus=(), stored="bfloat16", shards=1, **flags):
        monkeypatch.setattr(
            devices, "find_gpus", lambda: GpuInventory(gpus, None if gpus else NO_GPU)
        )
        if shards <= len(gpus):
            monkeypatch.setattr(select, "_open_gpu", lambda *_: torch.device("meta"))
        return select.choose_ops(Settings(**flags), stored, 0, shards)

    yield choose
    torch.set_num_threads(threads)


def test_without_a_gpu_it_takes_the_cpu_and_says_why(choose):
    ops, summary = choose(threads=2)
    assert (ops.name, ops.dtype, ops.kv_dtype) == ("cpu", torch.float32, torch.int16)
    assert "the CPU (2 threads)" in summary and summary.endswith("No GPU is visible: give it one.")


def test_the_cpu_can_be_asked_for(choose):
    ops, summary = choose((H100,), device="cpu", kernels="reference", dtype="float32")
    assert (ops.name, ops.device.type, ops.kv_dtype) == ("reference", "cpu", torch.float32)
    assert "--device cpu" in summary


@pytest.mark.parametrize(
    ("stored", "flags", "dtype", "kv_dtype"),
    [
        ("bfloat16", {}, torch.bfloat16, torch.bfloat16),
        ("float32", {}, torch.float16, torch.float16),
        ("float16", {"dtype": "bfloat16"}, torch.bfloat16, torch.bfloat16),
        ("float16", {"kv_cache_dtype": "fp8_e5m2"}, torch.float16, torch.float8_e5m2),
    ],
)
def test_a_gpu_gets_triton(choose, stored, flags, dtype, kv_dtype):
    pytest.importorskip("triton")
    ops, summary = choose((H100,), stored, **flags)
    assert (ops.name, ops.dtype, ops.kv_dtype) == ("triton", dtype, kv_dtype)
    assert "NVIDIA H100, 80 GiB" in summary


def test_an_old_gpu_can_run_the_reference(choose):
    assert choose((T4,), kernels="reference")[0].dtype == torch.float16


def test_the_reference_keeps_to_the_memory_fraction(choose, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 << 30, 80 << 30))
    ops, _ = choose((H100,), kernels="reference", cuda_memory_fraction=0.5)
    assert ops.runtime.free_memory() == 10 << 30


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"device": "cuda"}, "no-gpu"),
        ({"gpus": (T4,)}, "gpu-too-old"),
        ({"gpus": (H100,), "shards": 2}, "too-few-gpus"),
        ({"kv_cache_dtype": "int3"}, "bad-flag"),
        ({"kernels": "triton"}, "triton-without-gpu"),
    ],
)
def test_refusals(choose, monkeypatch, options, code):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Fault) as caught:
        choose(**options)
    assert caught.value.code == code
