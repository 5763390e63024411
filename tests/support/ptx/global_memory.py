"""Global memory, which is the host's own: its bounds, and the detection of races on it.

An access must lie within one of the tensor views that the launch was given. A pointer carries no
record of its tensor, so straying from one view into another of the same launch is not noticed.

Two threads race if they touch the same bytes, one of them writes, and no barrier of their CTA lies
in between; unless both are atomics, or both store the same value. Ordering by acquire and release
is not modelled, so CTAs that signal to each other are reported as racing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array
from tests.support.ptx.shared_memory import EPOCH
from tests.support.ptx.threads import Cohort

READ, WRITE, ATOMIC = range(3)
_PAGE_BITS = 8  # only pages that the launch writes are tracked
_SEVERAL = -1  # in place of a CTA or a thread
_BETWEEN_CTAS, _WITHIN_CTA = 1, 2


class Region(NamedTuple):
    """Rows of `width` bytes, `pitch` bytes apart, from `start` up to `end`."""

    start: int
    end: int
    pitch: int
    width: int

    @classmethod
    def dense(cls, start: int, size: int) -> "Region":
        return cls(start, start + size, size, size)


@dataclass(slots=True)
class _Access:
    """One instruction's accesses by one cohort."""

    text: str
    kind: int
    size: int
    addresses: Array
    active: Array
    changed: Array
    ids: Array
    epoch: int
    lowest: int
    highest: int


class GlobalMemory:
    """Checks bounds as a launch runs, and logs its accesses to look for races at its end."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._regions = np.array(sorted(set(regions)), np.int64).reshape(-1, 4)
        self._log: list[_Access] = []

    def check(
        self, cohort: Cohort, text: str, kind: int, addresses: Array, active: Array, size: int
    ) -> Array:
        """Raises unless each active thread may touch so many bytes at its address.

        Returns the array in which a store must note which threads changed what was there.
        """
        lane, lowest, highest = _check_bounds(self._regions, addresses, active, size)
        if lane >= 0:
            address = int(addresses.flat[lane])
            fault = "misaligned global access" if address % size else "global access out of bounds"
            raise ExecutionError(
                f"{fault}: {size} bytes {self._describe(address)}, by {cohort.locate(lane)}"
            )
        changed = np.ones(active.shape, bool) if kind == WRITE else active
        if lowest <= highest:
            when = (cohort.ids, int(cohort.clock[EPOCH]))
            self._log.append(
                _Access(text, kind, size, addresses, active, changed, *when, lowest, highest)
            )
        return changed

    def _describe(self, address: int) -> str:
        for start, end, _, _ in self._regions[::-1].tolist():
            if start <= address:
                return f"at offset {address - start} from a tensor that spans {end - start}"
        return f"at {address:#x}"

    def check_races(self) -> None:
        writes = [access for access in self._log if access.kind != READ]
        if not writes:
            return
        pages = np.unique(np.concatenate([_pages(a.addresses, a.active) for a in writes]))
        # As every write covers whole cells, two accesses conflict in a cell only if they overlap.
        shift = min(access.size for access in writes).bit_length() - 1
        cells = np.zeros((len(pages) << _PAGE_BITS - shift, 3, 3), np.int32)
        spans = np.array([(a.lowest, a.highest) for a in self._log]) >> _PAGE_BITS
        overlaps = pages.searchsorted(spans[:, 0]) < pages.searchsorted(spans[:, 1], "right")
        for a in (self._log[index] for index in np.flatnonzero(overlaps)):
            fault, lane = _check_races(
                cells,
                pages,
                shift,
                a.addresses,
                a.active,
                a.changed,
                a.ids,
                a.epoch,
                a.size,
                a.kind,
            )
            if fault:
                who = "programs" if fault == _BETWEEN_CTAS else "threads with no barrier between"
                where = self._describe(int(a.addresses.flat[lane]))
                raise ExecutionError(f"global race between {who}, {where}, in `{a.text}`")


@numba.njit(cache=True)
def _check_bounds(
    regions: Array, addresses: Array, active: Array, size: int
) -> tuple[int, int, int]:
    """Returns the first lane at fault or -1, and the lowest and highest address."""
    lowest, highest = 1 << 62, 0
    first, end = 0, 0  # the last row that held an access, which mostly holds the next too
    for cta in range(addresses.shape[0]):
        for thread in range(addresses.shape[1]):
            if not active[cta, thread]:
                continue
            at = addresses[cta, thread]
            if not first <= at <= end - size:
                for index in range(len(regions)):
                    start, stop, pitch = regions[index, 0], regions[index, 1], regions[index, 2]
                    if start <= at < stop:
                        first = at - (at - start) % pitch
                        end = first + regions[index, 3]
                        if at <= end - size:
                            break
            if at & size - 1 or not first <= at <= end - size:
                return cta * addresses.shape[1] + thread, 0, 0
            lowest, highest = min(lowest, at), max(highest, at)
    return -1, lowest, highest


def _pages(addresses: Array, active: Array) -> Array:
    pages = addresses[active] >> _PAGE_BITS
    return np.append(pages[:1], pages[1:][pages[1:] != pages[:-1]])


@numba.njit(cache=True)
def _check_races(
    cells: Array,
    pages: Array,
    shift: int,
    addresses: Array,
    active: Array,
    changed: Array,
    ids: Array,
    epoch: int,
    size: int,
    kind: int,
) -> tuple[int, int]:
    """For each kind of access, a cell holds (CTA, epoch, thread) of the last; epoch 0 is none."""
    page = 0
    for row in range(addresses.shape[0]):
        cta = ids[row]
        for thread in range(addresses.shape[1]):
            if not active[row, thread]:
                continue
            at = addresses[row, thread]
            if pages[page] != at >> _PAGE_BITS:
                page, above = 0, len(pages)
                while above - page > 1:
                    middle = (page + above) // 2
                    if pages[middle] <= at >> _PAGE_BITS:
                        page = middle
                    else:
                        above = middle
                if pages[page] != at >> _PAGE_BITS:
                    continue
            offset = page << _PAGE_BITS | at & (1 << _PAGE_BITS) - 1
            for cell in range(offset >> shift, (offset + size - 1 >> shift) + 1):
                for other in range(3):
                    if cells[cell, other, 1] == 0:
                        continue
                    if other == kind and not (kind == WRITE and changed[row, thread]):
                        continue
                    if cells[cell, other, 0] != cta:
                        return _BETWEEN_CTAS, row * addresses.shape[1] + thread
                    if cells[cell, other, 1] == epoch and cells[cell, other, 2] != thread:
                        return _WITHIN_CTA, row * addresses.shape[1] + thread
                last_epoch = cells[cell, kind, 1]
                same_cta = last_epoch == 0 or cells[cell, kind, 0] == cta
                alone = last_epoch != epoch or cells[cell, kind, 2] == thread
                cells[cell, kind, 0] = cta if same_cta else _SEVERAL
                cells[cell, kind, 1] = epoch
                cells[cell, kind, 2] = thread if alone else _SEVERAL
    return 0, 0
