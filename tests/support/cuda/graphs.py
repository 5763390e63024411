"""CUDA graphs: work that was captured with its addresses and scalars, and is queued again."""

from typing import TYPE_CHECKING

from tests.support.cuda.streams import Capture, CudaError, Stream, Work

if TYPE_CHECKING:
    from tests.support.cuda.api import FakeCuda


class Graph:
    """`torch.cuda.CUDAGraph`. It keeps none of its tensors alive."""

    def __init__(self, cuda: "FakeCuda") -> None:
        self._cuda = cuda
        self._work: list[Work] | None = None
        self._pool: object = None
        self._stream: Stream | None = None

    def capture_begin(
        self,
        pool: object = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
    ) -> None:
        context = self._cuda.context
        if context.current is context.default_stream:
            raise CudaError("a graph must be captured on a stream other than the default")
        if context.capture or self._work is not None:
            raise CudaError("a capture has already begun")
        if pool is not None and not self._cuda.memory.pool(pool).graphs:
            raise CudaError("the memory pool was released with its last graph")
        self._pool, self._stream = pool or object(), context.current
        context.capture = Capture(self._stream, self._pool, capture_error_mode)

    def capture_end(self) -> None:
        cuda = self._cuda
        capture, cuda.context.capture = cuda.context.capture, None
        assert capture is not None
        if capture.error:
            raise CudaError(f"the capture is void: {capture.error}")
        cuda.memory.take_for_driver(cuda.graph_bytes, "a graph")
        cuda.memory.pool(self._pool).graphs += 1
        cuda.captures += 1
        self._work = capture.work

    def replay(self) -> None:
        if self._work is None:
            raise CudaError("the graph was reset, or never captured")
        self._cuda.replays += 1
        for work in self._work:
            self._cuda.context.current.submit(work)

    def pool(self) -> object:
        return self._pool

    def reset(self) -> None:
        if self._work is None:
            return
        cuda, self._work = self._cuda, None
        if cuda.context.capture:
            cuda.context.capture.error = "a graph was freed during it"
        cuda.memory.driver_bytes -= cuda.graph_bytes
        cuda.memory.pool(self._pool).graphs -= 1
        # As torch does, though the stream's other graphs still use it (pytorch/pytorch#193402).
        cuda.workspaces.pop(self._stream, None)

    __del__ = reset
