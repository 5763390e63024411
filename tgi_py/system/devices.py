"""Finds the GPUs that this process can use, or why it cannot, without importing torch."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tgi_py.errors import Fault, TypedFault
from tgi_py.settings import Settings
from tgi_py.system import driver_probe
from tgi_py.system.children import python_command, python_environment

OLDEST_CAPABILITY = (8, 0)  # the oldest that Triton supports, and the first with bf16

_DRIVER = driver_probe.DRIVER_LIBRARY
_PROBE_TIMEOUT_SECONDS = 60
_NO_DEVICE, _STUB_LIBRARY = 100, 34  # CUresult
_DRIVER_RELEASE = "/proc/driver/nvidia/version"
_MIN_DRIVER_RELEASES = {12: 525, 13: 580}  # the first release that runs each major version of CUDA
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io")


class DriverTooOld(TypedFault):
    """The NVIDIA driver cannot run the CUDA version that torch was built for."""

    code = "gpu-driver-too-old"


class Gpu(NamedTuple):
    """One NVIDIA GPU, as the driver describes it."""

    name: str
    memory: int  # bytes in all, used or not
    capability: tuple[int, int]  # compute capability


class Driver(NamedTuple):
    """The version of the NVIDIA driver."""

    cuda: tuple[int, int]  # the newest CUDA that it supports
    release: str | None = None  # such as 550.54.15

    def __str__(self) -> str:
        supports = f"for CUDA {self.cuda[0]}.{self.cuda[1]}"
        return f"{self.release} {supports}" if self.release else supports


class GpuInventory(NamedTuple):
    """The visible GPUs, and the fault that prevents their use, if there is one."""

    gpus: tuple[Gpu, ...] = ()  # in CUDA's order, after CUDA_VISIBLE_DEVICES
    obstacle: Fault | None = None  # why none can be used


@cache
def find_gpus() -> GpuInventory:
    """This host's GPUs. It never raises, whatever state the driver is in."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return GpuInventory(obstacle=_no_driver_fault())
    status, gpus, _ = _probe()
    if status == _STUB_LIBRARY:
        return GpuInventory(obstacle=_no_driver_fault())
    if status not in (0, _NO_DEVICE):
        return GpuInventory(obstacle=_broken_driver_fault(status))
    return GpuInventory(gpus, _torch_obstacle(gpus[0]) if gpus else _no_visible_gpu_fault())


