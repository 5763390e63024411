"""Chooses the device, the back end and the types, and says why."""

import torch
from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.settings import Settings
from tgi_py.system import devices
from tgi_py.system.memory import usable_cores

KV_DTYPES = {
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}


def choose_ops(
    settings: Settings,
    checkpoint_dtype: torch.dtype | None,
    local_rank: int,
    local_size: int,
    plain: bool = False,
) -> tuple[Ops, str]:
    """Returns the back end and a line for the log. `plain` asks for the reference."""
    kernels = "reference" if plain else settings.kernels
    threads = settings.threads or max(1, usable_cores() // local_size)
    torch.set_num_threads(threads)
    if gpus := devices.check_devices(replace(settings, kernels=kernels), local_size):
        device = _open_gpu(gpus, local_rank)
        gpu = gpus[local_rank]
        place, advice = f"{device} ({gpu.name}, {gpu.memory / 2**30:.0f} GiB)", ""
        dtype, reason = _gpu_dtype(settings, checkpoint_dtype, gpu)
        kv_dtype = _kv_dtype(settings, dtype)
    else:
        device = torch.device("cpu")
        place = f"the CPU ({threads} thread{'s' * (threads > 1)})"
        advice = " --device cpu was given." if settings.device == "cpu" else _why_no_gpu()
        dtype, reason = torch.float32, "always, on a CPU"
        narrow = torch.int16 if kernels == "auto" else torch.float16
        kv_dtype = _kv_dtype(settings, dtype if settings.dtype == "float32" else narrow)

    ops: Ops
    if kernels == "reference":
        ops = ReferenceOps(device, dtype, kv_dtype, memory_fraction=settings.cuda_memory_fraction)
    elif gpus or kernels == "triton":
        ops = _triton_ops(settings, device, dtype, kv_dtype)
    else:
        from tgi_py.kernels.cpu.ops import CpuOps

        ops = CpuOps(kv_dtype, threads)
    return ops, (
        f"Running on {place} with the {ops.name} kernels, {_name(dtype)} activations ({reason}) "
        f"and the KV cache in {_name(kv_dtype)}.{advice}"
    )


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
            f"({str(error).splitlines()[0]})",
            f"check with `nvidia-smi` that it is free, and that the driver supports CUDA "
            f"{torch.version.cuda}",
        ) from error
    return device


def _gpu_dtype(
    settings: Settings, checkpoint_dtype: torch.dtype | None, gpu: devices.Gpu
) -> tuple[torch.dtype, str]:
    if settings.dtype:
        return getattr(torch, settings.dtype), "as --dtype asks"
    if gpu.capability < devices.OLDEST_CAPABILITY:
        return torch.float16, "this GPU has no bfloat16"
    if checkpoint_dtype in (torch.float16, torch.bfloat16):
        return checkpoint_dtype, "as the checkpoint has"
    return torch.float16, "the default; --dtype bfloat16 has more range"


def _kv_dtype(settings: Settings, default: torch.dtype) -> torch.dtype:
    if settings.kv_cache_dtype in (None, "auto"):
        return default
    if settings.kv_cache_dtype not in KV_DTYPES:
        raise Fault(
            "unknown-kv-cache-dtype",
            f"--kv-cache-dtype {settings.kv_cache_dtype} is not a type that the cache can hold",
            f"use one of {', '.join(KV_DTYPES)}",
        )
    return KV_DTYPES[settings.kv_cache_dtype]


def _triton_ops(
    settings: Settings, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype
) -> Ops:
    from tgi_py.kernels.triton.ops import TritonOps
    from tgi_py.kernels.triton.runtime import open_runtime

    runtime = open_runtime(device, settings.cuda_memory_fraction)
    return TritonOps(runtime, dtype, kv_dtype, settings.cuda_graphs)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
