"""The Triton back end's runtime: CUDA graphs, streams, events and memory, and Triton's start."""

import atexit
import gc
import logging
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
import triton
from torch import Tensor

from tgi_py.errors import Fault, first_line
from tgi_py.kernels.batch import BatchShape
from tgi_py.kernels.runtime import Event, Replay, Runtime
from tgi_py.kernels.triton import shapes
from tgi_py.kernels.triton.tiles import SM_80, Architecture, architecture
from tgi_py.system.folders import cache_home

log = logging.getLogger(__name__)

# Enough programs on each multiprocessor to hide the latency of memory.
_PROGRAMS_PER_SM = 4
# Weights go to the GPU in pieces of this size, of which so many may be on their way at once.
_UPLOAD_BYTES, _MAX_UPLOADS = 32 << 20, 4


class TritonRuntime(Runtime):
    """Chooses the steps to capture and to warm up, and the kernels' tiles.

    By itself it calls no CUDA, which suits Triton's interpreter and compiling ahead of time.
    """

    compiles = False  # whether kernels are compiled on first use, and so need a warm-up

    def __init__(self, device: torch.device, tiles: Architecture = SM_80, num_sms: int = 4) -> None:
        super().__init__(device)
        self.tiles = tiles
        self.graph_batch_sizes: Sequence[int] = shapes.DEFAULT_GRAPH_BATCH_SIZES
        self.warming_up = False  # from `warm_up_shapes` until `warm_up_matmuls`
        self.num_sms = num_sms
        self._graph_shapes: list[BatchShape] = []
        self._max_tokens = 0
        self._matmuls: dict[object, tuple[range, Callable[[int], None]]] = {}

    def splits(self, num_programs: int, max_splits: int) -> int:
        """Into how many parts to split each program's work, in order to fill the GPU."""
        return max(1, min(max_splits, _PROGRAMS_PER_SM * self.num_sms // num_programs))

    def bucket(self, shape: BatchShape) -> BatchShape | None:
        """Only ever one of `warm_up_shapes`, so that no request waits for a capture."""
        return shapes.smallest_fit(self._graph_shapes, shape)

    def padded_tokens(self, num_tokens: int) -> int:
        return shapes.padded_tokens(num_tokens, self._max_tokens)

    def warm_up_shapes(
        self, max_rows: int, max_tokens: int, tokens_per_row: int
    ) -> list[BatchShape]:
        self._graph_shapes = shapes.graph_shapes(
            self.graph_batch_sizes, max_rows, max_tokens, tokens_per_row
        )
        self._max_tokens = max_tokens
        if not self.compiles:
            return []
        self.warming_up, self._matmuls = True, {}
        self.reset_peak_memory()
        # The largest graph first, so that the others fit in the memory that it took.
        return [*sorted(self._graph_shapes, reverse=True), *shapes.eager_shapes(max_tokens)]

    def note_matmul(self, kind: object, row_counts: range, run: Callable[[int], None]) -> None:
        """Keeps the largest matmul of each `kind` that cuBLAS tells apart, to be warmed up.

        `run(n)` repeats it on its first n rows, and `row_counts` are the n that go to cuBLAS.
        """
        if kind not in self._matmuls or row_counts.stop > self._matmuls[kind][0].stop:
            self._matmuls[kind] = row_counts, run

    def warm_up_matmuls(self, max_outputs: int) -> None:
        matmuls, self._matmuls, self.warming_up = self._matmuls, {}, False
        for row_counts, run in matmuls.values():
            for num_rows in row_counts:
                if num_rows <= max_outputs or num_rows == self.padded_tokens(num_rows):
                    run(num_rows)

    def upload_weight(self, tensor: Tensor) -> Tensor:
        """A copy on the device, for later work on this stream. `tensor` may be changed at once."""
        return tensor.to(self.device, copy=True)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """For work that neither waits for the steps nor holds them up. It is done on leaving."""
        yield

    def reset_peak_memory(self) -> None:
        """Leaves what was allocated and freed so far out of `free_memory`."""

    def free_memory(self) -> int | None:
        return None


class CudaRuntime(TritonRuntime):
    """The runtime on a GPU: steps are CUDA graphs, and transfers use pinned memory."""

    compiles = True

    def __init__(self, device: torch.device, memory_fraction: float) -> None:
        gpu = torch.cuda.get_device_properties(device)
        super().__init__(device, architecture((gpu.major, gpu.minor)), gpu.multi_processor_count)
        self._memory_fraction = memory_fraction
        self._capture_stream = torch.cuda.Stream(device)
        self._side_stream = torch.cuda.Stream(device)
        # Freeing one graph frees the cuBLAS workspace that all graphs of its stream use
        # (pytorch/pytorch#193402). So they are all held here, and only ever freed together.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._uploads: deque[Event] = deque()

    def capture(self, run: Callable[[], None]) -> Replay:
        if not self._graphs:
            # torch reuses streams, so an old graph must not be collected after this capture.
            gc.collect()
        # cuBLAS and NCCL set a stream up on first use, which a capture would not survive.
        self._capture_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._capture_stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at once, so they share one memory pool.
        pool = self._graphs[0].pool() if self._graphs else None
        # Thread-local, because NCCL's watchdog and adapter loads call CUDA meanwhile.
        capture = torch.cuda.graph(
            graph, pool, self._capture_stream, capture_error_mode="thread_local"
        )
        with _no_collection(), capture:
            run()
        self._graphs.append(graph)
        graph.replay()  # the first launch uploads it
        return graph.replay

    def drop_captures(self) -> None:
        torch.cuda.synchronize(self.device)
        while self._graphs:
            self._graphs.pop().reset()  # now, whoever still holds its `replay`
        torch.cuda.empty_cache()

    def staging(self, size: int) -> Tensor:
        # torch pools pinned memory, and reuses a buffer only after its copies are done.
        return torch.empty(size, dtype=torch.int32, pin_memory=True)

    def upload_weight(self, tensor: Tensor) -> Tensor:
        """Through pinned buffers, so that the host reads the next weight during the copy."""
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            return super().upload_weight(tensor)
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        source, target, size = tensor.view(-1), out.view(-1), _UPLOAD_BYTES // tensor.itemsize
        for first in range(0, len(source), size):
            if len(self._uploads) == _MAX_UPLOADS:  # then torch's pool has a buffer to reuse
                self._uploads.popleft().synchronize()
            piece = source[first : first + size]
            staged = torch.empty(len(piece), dtype=piece.dtype, pin_memory=True).copy_(piece)
            target[first : first + size].copy_(staged, non_blocking=True)
            self._uploads.append(self.record_event())
        return out

    def record_event(self) -> Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()

    def reset_peak_memory(self) -> None:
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
    """Pauses the collector: freeing a graph or a kernel calls CUDA, which voids a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def open_runtime(device: torch.device, memory_fraction: float = 1.0) -> TritonRuntime:
    """The runtime for a device: CUDA's on a GPU, and otherwise one for Triton's interpreter."""
    if device.type != "cuda":
        return TritonRuntime(device)
    if triton.knobs.runtime.interpret:
        raise Fault(
            "triton-unusable",
            "TRITON_INTERPRET is set, and Triton's interpreter cannot run on a GPU",
            "unset it, or pass --device cpu",
        )
    start_triton()
    return CudaRuntime(device, memory_fraction)


def start_triton() -> None:
    """Builds Triton's C module now, so that a broken toolchain gives a clear error."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # off by default from Triton 3.10
    if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys():
        os.environ["TRITON_CACHE_DIR"] = _cache_folder()
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it asserts, runs a compiler and loads the result
        raise Fault(
            "triton-unusable",
            f"Triton cannot start ({first_line(error)})",
            "check that the C compiler works and that `ldconfig -p` lists libcuda.so.1 "
            "(else set TRITON_LIBCUDA_PATH), or pass --kernels reference (slow)",
        ) from error


def _cache_folder() -> str:
    folder = str(cache_home() / "triton")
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
