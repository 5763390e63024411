"""Chooses a shard's device and kernel back end, and says why."""

import torch
from msgspec.structs import replace

from tgi_py.errors import Fault, first_line
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.settings import Settings
from tgi_py.specs.dtypes import ModelDtypes, choose_dtypes
from tgi_py.system import devices
from tgi_py.system.memory import usable_cores


def choose_ops(
    settings: Settings, stored_dtype: str, local_rank: int, local_size: int
) -> tuple[Ops, str]:
    """The back end for this shard, and a line about it for the log."""
    ops, dtypes, gpu = _open_back_end(settings, stored_dtype, local_rank, local_size)
    if gpu:
        place, advice = f"{ops.device} ({gpu.name}, {gpu.memory / 2**30:.0f} GiB)", ""
    else:
        num_threads = _num_threads(settings, local_size)
        place = f"the CPU ({num_threads} thread{'s' * (num_threads > 1)})"
        advice = " --device cpu was given." if settings.device == "cpu" else _why_no_gpu()
    return ops, (
        f"Running on {place} with the {ops.name} kernels, {dtypes.activations} activations "
        f"({dtypes.reason}) and the KV cache in {dtypes.kv_cache}.{advice}"
    )


def choose_fallback_ops(
    settings: Settings, stored_dtype: str, local_rank: int, local_size: int
) -> tuple[Ops, torch.dtype]:
    """For a model that transformers runs: the reference back end, and the weights' dtype."""
    settings = replace(settings, kernels="reference")
    ops, dtypes, _ = _open_back_end(settings, stored_dtype, local_rank, local_size, fallback=True)
    return ops, getattr(torch, dtypes.weights)


def _open_back_end(
    settings: Settings, stored_dtype: str, local_rank: int, local_size: int, fallback: bool = False
) -> tuple[Ops, ModelDtypes, devices.Gpu | None]:
    num_threads = _num_threads(settings, local_size)
    torch.set_num_threads(num_threads)
    gpus = devices.check_devices(settings, local_size)
    gpu = gpus[local_rank] if gpus else None
    device = _open_gpu(gpus, local_rank) if gpus else torch.device("cpu")
    dtypes = choose_dtypes(settings, stored_dtype, gpu, fallback=fallback)
    dtype, kv_dtype = getattr(torch, dtypes.activations), getattr(torch, dtypes.kv_cache)

    ops: Ops
    if settings.kernels == "reference":
        ops = ReferenceOps(device, dtype, kv_dtype, memory_fraction=settings.cuda_memory_fraction)
    elif gpu or settings.kernels == "triton":
        ops = _triton_ops(settings, device, dtype, kv_dtype)
    else:
        from tgi_py.kernels.cpu.ops import CpuOps

        ops = CpuOps(kv_dtype, num_threads, float32=settings.dtype == "float32")
    return ops, dtypes, gpu


def _num_threads(settings: Settings, local_size: int) -> int:
    return settings.threads or max(1, usable_cores() // local_size)


def _why_no_gpu() -> str:
    obstacle = devices.find_gpus().obstacle
    return f" {obstacle.problem}: {obstacle.remedy}." if obstacle else ""


def _open_gpu(gpus: tuple[devices.Gpu, ...], local_rank: int) -> torch.device:
    device = torch.device("cuda", local_rank)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a build without code for this GPU fails only now
    except RuntimeError as error:
        raise Fault(
            "cuda-unusable",
            f"torch {torch.__version__} cannot use the {gpus[local_rank].name} "
            f"({first_line(error)})",
            f"check with `nvidia-smi` that it is free, and that the driver supports CUDA "
            f"{torch.version.cuda}",
        ) from error
    return device


def _triton_ops(
    settings: Settings, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype
) -> Ops:
    from tgi_py.kernels.triton.ops import TritonOps
    from tgi_py.kernels.triton.runtime import open_runtime

    runtime = open_runtime(device, settings.cuda_memory_fraction)
    return TritonOps(runtime, dtype, kv_dtype, settings.cuda_graphs)
