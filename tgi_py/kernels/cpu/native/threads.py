"""Replays a list of ops on a pool of threads, without Python.

The leader deals each op's tasks into one queue a thread. A thread takes from the front of its
own, so that it streams through memory, and then from the back of the others. An op ends when its
tasks are done, not when all threads have arrived, so a thread that holds no task delays nobody.
"""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import ISA
from tgi_py.kernels.cpu.native.language import Floats, Longs, function, inline, kernel
from tgi_py.kernels.cpu.native.vector import (
    acquire,
    add_atomically,
    address_of,
    call_kernel,
    give_way,
    pause,
    pointer_at,
    release,
    row,
    swap_if,
)

# An op is these words, and then its kernel's arguments.
ENTRY, TASKS, SHARED, LENGTH, ARGUMENTS = range(5)

# Rows of `Team.signals`. A queue is one word: its next task, and its end in the high half.
CURRENT, DONE, RUNNING, QUEUES = range(4)
_END = 1 << 32

_SPINS = 500  # about 10 microseconds; then a waiting thread offers its core
_IDLE_SPINS = _SPINS + 3000  # about a millisecond; then a worker goes to sleep


class Team(NamedTuple):
    threads: int
    signals: Longs  # a row for each word that threads share, so that no two share a cache line


@inline
def _wait(spins: int) -> None:
    if spins < _SPINS:
        pause(ISA)
    else:
        give_way()


@inline
def _take(queue: Longs, own: int) -> int:
    while True:
        word = acquire(queue)
        first, end = word % _END, word // _END
        if first >= end:
            return -1
        if swap_if(queue, word, word + 1 if own else word - _END):
            return first if own else end - 1


@function
def _help(team: Team, thread: int) -> None:
    """Does tasks until none is left."""
    current, done = row(team.signals, CURRENT), 0
    for other in range(team.threads):
        queue = row(team.signals, QUEUES + (thread + other) % team.threads)
        while True:
            task = _take(queue, other == 0)
            if task < 0:
                break
            # Read only now: while this thread holds a task, the op cannot change.
            op, scratch = pointer_at(current[0], "i64"), current[1] + thread * current[2]
            call_kernel(op[ENTRY], op + ARGUMENTS, task, pointer_at(scratch, "f32"))
            done += 1
    if done:
        add_atomically(row(team.signals, DONE), done)


@kernel
def lead(count: int, team: Team, op: Longs, scratch: Floats) -> None:
    """Runs `count` ops. `scratch` has a row for each thread."""
    current, done = row(team.signals, CURRENT), row(team.signals, DONE)
    current[1] = address_of(scratch)
    current[2] = address_of(row(scratch, 1)) - address_of(scratch)
    release(row(team.signals, RUNNING), 1)
    expected = acquire(done)
    for _ in range(count):
        tasks = op[TASKS]
        if op[SHARED]:
            current[0] = address_of(op)
            for thread in range(team.threads):
                first, end = tasks * thread // team.threads, tasks * (thread + 1) // team.threads
                release(row(team.signals, QUEUES + thread), first + end * _END)
            _help(team, 0)
            expected += tasks
            spins = 0
            while acquire(done) != expected:
                _wait(spins)
                spins += 1
        else:
            for task in range(tasks):
                call_kernel(op[ENTRY], op + ARGUMENTS, task, scratch)
        op += op[LENGTH]
    release(row(team.signals, RUNNING), 0)


@kernel
def follow(thread: int, team: Team) -> None:
    """Helps with each op as it comes. Returns once there has been none for a while."""
    queue, spins = row(team.signals, QUEUES + thread), 0
    while spins < _IDLE_SPINS or acquire(row(team.signals, RUNNING)):
        word = acquire(queue)
        if word % _END < word // _END:
            _help(team, thread)
            spins = 0
        else:
            _wait(spins)
            spins += 1
