"""Lists of ops, and the threads that replay them."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.cpu.library import Entry, Library, Unit, load
from tgi_py.kernels.cpu.native import routing, rows, sampling, threads
from tgi_py.kernels.cpu.native.constants import LINE
from tgi_py.kernels.cpu.target import Target

BASICS = Unit("basics", (threads, rows, routing, sampling))

_HEADER = struct.Struct(f"={threads.ARGUMENTS}q")
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)  # frees the GIL


def _words(arguments: Iterable[Any], words: list[Any]) -> list[Any]:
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


def _encode(entry: Entry, arguments: Iterable[Any]) -> bytes:
    return entry.layout.pack(*_words(arguments, []))


class Program:
    """Ops in the form that `threads.lead` reads, and the tensors that they point into."""

    def __init__(self) -> None:
        self.count = 0
        self.scratch = 0  # floats that each thread needs
        self._code = bytearray()
        self._alive: list[Any] = []

    def append(
        self, entry: Entry, tasks: int, shared: bool, scratch: int, arguments: tuple[Any, ...]
    ) -> None:
        length = (_HEADER.size + entry.layout.size) // 8
        self._code += _HEADER.pack(entry.address, tasks, shared, length)
        self._code += _encode(entry, arguments)
        self._alive.append(arguments)
        self.count += 1
        self.scratch = max(self.scratch, scratch)

    @functools.cached_property
    def ops(self) -> Tensor:
        return torch.frombuffer(self._code, dtype=torch.int64)


class Pool:
    """The calling thread leads. Workers spin between ops, and sleep when idle."""

    def __init__(self, library: Library, size: int) -> None:
        self._lead, self._follow = library[threads.lead], library[threads.follow]
        self._enter = _KERNEL(self._lead.address)
        self._team = threads.Team(size, torch.zeros(threads.QUEUES + size, 16, dtype=torch.int64))
        self._scratch = torch.zeros(size, LINE)
        self._lock = threading.Lock()
        self._alarms = [threading.Event() for _ in range(1, size)]
        for index, alarm in enumerate(self._alarms, 1):
            name = f"kernels-{index}"
            threading.Thread(target=self._work, args=(index, alarm), name=name, daemon=True).start()

    def _work(self, index: int, alarm: threading.Event) -> None:
        follow, arguments = _KERNEL(self._follow.address), _encode(self._follow, [self._team])
        while alarm.wait():
            alarm.clear()
            follow(arguments, index, None)

    def run(self, program: Program) -> None:
        with self._lock:
            if program.scratch > self._scratch.shape[1]:
                width = program.scratch + -program.scratch % LINE
                self._scratch = torch.zeros(self._team.threads, width)
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            arguments = _encode(self._lead, (self._team, program.ops, self._scratch))
            self._enter(arguments, program.count, None)


@functools.cache
def shared_pool(target: Target, size: int) -> Pool:
    """Threads last as long as the process, so back ends share them."""
    return Pool(load(BASICS, target), size)
