"""The Triton hook: compiles each launch for a GPU, and hands its PTX to the executor."""

import os
import struct
import weakref
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.support.ptx import trial

_compile = triton.JITFunction.run
_data_ptr = torch.Tensor.data_ptr
_exported = {}
_programs = {}


def _export(tensor):
    address = _data_ptr(tensor)
    _exported[address] = (weakref.ref(tensor.untyped_storage()), tensor.nbytes)
    return address


class Device:
    def __init__(self, capability, assemble):
        self.capability, self.assemble, self.launched = capability, assemble, []

    def launch(self, function, *args, grid, warmup, **kwargs):
        with ExitStack() as stack:
            if not self.assemble:
                cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
                folder = str(cache / "tgi-py-tests" / "triton-without-ptxas")
                stack.enter_context(patch.dict(vars(triton.knobs.cache), dir=folder))
                stack.enter_context(patch.object(CUDABackend, "make_cubin", lambda *a, **k: b"\0"))
            kernel = _compile(function, *args, grid=grid, warmup=True, **kwargs)
        if warmup:
            return kernel
        self.launched.append(kernel)
        if kernel not in _programs:
            _programs[kernel] = trial.Program(kernel.asm["ptx"])
        bound, values, regions = dict(zip(function.arg_names, args, strict=False)) | kwargs, [], []
        for name, kind in kernel.src.signature.items():
            if kind == "constexpr":
                continue
            value = bound[name]
            if isinstance(value, torch.Tensor):
                storage = value.untyped_storage()
                regions.append((storage.data_ptr(), storage.nbytes()))
                if value.dtype == torch.int64 and value.numel() < 100000:
                    for at in set(value.flatten().tolist()) & _exported.keys():
                        if _exported[at][0]() is not None:
                            storage = _exported[at][0]()
                            regions.append((storage.data_ptr(), storage.nbytes()))
                value = _data_ptr(value)
            values.append(
                struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else int(value)
            )
        meta = kernel.metadata
        grid = grid(bound) if callable(grid) else grid
        trial.Launch(
            _programs[kernel], values, (*grid, 1, 1)[:3], meta.num_warps, meta.shared, regions
        ).run()
        return kernel


def install(capability, assemble=False):
    assert not triton.knobs.runtime.interpret
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
    device, target = Device(capability, assemble), GPUTarget("cuda", capability, 32)
    triton.runtime.driver._active = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: (capability, assemble),
        get_current_stream=lambda device: 0,
    )
    torch.Tensor.data_ptr = _export
    triton.JITFunction.run = lambda function, *a, **k: device.launch(function, *a, **k)
    return device
