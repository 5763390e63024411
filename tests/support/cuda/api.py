"""`FakeCuda`: one device, put in the place of `torch.cuda` and of Triton's launches."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.jit import KernelInterface

from tests.support.cuda.graphs import Graph
from tests.support.cuda.memory import DeviceMemory, PinnedMemory
from tests.support.cuda.streams import Context, CudaError, Event, Stream
from tests.support.cuda.tensors import DEVICE, DeferredDispatch, freeze

_MIB = 1 << 20
_WORKSPACE_FLOATS = _MIB // 4
_attached = threading.local()  # has the thread's `cuda`, as CUDA has its current device


class FakeCuda:
    """A context manager. `torch.cuda.graph` stays torch's own, and runs on top of it.

    `graph_bytes` and `kernel_bytes` are what the driver takes for each graph, and for each cuBLAS
    kernel that it loads. As the worst case, every size of a matmul has a kernel of its own.
    While one is entered, another thread may `attach` to a second one, as a second GPU.
    """

    device = DEVICE

    def __init__(
        self,
        total_bytes: int = 1024 * _MIB,
        graph_bytes: int = _MIB,
        kernel_bytes: int = 0,
        capability: tuple[int, int] = (9, 0),
        processors: int = 1,
    ) -> None:
        self.context = Context()
        self.memory = DeviceMemory(self.context, total_bytes)
        self.pinned = PinnedMemory(self.context)
        self.graph_bytes = graph_bytes
        self.captures = self.replays = 0
        self.workspaces: dict[Stream | None, Tensor] = {}  # cuBLAS's
        self.cublas_kernels: set[Hashable] = set()  # those loaded so far
        self._kernel_bytes = kernel_bytes
        self._properties = SimpleNamespace(
            major=capability[0], minor=capability[1], multi_processor_count=processors
        )
        self._patches = ExitStack()

    def _functions(self) -> dict[str, Callable[..., Any]]:
        context, memory = self.context, self.memory
        return {
            "Stream": lambda device=None: Stream(context),
            "Event": partial(Event, context),
            "CUDAGraph": partial(Graph, self),
            "stream": self._use_stream,
            "device": lambda device: nullcontext(),
            "current_stream": lambda device=None: context.current,
            "synchronize": lambda device=None: context.synchronize(),
            "get_device_properties": lambda device=None: self._properties,
            "empty_cache": memory.empty_cache,
            "mem_get_info": lambda device=None: (memory.available, memory.total),
            "memory_allocated": lambda device=None: memory.allocated,
            "max_memory_allocated": lambda device=None: memory.peak,
            "reset_peak_memory_stats": self._reset_peak,
        }

    def __enter__(self) -> Self:
        def current() -> "FakeCuda":
            return getattr(_attached, "cuda", None) or self

        def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
            return current()._functions()[name](*args, **kwargs)

        launcher = KernelInterface.__getitem__
        for change in (
            patch.multiple(torch.cuda, **{name: partial(call, name) for name in self._functions()}),
            patch.object(
                torch._C, "_host_emptyCache", lambda: current().pinned.empty_cache(), create=True
            ),
            patch.object(
                KernelInterface,
                "__getitem__",
                lambda kernel, grid: partial(current().launch, launcher(kernel, grid)),
            ),
            self.attach(),
        ):
            self._patches.enter_context(change)
        return self

    def __exit__(self, *error: object) -> None:
        self._patches.close()

    @contextmanager
    def attach(self) -> Iterator[None]:
        """Lets the calling thread use the device: torch keeps dispatch modes by thread."""
        with patch.object(_attached, "cuda", self, create=True), DeferredDispatch(self):
            yield

    def launch(self, kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Queues a kernel, which will get host tensors over its arguments' device memory."""
        args, kwargs = freeze((args, kwargs))
        self.context.current.submit(partial(kernel, *args, **kwargs))

    def call_cublas(self, kernel: Hashable, allocate: Callable[[int], Tensor]) -> None:
        """What precedes a matmul: its kernel is loaded, and its stream gets a workspace."""
        stream = self.context.current
        if kernel not in self.cublas_kernels:
            self.memory.take_for_driver(self._kernel_bytes, "a cuBLAS kernel")
            self.cublas_kernels.add(kernel)
        if stream not in self.workspaces:
            if stream.capture:
                stream.capture.refuse("setting cuBLAS up")
            self.workspaces[stream] = allocate(_WORKSPACE_FLOATS)
            freeze(self.workspaces[stream]).zero_()
        stream.submit(partial(_check_workspace, freeze(self.workspaces[stream])))

    def _reset_peak(self, device: object = None) -> None:
        self.memory.peak = self.memory.allocated

    @contextmanager
    def _use_stream(self, stream: Stream) -> Iterator[None]:
        previous, self.context.local.stream = self.context.current, stream
        try:
            yield
        finally:
            self.context.local.stream = previous


def _check_workspace(workspace: Tensor) -> None:
    if workspace[0].isnan():
        raise CudaError("an illegal memory access: cuBLAS's workspace was freed")
