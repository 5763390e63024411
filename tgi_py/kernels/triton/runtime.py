"""Streams, events, graphs and memory: all that the back end needs of CUDA beside its kernels."""

import atexit
import gc
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import triton
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.ops import Fence, Replay
from tgi_py.kernels.triton.tiles import SM_80, Architecture, architecture

log = logging.getLogger(__name__)

# Enough programs on each multiprocessor to hide the latency of memory.
_PROGRAMS_EACH = 4


class Runtime:
    """Has no GPU: it serves Triton's interpreter, and compiling ahead of time."""

    compiles = False

    def __init__(
        self, device: torch.device, tiles: Architecture = SM_80, processors: int = 4
    ) -> None:
        self.device = device
        self.tiles = tiles
        self._processors = processors

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut each of so many programs, in order to fill the GPU."""
        return max(1, min(most, _PROGRAMS_EACH * self._processors // programs))

    def capture(self, run: Callable[[], None]) -> Replay:
        return run

    def drop_graphs(self) -> None:
        """Frees every graph captured so far, and their memory pool."""

    def staging(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int32)

    def fence(self) -> Fence | None:
        return None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work that neither waits for the steps nor holds them up. It is done on leaving."""
        yield

    def forget_peak(self) -> None:
        """Leaves what was allocated and freed so far out of `free_memory`."""

    def free_memory(self) -> int | None:
        return None


class CudaRuntime(Runtime):
    compiles = True

    def __init__(self, device: torch.device, memory_fraction: float) -> None:
        gpu = torch.cuda.get_device_properties(device)
        super().__init__(device, architecture((gpu.major, gpu.minor)), gpu.multi_processor_count)
        self._memory_fraction = memory_fraction
        self._capturing = torch.cuda.Stream(device)
        self._aside = torch.cuda.Stream(device)
        # Freeing one graph frees the cuBLAS workspace that all graphs of its stream use
        # (pytorch/pytorch#193402). So they are all held here, and only ever freed together.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, run: Callable[[], None]) -> Replay:
        if not self._graphs:
            # torch reuses streams, so an old graph must not be collected after this capture.
            gc.collect()
        # cuBLAS and NCCL set a stream up on first use, which a capture would not survive.
        self._capturing.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._capturing):
            run()
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at once, so they share one memory pool.
        pool = self._graphs[0].pool() if self._graphs else None
        # Thread-local, because NCCL's watchdog and adapter loads call CUDA meanwhile.
        capture = torch.cuda.graph(graph, pool, self._capturing, capture_error_mode="thread_local")
        with _no_collection(), capture:
            run()
        self._graphs.append(graph)
        graph.replay()  # the first launch uploads it
        return graph.replay

    def drop_graphs(self) -> None:
        torch.cuda.synchronize(self.device)
        while self._graphs:
            self._graphs.pop().reset()  # now, whoever still holds its `replay`
        torch.cuda.empty_cache()

    def staging(self, size: int) -> Tensor:
        # torch pools pinned memory, and reuses a buffer only after its copies are done.
        return torch.empty(size, dtype=torch.int32, pin_memory=True)

    def fence(self) -> Fence:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event

    @contextmanager
    def aside(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._aside):
            yield
        self._aside.synchronize()

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def free_memory(self) -> int:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        peak = torch.cuda.max_memory_allocated(self.device)
        # For eager steps. Live graphs keep their own pool, which `free` already leaves out.
        scratch = peak - torch.cuda.memory_allocated(self.device)
        return max(0, free - scratch - int(total * (1 - self._memory_fraction)))


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a graph or a compiled kernel calls CUDA, which voids a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def open_runtime(device: torch.device, memory_fraction: float = 1.0) -> Runtime:
    if device.type != "cuda":
        return Runtime(device)
    if triton.knobs.runtime.interpret:
        raise Fault(
            "triton-unusable",
            "TRITON_INTERPRET is set, and Triton's interpreter cannot run on a GPU",
            "unset it, or pass --device cpu",
        )
    start_triton()
    return CudaRuntime(device, memory_fraction)


def start_triton() -> None:
    """Builds Triton's C module now, so that a broken toolchain gets a sentence."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # off by default from Triton 3.10
    if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys():
        os.environ["TRITON_CACHE_DIR"] = _cache_folder()
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it asserts, runs a compiler and loads the result
        reason = str(error).strip().partition("\n")[0]
        raise Fault(
            "triton-unusable",
            f"Triton cannot start ({reason[:300]})",
            "check that the C compiler works and that `ldconfig -p` lists libcuda.so.1 "
            "(else set TRITON_LIBCUDA_PATH), or pass --kernels reference (slow)",
        ) from error


def _cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(home, "tgi-py", "triton")
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    log.warning(
        "%s is not writable, so each start compiles the kernels: set XDG_CACHE_HOME", folder
    )
    folder = tempfile.mkdtemp(prefix="tgi-py-triton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
