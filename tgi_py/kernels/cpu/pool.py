"""Lists of ops, and the threads that replay them."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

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


class Op(NamedTuple):
    entry: Entry
    deliver: Entry | None  # its second half, which takes the same arguments: see `threads`
    tasks: int
    shared: bool
    scratch: int  # floats that a task needs
    streams: Tensor | None  # weights that waiting threads may fetch beforehand
    arguments: tuple[Any, ...]  # which also keeps their tensors alive


class Program:
    """Ops in the form that `threads.lead` reads. None is added once it has run."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.call: tuple[Any, ...] = ()  # the arguments of `lead`,
        self.encoded_for: Tensor | None = None  # which name this scratch memory

    @functools.cached_property
    def scratch(self) -> int:
        return max(op.scratch for op in self.ops)

    @functools.cached_property
    def words(self) -> Tensor:
        pieces, upcoming = [], (0, 0)
        for op in reversed(self.ops):
            deliver = op.deliver.address if op.deliver else 0
            length = (_HEADER.size + op.entry.layout.size) // 8
            header = _HEADER.pack(op.entry.address, deliver, op.tasks, op.shared, length, *upcoming)
            pieces.append(header + _encode(op.entry, op.arguments))
            if op.streams is not None:
                upcoming = op.streams.data_ptr(), op.streams.nbytes
        return torch.frombuffer(bytearray().join(reversed(pieces)), dtype=torch.int64)


class Pool:
    """The calling thread is one of them. Workers spin between ops, and sleep when idle."""

    def __init__(self, library: Library, size: int) -> None:
        self._lead, self._follow = library[threads.lead], library[threads.follow]
        self._enter = _KERNEL(self._lead.address)
        tables = (torch.zeros(n, 16, dtype=torch.int64) for n in (threads.SHARED_ROWS, size, size))
        self._team = threads.Team(size, *tables)
        self._running = self._team.signals[threads.RUNNING].numpy()
        self._width, self._scratch = LINE, torch.zeros(size, LINE)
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
            if program.scratch > self._width:
                self._width = program.scratch + -program.scratch % LINE
                self._scratch = torch.zeros(self._team.threads, self._width)
            if program.encoded_for is not self._scratch:
                arguments = _encode(self._lead, (self._team, program.words, self._scratch))
                program.call = arguments, program.words.numel(), None
                program.encoded_for = self._scratch
            # Said first, or a worker that wakes too soon would sleep again, through the step.
            self._running[0] = 1
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            self._enter(*program.call)


@functools.cache
def shared_pool(target: Target, size: int) -> Pool:
    """Threads last as long as the process, so back ends share them."""
    return Pool(load(BASICS, target), size)
