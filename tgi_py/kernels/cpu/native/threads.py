"""Replays a list of ops on a pool of threads, without Python.

An op's tasks are dealt into one queue a thread. A thread takes from the front of its own, so that
it streams through memory, and then from the back of the others. Whoever finishes the last task
starts the next op, so a thread that loses its core between tasks delays nobody.

Mostly a thread loses its core in the middle of a task, to the server's front. So an op may come in
two halves: a long one that writes only to scratch, and a short one that delivers the result. A
waiting thread repeats the long half, and whichever of the two finishes first delivers.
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
    prefetch,
    release,
    row,
    swap_if,
)

# An op is these words, and then its kernel's arguments. DELIVER is its second half, or 0.
# UPCOMING is the address of the next weights to be read.
ENTRY, DELIVER, TASKS, SHARED, LENGTH, UPCOMING, UPCOMING_BYTES, ARGUMENTS = range(8)

# Rows of `Team.signals`, and the words in its first. PENDING counts the op's unfinished tasks.
_STEP, _PENDING, RUNNING, SHARED_ROWS = range(4)
_OP, _LAST, _SCRATCH, _SCRATCH_BYTES = range(4)

# Words of a thread's desk. An odd ticket offers the task in hand to others, together with the
# credit for the tasks that the thread has done and not yet reported.
_TICKET, _HELD_OP, _HELD_TASK, _CREDIT, _BUSY, _FETCHING, _FETCHED, _FETCH_END = range(8)

_END = 1 << 32  # a queue is one word: its next task, and its end in the high half
_FETCH_BYTES = 256 << 10  # the most that a waiting thread reads ahead
_SPINS = 400  # about 10 microseconds; then a waiting thread suspects a stall
_IDLE_SPINS = _SPINS + 3000  # about a millisecond; then a worker goes to sleep


class Team(NamedTuple):
    """Each row lies in cache lines of its own."""

    threads: int
    signals: Longs
    queues: Longs
    desks: Longs


@inline
def _scratch(team: Team, thread: int) -> Floats:
    step = row(team.signals, _STEP)
    return pointer_at(step[_SCRATCH] + thread * step[_SCRATCH_BYTES], "f32")


@function
def _start(team: Team, thread: int, op: Longs) -> None:
    """Runs ops from `op` on, until one is worth sharing, and deals that one out."""
    step = row(team.signals, _STEP)
    while address_of(op) < step[_LAST]:
        tasks = op[TASKS]
        if op[SHARED]:
            step[_OP] = address_of(op)
            release(row(team.signals, _PENDING), tasks)
            for other in range(team.threads):  # the last queue is never empty, so it comes last
                first, end = tasks * other // team.threads, tasks * (other + 1) // team.threads
                release(row(team.queues, other), first + end * _END)
            return
        for task in range(tasks):
            call_kernel(op[ENTRY], op + ARGUMENTS, task, _scratch(team, thread))
            if op[DELIVER]:
                call_kernel(op[DELIVER], op + ARGUMENTS, task, _scratch(team, thread))
        op += op[LENGTH]
    release(row(team.signals, RUNNING), 0)


@inline
def _take(queue: Longs, own: int) -> int:
    while True:
        word = acquire(queue)
        first, end = word % _END, word // _END
        if first >= end:
            return -1
        if swap_if(queue, word, word + 1 if own else word - _END):
            return first if own else end - 1


@inline
def _race(desk: Longs, ticket: int, op: Longs, task: int, scratch: Floats) -> bool:
    """Does a task that is on offer at `desk`. Returns whether this thread was the first."""
    call_kernel(op[ENTRY], op + ARGUMENTS, task, scratch)
    won = swap_if(desk + _TICKET, ticket, ticket + 1)
    if won:
        call_kernel(op[DELIVER], op + ARGUMENTS, task, scratch)
    return won


@inline
def _note_upcoming(team: Team, thread: int, op: Longs) -> None:
    desk = row(team.desks, thread)
    if desk[_FETCHING] != op[UPCOMING]:
        share = op[UPCOMING_BYTES] // team.threads
        desk[_FETCHING], desk[_FETCHED] = op[UPCOMING], op[UPCOMING] + thread * share
        desk[_FETCH_END] = desk[_FETCHED] + min(share, _FETCH_BYTES)


@inline
def _drain(team: Team, thread: int) -> int:
    """Does tasks until the queues are empty. Returns how many this thread has to report."""
    desk, credit = row(team.desks, thread), 0
    for other in range(team.threads):
        queue = row(team.queues, (thread + other) % team.threads)
        while True:
            task = _take(queue, other == 0)
            if task < 0:
                break
            # Read only now: while this thread holds a task, the op cannot change.
            op, scratch = pointer_at(row(team.signals, _STEP)[_OP], "i64"), _scratch(team, thread)
            _note_upcoming(team, thread, op)
            if op[DELIVER]:
                ticket = acquire(desk + _TICKET) + 1
                release(desk + _HELD_OP, address_of(op))
                release(desk + _HELD_TASK, task)
                release(desk + _CREDIT, credit)
                release(desk + _TICKET, ticket)
                credit = credit + 1 if _race(desk, ticket, op, task, scratch) else 0
            else:
                call_kernel(op[ENTRY], op + ARGUMENTS, task, scratch)
                credit += 1
    return credit


@inline
def _rescue(team: Team, thread: int) -> int:
    """Repeats a task that is on offer. Returns the credit won."""
    for other in range(1, team.threads):
        desk = row(team.desks, (thread + other) % team.threads)
        ticket = acquire(desk + _TICKET)
        if ticket % 2:
            op, task = pointer_at(acquire(desk + _HELD_OP), "i64"), acquire(desk + _HELD_TASK)
            credit = acquire(desk + _CREDIT)
            if acquire(desk + _TICKET) == ticket:
                return credit + 1 if _race(desk, ticket, op, task, _scratch(team, thread)) else 0
    return 0


@function
def _help(team: Team, thread: int, stalled: int) -> bool:
    """Works for as long as there is work. Returns whether there was any."""
    busy = row(team.desks, thread) + _BUSY
    add_atomically(busy, 1)
    credit = _drain(team, thread)
    if stalled and credit == 0:
        credit = _rescue(team, thread)
    helped = credit > 0
    while credit and add_atomically(row(team.signals, _PENDING), -credit) == credit:
        op = pointer_at(row(team.signals, _STEP)[_OP], "i64")
        _start(team, thread, op + op[LENGTH])
        credit = _drain(team, thread)
    release(busy, 0)
    return helped


@inline
def _look(team: Team, thread: int, spins: int) -> int:
    """Helps if it can, and otherwise waits a moment. Returns how long it has now waited."""
    word, desk = acquire(row(team.queues, thread)), row(team.desks, thread)
    stalled = spins >= _SPINS and acquire(row(team.signals, RUNNING)) != 0
    if (word % _END < word // _END or stalled) and _help(team, thread, stalled):
        return 0
    if spins >= _SPINS:
        give_way()
    elif desk[_FETCHED] < desk[_FETCH_END]:
        prefetch(pointer_at(desk[_FETCHED], "u8"), 1, 512)
        desk[_FETCHED] += 512
    else:
        pause(ISA)
    return spins + 1


@kernel
def lead(words: int, team: Team, ops: Longs, scratch: Floats) -> None:
    """Returns once all have left these ops. The caller sets RUNNING. `scratch` has a row each."""
    step, running = row(team.signals, _STEP), row(team.signals, RUNNING)
    step[_LAST], step[_SCRATCH] = address_of(ops + words), address_of(scratch)
    step[_SCRATCH_BYTES] = address_of(row(scratch, 1)) - address_of(scratch)
    _start(team, 0, ops)
    _help(team, 0, 0)
    spins = 0
    while acquire(running):
        spins = _look(team, 0, spins)
    for thread in range(1, team.threads):  # the loser of a race may still be reading
        while add_atomically(row(team.desks, thread) + _BUSY, 0):
            give_way()


@kernel
def follow(thread: int, team: Team) -> None:
    """Helps with each op as it comes. Returns once there has been none for a while."""
    spins = 0
    while spins < _IDLE_SPINS or acquire(row(team.signals, RUNNING)):
        spins = _look(team, thread, spins)
