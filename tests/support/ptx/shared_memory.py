"""Shared memory, and the detection of races on it.

Two warps race if they touch the same bytes with no barrier in between and one of them writes,
unless both write the same value. The threads of one warp are taken to be in step. What cp.async
writes belongs to nobody until its wait, and to the copying warp until the barrier after that. What
wgmma reads must not be written until the barrier after its wait.
"""

from functools import partial

import numba
import numpy as np

from tests.support.ptx.formats import Array

# A CTA's clock. Asynchronous groups are numbered from 1, and each kind has three counts: those
# committed, those waited for, and those waited for before the last barrier.
EPOCH = 0  # barriers passed, plus 1
COPIES, DOTS = 1, 4
COMMITTED, WAITED, PUBLISHED = range(3)

# Kinds of access. Each is also the field of a cell that holds the last such access, as
# `time << 6 | warp`. The time is the epoch, or for the asynchronous ones the group.
READ, WRITE, COPY, DOT = range(4)
_SEVERAL = 63  # in place of a warp

FAULTS = (
    "",
    "misaligned shared access",
    "shared access out of bounds",
    "shared race: read of what another warp wrote since the last barrier",
    "shared race: write to what another warp read since the last barrier",
    "shared race: two warps write different values with no barrier between",
    "shared race: cp.async data is touched before its wait",
    "shared race: wgmma's shared operand is overwritten in flight",
)
_MISALIGNED, _OUTSIDE, _AFTER_WRITE, _AFTER_READ, _TWO_WRITES, _UNWAITED, _IN_FLIGHT = range(1, 8)


# Nothing here allocates, and counting references to arrays would take most of the time.
_compiled = partial(numba.njit, cache=True, _nrt=False)


def new_clock() -> Array:
    return np.array([1, 0, 0, 0, 0, 0, 0], np.int64)


def pass_barrier(clock: Array) -> None:
    clock[EPOCH] += 1
    for kind in (COPIES, DOTS):
        clock[kind + PUBLISHED] = clock[kind + WAITED]


def wait_for_groups(clock: Array, kind: int, pending: int) -> None:
    clock[kind + WAITED] = max(clock[kind + WAITED], clock[kind + COMMITTED] - pending)


class SharedMemory:
    """That of several CTAs. It starts as all ones, which is NaN in every float format.

    Accesses are tracked in cells the size of the kernel's smallest store. That is exact, since
    every store then covers whole cells.
    """

    def __init__(self, ctas: int, size: int, smallest_store: int) -> None:
        self.size = size
        self.shift = smallest_store.bit_length() - 1
        self.data = np.full((ctas, size + -size % 16), 0xFF, np.uint8)
        self.bases = self.data.ctypes.data + np.arange(ctas) * self.data.shape[1]
        self.cells = np.zeros((ctas, self.data.shape[1] >> self.shift, 4), np.int32)


@_compiled(inline="always")
def _touch(
    cells: Array, slot: int, cell: int, kind: int, warp: int, changed: bool, clock: Array
) -> int:
    """Notes an access to one cell. Returns an index into FAULTS."""
    epoch = clock[EPOCH]
    read, written, copied = (
        cells[slot, cell, READ],
        cells[slot, cell, WRITE],
        cells[slot, cell, COPY],
    )
    reads = kind in (READ, DOT)
    if reads or changed:
        if copied >> 6 > clock[COPIES + WAITED]:
            return _UNWAITED
        if (written >> 6 == epoch and written & 63 != warp) or (
            copied >> 6 > clock[COPIES + PUBLISHED] and copied & 63 != warp
        ):
            return _AFTER_WRITE if reads else _TWO_WRITES
    read_by_another = read >> 6 == epoch and read & 63 != warp
    if kind == READ:
        cells[slot, cell, READ] = epoch << 6 | (_SEVERAL if read_by_another else warp)
    elif kind == DOT:
        cells[slot, cell, DOT] = clock[DOTS + COMMITTED] + 1 << 6 | _SEVERAL
    elif read_by_another:
        return _AFTER_READ
    elif cells[slot, cell, DOT] >> 6 > clock[DOTS + PUBLISHED]:
        return _IN_FLIGHT
    else:
        time = epoch if kind == WRITE else clock[COPIES + COMMITTED] + 1
        cells[slot, cell, kind] = time << 6 | warp
    return 0


@_compiled()
def check_bounds(offsets: Array, active: Array, size: int, limit: int) -> tuple[int, int]:
    """Returns an index into FAULTS, and the lane at fault."""
    for cta in range(offsets.shape[0]):
        for thread in range(offsets.shape[1]):
            at = offsets[cta, thread]
            if active[cta, thread] and (at & size - 1 or at < 0 or at + size > limit):
                return _MISALIGNED if at & size - 1 else _OUTSIDE, cta * offsets.shape[1] + thread
    return 0, 0


@_compiled()
def check_races(
    cells: Array,
    shift: int,
    slots: Array,
    clock: Array,
    offsets: Array,
    active: Array,
    size: int,
    kind: int,
    changed: Array,
) -> tuple[int, int]:
    """Notes an access by each active thread. Returns an index into FAULTS, and the lane."""
    for cta in range(offsets.shape[0]):
        slot = slots[cta]
        for thread in range(offsets.shape[1]):
            if active[cta, thread]:
                at, differs = offsets[cta, thread], changed[cta, thread]
                for cell in range(at >> shift, (at + size - 1 >> shift) + 1):
                    fault = _touch(cells, slot, cell, kind, thread >> 5, differs, clock)
                    if fault:
                        return fault, cta * offsets.shape[1] + thread
    return 0, 0


@_compiled()
def check_dot_operand(
    cells: Array, shift: int, slots: Array, clock: Array, offsets: Array, limit: int
) -> int:
    """Notes wgmma's reads of 16 bytes at each of `offsets[CTA]`. Returns an index into FAULTS."""
    for cta in range(offsets.shape[0]):
        slot = slots[cta]
        for at in offsets[cta]:
            if at + 16 > limit:
                return _OUTSIDE
            for cell in range(at >> shift, at + 16 >> shift):
                fault = _touch(cells, slot, cell, DOT, _SEVERAL, False, clock)
                if fault:
                    return fault
    return 0
