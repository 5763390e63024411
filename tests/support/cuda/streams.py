"""Streams and events whose work runs only when the host waits for it."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from torch.utils._mode_utils import no_dispatch

Work = Callable[[], object]


class CudaError(RuntimeError):
    """What CUDA would refuse, or a kernel's fault."""


@dataclass
class Capture:
    """A stream capture in progress."""

    stream: "Stream"
    pool: object
    mode: str  # torch's `capture_error_mode`
    thread: int = field(default_factory=threading.get_ident)
    work: list[Work] = field(default_factory=list)
    error: str | None = None

    def refuse(self, what: str) -> NoReturn:
        """The capture is void even if the caller swallows the error."""
        self.error = f"{what} is not permitted during a capture"
        raise CudaError(self.error)


class Context:
    """One device's streams, each thread's current one, and the capture in progress."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.capture: Capture | None = None
        self.streams: list[Stream] = []
        self.local = threading.local()
        self.default_stream = Stream(self)

    @property
    def current(self) -> "Stream":
        return getattr(self.local, "stream", self.default_stream)

    def check_not_capturing(self, what: str) -> None:
        """For the calls that CUDA forbids to the capturing thread, or in global mode to all."""
        capture = self.capture
        if capture and (capture.mode == "global" or capture.thread == threading.get_ident()):
            capture.refuse(what)

    def synchronize(self) -> None:
        if self.capture:
            self.capture.refuse("synchronizing the device")
        for stream in reversed(self.streams):  # the default stream last: nothing orders them
            stream.synchronize()


class Stream:
    """A queue of work. Like torch's streams, it does not wait for the default one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue: deque[Work] = deque()
        self.queued = self.done = 0  # pieces of work since the start
        context.streams.append(self)

    @property
    def capture(self) -> Capture | None:
        capture = self._context.capture
        return capture if capture and capture.stream is self else None

    def submit(self, work: Work) -> None:
        with self._context.lock:
            if self.capture:
                self.capture.work.append(work)
            else:
                self._queue.append(work)
                self.queued += 1

    def run_until(self, done: int) -> None:
        with self._context.lock, no_dispatch():
            while self.done < done:
                work = self._queue.popleft()
                try:
                    work()
                except IndexError as error:
                    raise CudaError(f"an illegal memory access: {error}") from error
                finally:
                    self.done += 1

    def synchronize(self) -> None:
        if self.capture:
            self.capture.refuse("synchronizing a stream")
        self._context.check_not_capturing("synchronizing a stream")
        self.run_until(self.queued)

    def wait_event(self, event: "Event") -> None:
        if self.capture:
            self.capture.refuse("waiting for work outside the graph")
        stream, position = event.stream, event.position
        if stream is not None and stream is not self:
            self.submit(lambda: stream.run_until(position))

    def wait_stream(self, stream: "Stream") -> None:
        event = Event(self._context)
        event.record(stream)
        self.wait_event(event)


class Event:
    """A position in a stream. One that was never recorded counts as complete."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.stream: Stream | None = None
        self.position = 0

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or self._context.current
        if self.stream.capture:
            raise NotImplementedError("events within a capture are not modelled")
        self.position = self.stream.queued

    def query(self) -> bool:
        """Each call runs one piece of work, so that polling comes to an end."""
        self._context.check_not_capturing("querying an event")
        if self.stream is None:
            return True
        self.stream.run_until(min(self.stream.done + 1, self.position))
        return self.stream.done >= self.position

    def synchronize(self) -> None:
        self._context.check_not_capturing("waiting for an event")
        if self.stream is not None:
            self.stream.run_until(self.position)
