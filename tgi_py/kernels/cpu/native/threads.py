"""The thread pool's native side: runs a list of kernel launches ("ops") without Python.

An op's tasks are divided into one queue for each thread. A thread takes from the front of its own,
so that it reads memory in order, and then steals from the back of the others. Whichever finishes
the last task starts the next op, so a thread that is descheduled between tasks delays nobody.

But mostly a thread is descheduled in the middle of a task, for the server's front process. So an op
may have two phases: a long one that writes only to scratch, and a short one that commits the
result. A waiting thread repeats a straggler's long phase, and the first to finish commits.
"""

from typing import NamedTuple

from tgi_py.kernels.cpu.native.atomics import (
    atomic_add,
    call_kernel,
    compare_and_swap,
    load_acquire,
    pause,
    sched_yield,
    store_release,
)
from tgi_py.kernels.cpu.native.constants import ISA
from tgi_py.kernels.cpu.native.language import Floats, Longs, function, inline, kernel
from tgi_py.kernels.cpu.native.vector import address_of, pointer_at, prefetch, row

# An op is these words, and then its kernel's arguments. COMMIT is its second phase, or 0.
# NEXT_WEIGHTS is the address of the next weights to be read.
ENTRY, COMMIT, TASKS, PARALLEL, LENGTH, NEXT_WEIGHTS, NEXT_WEIGHT_BYTES, ARGUMENTS = range(8)

# Rows of `PoolState.signals`, and the words in its first. PENDING counts the op's unfinished tasks.
_STEP, _PENDING, RUNNING, NUM_SIGNALS = range(4)
_OP, _LAST, _SCRATCH, _SCRATCH_BYTES = range(4)

# Words of a thread's status. While its ticket is odd, others may repeat its current task. The one
# that commits it also takes over _NUM_DONE: the tasks finished but not yet taken off _PENDING.
_TICKET, _CURRENT_OP, _CURRENT_TASK, _NUM_DONE, _BUSY, _PREFETCHING, _PREFETCHED, _PREFETCH_END = (
    range(8)
)

_QUEUE_END = 1 << 32  # a queue is one word: its next task, and its end in the high half
_MAX_PREFETCH_BYTES = 256 << 10  # the most that a waiting thread prefetches
_STALL_SPINS = 400  # about 10 microseconds; then a waiting thread suspects a stall
_IDLE_SPINS = _STALL_SPINS + 3000  # about a millisecond; then a worker goes to sleep


class PoolState(NamedTuple):
    """The memory that the pool's threads share. Each row lies in cache lines of its own."""

    threads: int
    signals: Longs
    queues: Longs
    statuses: Longs


@inline
def _scratch(pool: PoolState, thread: int) -> Floats:
    step = row(pool.signals, _STEP)
    return pointer_at(step[_SCRATCH] + thread * step[_SCRATCH_BYTES], "f32")


@function
def _start(pool: PoolState, thread: int, op: Longs) -> None:
    """Runs ops from `op` on, until one is parallel, and fills the queues with that one's tasks."""
    step = row(pool.signals, _STEP)
    while address_of(op) < step[_LAST]:
        tasks = op[TASKS]
        if op[PARALLEL]:
            step[_OP] = address_of(op)
            store_release(row(pool.signals, _PENDING), tasks)
            for other in range(pool.threads):  # the last queue is never empty: fill it last
                first, end = tasks * other // pool.threads, tasks * (other + 1) // pool.threads
                store_release(row(pool.queues, other), first + end * _QUEUE_END)
            return
        for task in range(tasks):
            call_kernel(op[ENTRY], op + ARGUMENTS, task, _scratch(pool, thread))
            if op[COMMIT]:
                call_kernel(op[COMMIT], op + ARGUMENTS, task, _scratch(pool, thread))
        op += op[LENGTH]
    store_release(row(pool.signals, RUNNING), 0)


@inline
def _pop_task(queue: Longs, own: int) -> int:
    """Pops a task from the front of the thread's own queue or the back of another; -1 if empty."""
    while True:
        word = load_acquire(queue)
        first, end = word % _QUEUE_END, word // _QUEUE_END
        if first >= end:
            return -1
        if compare_and_swap(queue, word, word + 1 if own else word - _QUEUE_END):
            return first if own else end - 1


@inline
def _run_two_phases(status: Longs, ticket: int, op: Longs, task: int, scratch: Floats) -> bool:
    """Runs the two-phase task that `status` names. Returns whether this thread committed it."""
    call_kernel(op[ENTRY], op + ARGUMENTS, task, scratch)
    won = compare_and_swap(status + _TICKET, ticket, ticket + 1)
    if won:
        call_kernel(op[COMMIT], op + ARGUMENTS, task, scratch)
    return won


