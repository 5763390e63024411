"""Writes log lines from a thread, so that an unread pipe or a stalled disk holds up no caller."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

MAX_QUEUED_BYTES = 1 << 20


class LogWriter:
    """Queues lines for a thread that writes them. While the queue is full, lines are dropped.

    The descriptor stays blocking, since that flag is shared with every process that has the pipe.
    """

    def __init__(
        self, descriptor: int, describe_gap: Callable[[int], str], wait_seconds: float
    ) -> None:
        """`describe_gap` gives the line that stands for a number of dropped ones.

        `write` waits up to `wait_seconds` for its line, unless earlier lines are still queued.
        """
        self._wait_seconds = wait_seconds
        self._num_dropped = 0
        self._descriptor = descriptor
        self._describe_gap = describe_gap
        self._queue: deque[bytes | int] = deque()  # lines, and counts of dropped ones
        self._num_bytes = 0  # queued or being written
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._num_bytes < MAX_QUEUED_BYTES:
                self._queue.append(data)
                self._num_bytes += len(data)
            else:
                self._num_dropped += 1
                if self._queue and isinstance(last := self._queue[-1], int):
                    self._queue[-1] = last + 1
                else:
                    self._queue.append(1)
            self._changed.notify_all()
            if self._wait_seconds and self._num_bytes == len(data):
                self.flush(self._wait_seconds)

    def take_num_dropped(self) -> int:
        with self._changed:
            num_dropped, self._num_dropped = self._num_dropped, 0
        return num_dropped

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._num_bytes, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                item = self._queue.popleft()
            if isinstance(item, int):
                self._write_all(f"{self._describe_gap(item)}\n".encode())
                continue
            is_written = self._write_all(item)
            with self._changed:
                self._num_bytes -= len(item)
                self._num_dropped += not is_written
                self._changed.notify_all()

    def _write_all(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # another process has made the pipe non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # its reader has gone, or the disk is full
                return False
        return True
