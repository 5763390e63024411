"""The Triton hook: compiles each launch for a GPU, and runs its PTX on the CPU tensors."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel

from tests.support.ptx.control import run_grid
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.global_memory import Region
from tests.support.ptx.program import Program

_SHARED_LIMITS = {80: 166_912, 89: 101_376, 90: 232_448}  # bytes for one CTA
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_LARGEST_TABLE = 1 << 20  # entries in a tensor that is searched for addresses

_compile = triton.JITFunction.run
_data_ptr = torch.Tensor.data_ptr
_decode = cache(Program)
_compiling = threading.RLock()
# The views whose address Python has asked for, while their storage lives.
_exported: dict[int, tuple[Region, weakref.ref]] = {}
_launching = threading.local()


class Device:
    """A GPU of one compute capability, on which a launch is complete when it returns."""

    def __init__(self, capability: int, assemble: bool) -> None:
        self.capability = capability
        self.assemble = assemble
        self.launched: list[CompiledKernel] = []

    def launch(
        self, function: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> CompiledKernel:
        """Stands in for `JITFunction.run`."""
        with _compiling, self._compiler_settings():
            kernel = _compile(function, *args, grid=grid, warmup=True, **kwargs)
        if not warmup:
            self.launched.append(kernel)
            defaults = {p.name: p.default for p in function.params if p.has_default}
            arguments = defaults | dict(zip(function.arg_names, args, strict=False)) | kwargs
            self.execute(kernel, grid(arguments) if callable(grid) else grid, arguments)
        return kernel

    def execute(
        self,
        kernel: CompiledKernel,
        grid: tuple[int, ...],
        arguments: dict[str, Any],
        ptx: str = "",
    ) -> None:
        """Runs a compiled kernel, or an edited copy of its PTX, with its arguments by name."""
        x, y, z = (*grid, 1, 1)[:3]
        warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
        if shared > _SHARED_LIMITS[self.capability]:
            raise ExecutionError(
                f"{kernel.name}: sm_{self.capability} cannot give {shared} bytes of shared memory"
            )
        if any(size > limit for size, limit in zip((x, y, z), _GRID_LIMITS, strict=True)):
            raise ExecutionError(f"{kernel.name}: the grid {grid} is beyond {_GRID_LIMITS}")
        parameters, regions = [], []
        for name, kind in kernel.src.signature.items():
            if kind == "constexpr":
                continue
            value = arguments[name]
            if isinstance(value, Tensor) and value.device.type == "cpu":
                parameters.append(_data_ptr(value))
                regions += [_region(value), *_addressed_by(value)]
            elif kind == "fp32":
                parameters.append(int(torch.tensor(value, dtype=torch.float32).view(torch.int32)))
            elif isinstance(value, int):
                parameters.append(int(value))
            else:
                raise ExecutionError(
                    f"{kernel.name}: {name} must be a CPU tensor, an integer or a float"
                )
        program = _decode(ptx or kernel.asm["ptx"])
        # Triton appends pointers to scratch memory, which no kernel here is given.
        parameters += [0] * (len(program.symbols.module.parameters) - len(parameters))
        run_grid(program, parameters, regions, (x, y, z), warps, shared)

    @contextmanager
    def _compiler_settings(self) -> Iterator[None]:
        """Kernels without a cubin get a cache folder of their own, and only while we compile."""
        with patch.object(_launching, "now", True, create=True):
            if self.assemble:
                yield
                return
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = home / "tgi-py-tests" / "triton-without-ptxas"
            with (
                # Setting the knob itself would pass the folder on to child processes.
                patch.dict(vars(triton.knobs.cache), dir=str(folder)),
                patch.object(CUDABackend, "make_cubin", lambda *args, **kwargs: b"\0"),
            ):
                yield


def _region(tensor: Tensor) -> Region:
    """The view's bytes. Of the gaps within it, only those of its largest stride are left out."""
    start, item = _data_ptr(tensor), tensor.element_size()
    if tensor.is_contiguous() or tensor.numel() == 0:
        return Region.dense(start, tensor.numel() * item)
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    *inner, (pitch, rows) = sorted((stride * item, size) for stride, size in axes if size > 1)
    width = item + sum(stride * (size - 1) for stride, size in inner)
    size = pitch * (rows - 1) + width
    return Region(start, start + size, pitch, width) if width < pitch else Region.dense(start, size)


def _export(tensor: Tensor) -> int:
    """Stands in for `Tensor.data_ptr`, which is how an address gets into a table."""
    address = _data_ptr(tensor)
    if address and not getattr(_launching, "now", False):
        region = _region(tensor)
        if address in _exported:
            known, storage = _exported[address]
            if storage() is tensor.untyped_storage() and known.end >= region.end:
                return address
        forget = lambda _: _exported.pop(address, None)  # noqa: E731
        _exported[address] = (region, weakref.ref(tensor.untyped_storage(), forget))
    return address


def _addressed_by(tensor: Tensor) -> list[Region]:
    """The live tensors whose addresses a table holds."""
    if tensor.dtype != torch.int64 or tensor.numel() > _LARGEST_TABLE or not _exported:
        return []
    entries = (_exported.get(value) for value in set(tensor.flatten().tolist()))
    return [entry[0] for entry in entries if entry]


def install(capability: int, assemble: bool = False) -> Device:
    """From now on, each Triton launch in this process is compiled for sm_80, sm_89 or sm_90 and
    run on CPU tensors. With `assemble` ptxas runs too, so that a kernel's cubin is real.
    """
    if capability not in _SHARED_LIMITS:
        raise ValueError(f"sm_{capability} is not modelled: choose from {list(_SHARED_LIMITS)}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # as in production
    device, target = Device(capability, assemble), GPUTarget("cuda", capability, 32)
    triton.runtime.driver._active = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: (capability, assemble),  # keys each function's kernels
        get_current_stream=lambda device: 0,
    )
    torch.Tensor.data_ptr = _export  # type: ignore[method-assign, assignment]
    triton.JITFunction.run = lambda *args, **kwargs: device.launch(*args, **kwargs)
    return device