@inline
def _plan_prefetch(pool: PoolState, thread: int, op: Longs) -> None:
    """Notes this thread's piece of the next weights, to prefetch while it waits."""
    status = row(pool.statuses, thread)
    if status[_PREFETCHING] != op[NEXT_WEIGHTS]:
        piece = op[NEXT_WEIGHT_BYTES] // pool.threads
        status[_PREFETCHING], status[_PREFETCHED] = (
            op[NEXT_WEIGHTS],
            op[NEXT_WEIGHTS] + thread * piece,
        )
        status[_PREFETCH_END] = status[_PREFETCHED] + min(piece, _MAX_PREFETCH_BYTES)


@inline
def _drain(pool: PoolState, thread: int) -> int:
    """Runs tasks until the queues are empty. Returns how many to take off _PENDING."""
    status, num_done = row(pool.statuses, thread), 0
    for other in range(pool.threads):
        queue = row(pool.queues, (thread + other) % pool.threads)
        while True:
            task = _pop_task(queue, other == 0)
            if task < 0:
                break
            # Read only now: while this thread holds a task, the op cannot change.
            op, scratch = pointer_at(row(pool.signals, _STEP)[_OP], "i64"), _scratch(pool, thread)
            _plan_prefetch(pool, thread, op)
            if op[COMMIT]:
                ticket = load_acquire(status + _TICKET) + 1
                store_release(status + _CURRENT_OP, address_of(op))
                store_release(status + _CURRENT_TASK, task)
                store_release(status + _NUM_DONE, num_done)
                store_release(status + _TICKET, ticket)
                num_done = num_done + 1 if _run_two_phases(status, ticket, op, task, scratch) else 0
            else:
                call_kernel(op[ENTRY], op + ARGUMENTS, task, scratch)
                num_done += 1
    return num_done


@inline
def _repeat_straggler(pool: PoolState, thread: int) -> int:
    """Repeats another thread's current task. Returns how many tasks to take off _PENDING."""
    for other in range(1, pool.threads):
        status = row(pool.statuses, (thread + other) % pool.threads)
        ticket = load_acquire(status + _TICKET)
        if ticket % 2:
            op, task = (
                pointer_at(load_acquire(status + _CURRENT_OP), "i64"),
                load_acquire(status + _CURRENT_TASK),
            )
            num_done = load_acquire(status + _NUM_DONE)
            if load_acquire(status + _TICKET) == ticket:
                return (
                    num_done + 1
                    if _run_two_phases(status, ticket, op, task, _scratch(pool, thread))
                    else 0
                )
    return 0


@function
def _work(pool: PoolState, thread: int, stalled: int) -> bool:
    """Runs tasks, and starts the next ops, while there is work. Returns whether there was any."""
    busy = row(pool.statuses, thread) + _BUSY
    atomic_add(busy, 1)
    num_done = _drain(pool, thread)
    if stalled and num_done == 0:
        num_done = _repeat_straggler(pool, thread)
    worked = num_done > 0
    while num_done and atomic_add(row(pool.signals, _PENDING), -num_done) == num_done:
        op = pointer_at(row(pool.signals, _STEP)[_OP], "i64")
        _start(pool, thread, op + op[LENGTH])
        num_done = _drain(pool, thread)
    store_release(busy, 0)
    return worked


@inline
def _poll(pool: PoolState, thread: int, spins: int) -> int:
    """Works if it can, and otherwise waits a moment. Returns the new count of idle spins."""
    word, status = load_acquire(row(pool.queues, thread)), row(pool.statuses, thread)
    stalled = spins >= _STALL_SPINS and load_acquire(row(pool.signals, RUNNING)) != 0
    if (word % _QUEUE_END < word // _QUEUE_END or stalled) and _work(pool, thread, stalled):
        return 0
    if spins >= _STALL_SPINS:
        sched_yield()
    elif status[_PREFETCHED] < status[_PREFETCH_END]:
        prefetch(pointer_at(status[_PREFETCHED], "u8"), 1, 512)
        status[_PREFETCHED] += 512
    else:
        pause(ISA)
    return spins + 1


@kernel
def run_leader(num_words: int, pool: PoolState, ops: Longs, scratch: Floats) -> None:
    """The calling thread's loop. It returns once no thread is inside these ops.

    The caller sets RUNNING first. `scratch` has a row for each thread.
    """
    step, running = row(pool.signals, _STEP), row(pool.signals, RUNNING)
    step[_LAST], step[_SCRATCH] = address_of(ops + num_words), address_of(scratch)
    step[_SCRATCH_BYTES] = address_of(row(scratch, 1)) - address_of(scratch)
    _start(pool, 0, ops)
    _work(pool, 0, 0)
    spins = 0
    while load_acquire(running):
        spins = _poll(pool, 0, spins)
    for thread in range(1, pool.threads):  # the loser of a race may still be reading
        while atomic_add(row(pool.statuses, thread) + _BUSY, 0):
            sched_yield()


@kernel
def run_worker(thread: int, pool: PoolState) -> None:
    """A worker's loop. It returns once there has been no op for a while."""
    spins = 0
    while spins < _IDLE_SPINS or load_acquire(row(pool.signals, RUNNING)):
        spins = _poll(pool, thread, spins)