def installed_driver() -> Driver:
    """The driver's version. Call it only if `find_gpus` finds a GPU."""
    _, _, version = _probe()
    return Driver((version // 1000, version % 1000 // 10), _driver_release())


def serving_gpus(settings: Settings) -> tuple[Gpu, ...]:
    """The GPUs that the shards will run on, or none for the CPU. Raises `Fault`."""
    if settings.device == "cpu":
        return ()
    gpus, obstacle = find_gpus()
    if obstacle is None:
        return gpus
    # An old driver is an error even with no --device: someone who has a GPU and a CUDA build of
    # torch does not want a silent fallback to the CPU.
    if settings.device == "cuda" or isinstance(obstacle, DriverTooOld):
        raise obstacle
    return ()


def check_devices(settings: Settings, local_shards: int) -> tuple[Gpu, ...]:
    """Like `serving_gpus`, but also checks that the shard count and kernels can run there."""
    gpus = serving_gpus(settings)
    if 0 < len(gpus) < local_shards:
        raise Fault(
            "too-few-gpus",
            f"{local_shards} shards need a GPU each, and this host shows {len(gpus)}",
            f"pass --num-shard {len(gpus)}, or widen CUDA_VISIBLE_DEVICES",
        )
    if not gpus and settings.kernels == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Fault(
            "triton-without-gpu",
            "--kernels triton needs a GPU, and this server runs on the CPU",
            "leave the flag out, or set TRITON_INTERPRET=1 to try the kernels very slowly",
        )
    if gpus and settings.kernels != "reference" and (obstacle := triton_obstacle(gpus)):
        raise obstacle
    return gpus


def triton_obstacle(gpus: Sequence[Gpu]) -> Fault | None:
    """Why the Triton kernels cannot run on these GPUs, or None if they can."""
    for gpu in gpus:
        if gpu.capability < OLDEST_CAPABILITY:
            return Fault(
                "gpu-too-old",
                f"The {gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}, "
                "and the kernels need 8.0 (A100, A10, RTX 30) or later",
                "use a newer GPU, or pass --kernels reference (slow) or --device cpu",
            )
    if find_spec("triton") is None:
        return Fault("no-triton", "The triton package is not installed", "run `pip install triton`")
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return Fault(
            "no-c-compiler",
            f"Triton needs a C compiler, and there is no {' or '.join(compilers)}",
            "install one (`apt install gcc`), or set CC to its path",
        )
    # Debian's default scheme points into /usr/local, where no headers are.
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        return Fault(
            "no-python-headers",
            f"Triton builds its launcher against Python.h, which is not in {headers}",
            f"install it (`apt install python{sysconfig.get_python_version()}-dev`)",
        )
    return None


def _no_driver_fault() -> Fault:
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        return Fault(
            "no-gpu",
            "No GPU is visible in this container",
            "to give it one, start it with `--gpus all` (on Kubernetes, request nvidia.com/gpu)",
        )
    return Fault(
        "no-gpu-driver",
        f"No NVIDIA driver is installed ({_DRIVER} is missing)",
        "to use a GPU, install one and check it with `nvidia-smi`",
    )


def _broken_driver_fault(status: int | str) -> Fault:
    symptom = status if isinstance(status, str) else f"gave CUDA error {status}"
    return Fault(
        "gpu-driver-broken",
        f"The NVIDIA driver {symptom}{_visible_devices_note()}",
        "check it with `nvidia-smi`; a driver that was upgraded needs a reboot",
    )


def _no_visible_gpu_fault() -> Fault:
    return Fault(
        "no-gpu",
        f"The NVIDIA driver shows no GPU{_visible_devices_note()}",
        "to use one, set CUDA_VISIBLE_DEVICES to an index that `nvidia-smi -L` lists, or unset it",
    )


def _visible_devices_note() -> str:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if value is None else f" with CUDA_VISIBLE_DEVICES={value!r}"


def _driver_release() -> str | None:
    try:
        match = re.search(r"\s(\d{3,}\.[\d.]+)\s", Path(_DRIVER_RELEASE).read_text("latin-1"))
    except OSError:
        return None
    return match[1] if match else None


def _torch_cuda_version(folder: Path) -> tuple[int, int] | None:
    """`torch.version.cuda`, parsed from its file so that torch is not imported."""
    try:
        text = (folder / "version.py").read_text("utf-8")
    except OSError:
        return None
    match = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else None


def _old_driver_fault(driver: Driver, torch_cuda: tuple[int, int] | None) -> Fault | None:
    # By CUDA's minor-version compatibility, a driver for 12.2 runs a build for 12.6.
    if torch_cuda is None or driver.cuda[0] >= torch_cuda[0]:
        return None
    min_release = _MIN_DRIVER_RELEASES.get(torch_cuda[0])
    target = f"{min_release} or later" if min_release else f"one for CUDA {torch_cuda[0]}"
    remedy = f"upgrade the driver to {target}"
    if driver.cuda[0] in _MIN_DRIVER_RELEASES:
        major = driver.cuda[0]
        remedy += (
            f", or install torch's CUDA {major} build (in the image, --build-arg CUDA={major})"
        )
    return DriverTooOld(
        f"The NVIDIA driver, {driver}, is too old for this torch, which is built for CUDA "
        f"{torch_cuda[0]}.{torch_cuda[1]}",
        f"{remedy}, or pass --device cpu",
    )


def _torch_obstacle(gpu: Gpu) -> Fault | None:
    spec = find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder and (folder / "lib" / "libtorch_cuda.so").exists():
        return _old_driver_fault(installed_driver(), _torch_cuda_version(folder))
    return Fault(
        "torch-without-cuda",
        f"This build of torch has no CUDA, so it cannot use the {gpu.name}",
        "install one that has (`pip install --force-reinstall torch`, from PyPI)",
    )


@cache
def _probe() -> tuple[int | str, tuple[Gpu, ...], int]:
    """Runs `driver_probe`. The status is a CUresult, or words for how the child failed."""
    try:
        child = subprocess.run(
            python_command(driver_probe.__name__),
            env=python_environment(),
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
        status, gpus, version = json.loads(child.stdout)
    except subprocess.TimeoutExpired:
        return f"did not answer in {_PROBE_TIMEOUT_SECONDS} s", (), 0
    except (OSError, ValueError):
        return "crashed", (), 0
    return status, tuple(Gpu(name, memory, (a, b)) for name, memory, (a, b) in gpus), version
