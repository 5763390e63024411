"""The thread pool, and the lists of kernel launches that it runs."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.cpu.library import CompilationUnit, EntryPoint, Library, load
from tgi_py.kernels.cpu.native import routing, rows, sampling, threads
from tgi_py.kernels.cpu.native.constants import LINE_WORDS
from tgi_py.kernels.cpu.target import CpuTarget

BASE_UNIT = CompilationUnit("basics", (threads, rows, routing, sampling))

_HEADER = struct.Struct(f"={threads.ARGUMENTS}q")
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)  # drops the GIL


def _words(arguments: Iterable[Any], words: list[Any]) -> list[Any]:
    """Appends arguments as 64-bit words. A tensor is its address and its row stride."""
    for argument in arguments:
        if isinstance(argument, int | float):
            words.append(argument)
        elif isinstance(argument, tuple):
            _words(argument, words)
        elif argument is None:
            words += 0, 0
        else:
            words += argument.data_ptr(), argument.stride(0)
    return words


def _encode(entry: EntryPoint, arguments: Iterable[Any]) -> bytes:
    return entry.layout.pack(*_words(arguments, []))


class KernelLaunch(NamedTuple):
    """One launch of a kernel, with its arguments."""

    entry: EntryPoint
    commit: EntryPoint | None  # its second phase, which takes the same arguments: see `threads`
    tasks: int
    parallel: bool  # whether its tasks are spread over the threads
    scratch: int  # floats that a task needs
    weights: Tensor | None  # what it will read, which waiting threads may prefetch
    arguments: tuple[Any, ...]  # which also keeps their tensors alive


class Program:
    """Kernel launches, encoded for `threads.run_leader`. None is added once it has run."""

    def __init__(self) -> None:
        self.ops: list[KernelLaunch] = []
        self.call: tuple[Any, ...] = ()  # the leader's encoded arguments
        self.encoded_for: Tensor | None = None  # the scratch memory that `call` points to

    @functools.cached_property
    def scratch(self) -> int:
        return max(op.scratch for op in self.ops)

    @functools.cached_property
    def words(self) -> Tensor:
        pieces, next_weights = [], (0, 0)
        for op in reversed(self.ops):
            commit = op.commit.address if op.commit else 0
            length = (_HEADER.size + op.entry.layout.size) // 8
            header = _HEADER.pack(
                op.entry.address, commit, op.tasks, op.parallel, length, *next_weights
            )
            pieces.append(header + _encode(op.entry, op.arguments))
            if op.weights is not None:
                next_weights = op.weights.data_ptr(), op.weights.nbytes
        return torch.frombuffer(bytearray().join(reversed(pieces)), dtype=torch.int64)


class KernelThreadPool:
    """The threads that run kernels, the caller's included.

    Workers spin between kernels, and sleep when idle.
    """

    def __init__(self, library: Library, size: int) -> None:
        self._leader, self._worker = library[threads.run_leader], library[threads.run_worker]
        self._enter = _KERNEL(self._leader.address)
        tables = (torch.zeros(n, 16, dtype=torch.int64) for n in (threads.NUM_SIGNALS, size, size))
        self._state = threads.PoolState(size, *tables)
        self._running = self._state.signals[threads.RUNNING].numpy()
        self._scratch_width, self._scratch = LINE_WORDS, torch.zeros(size, LINE_WORDS)
        self._lock = threading.Lock()
        self._wake_ups = [threading.Event() for _ in range(1, size)]
        for index, wake_up in enumerate(self._wake_ups, 1):
            name = f"kernels-{index}"
            threading.Thread(
                target=self._work, args=(index, wake_up), name=name, daemon=True
            ).start()

    def _work(self, index: int, wake_up: threading.Event) -> None:
        run_worker, arguments = _KERNEL(self._worker.address), _encode(self._worker, [self._state])
        while wake_up.wait():
            wake_up.clear()
            run_worker(arguments, index, None)

    def run(self, program: Program) -> None:
        with self._lock:
            if program.scratch > self._scratch_width:
                self._scratch_width = program.scratch + -program.scratch % LINE_WORDS
                self._scratch = torch.zeros(self._state.threads, self._scratch_width)
            if program.encoded_for is not self._scratch:
                arguments = _encode(self._leader, (self._state, program.words, self._scratch))
                program.call = arguments, program.words.numel(), None
                program.encoded_for = self._scratch
            # Set before waking the workers, or a quick one would go back to sleep for the step.
            self._running[0] = 1
            for wake_up in self._wake_ups:
                if not wake_up.is_set():
                    wake_up.set()
            self._enter(*program.call)


@functools.cache
def shared_pool(target: CpuTarget, size: int) -> KernelThreadPool:
    """The process's pool of this size. Threads never end, so back ends share them."""
    return KernelThreadPool(load(BASE_UNIT, target), size)
