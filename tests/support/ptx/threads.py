"""The state of CTAs that run in lockstep, with one numpy element for each thread."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array
from tests.support.ptx.shared_memory import SharedMemory, new_clock

if TYPE_CHECKING:
    from tests.support.ptx.global_memory import GlobalMemory


@dataclass(frozen=True)
class Launch:
    """What all the CTAs of a grid have in common."""

    grid: tuple[int, int, int]
    threads: int  # in a CTA
    shared_bytes: int
    parameters: dict[str, int]  # as bits
    memory: GlobalMemory


@dataclass(frozen=True)
class PendingDot:
    """A wgmma that has been issued and not yet waited for."""

    group: int
    operands: frozenset[int]  # the registers that it reads A from
    accumulators: frozenset[int]


class Cohort:
    """CTAs that have taken the same branches so far.

    A register is an unsigned array that broadcasts to [CTAs, threads]: an axis along which it is
    known to be uniform has length 1. Arrays are replaced and never changed, so they can be shared.
    """

    def __init__(
        self, launch: Launch, ids: Array, registers: list[Array], shared: SharedMemory, local: int
    ) -> None:
        self.launch = launch
        self.ids = ids  # each CTA's place in the grid, with x changing fastest
        self.registers = registers
        self.shape = (len(ids), launch.threads)
        self.everyone = np.ones(self.shape, bool)
        self.mask: Array | None = None  # the threads that run this instruction, unless all do
        self.slots = np.arange(len(ids))  # each CTA's row in the shared and local memory
        self.shared = shared
        self.local = np.full((*self.shape, local + -local % 16), 0xFF, np.uint8)
        self.clock = new_clock()
        self.dots: list[PendingDot] = []

    def select(self, chosen: Array) -> Cohort:
        """Some of the CTAs, to go on by themselves."""
        part = copy.copy(self)
        part.ids, part.slots = self.ids[chosen], self.slots[chosen]
        part.everyone = self.everyone[chosen]
        part.shape = part.everyone.shape
        part.registers = [value if len(value) == 1 else value[chosen] for value in self.registers]
        part.clock, part.dots = self.clock.copy(), self.dots.copy()
        return part

    def spread(self, value: Array) -> Array:
        """With an element for each thread."""
        if value.shape == self.shape:
            return np.ascontiguousarray(value)
        full = np.empty(self.shape, value.dtype)
        full[...] = value
        return full

    def stack(self, values: list[Array]) -> Array:
        """As [values, CTAs, threads]."""
        full = np.empty((len(values), *self.shape), values[0].dtype)
        for index, value in enumerate(values):
            full[index] = value
        return full

    def active(self) -> Array:
        return self.everyone if self.mask is None else self.spread(self.mask)

    def require_whole(self, size: int) -> None:
        """Each run of so many threads must execute this instruction together or not at all."""
        if self.mask is not None:
            runs = self.active().reshape(-1, size)
            if (runs != runs[:, :1]).any():
                raise ExecutionError(f"divergent: only some of {size} threads execute this")

    def require_all(self, what: str) -> None:
        if self.mask is not None:
            raise ExecutionError(f"divergent {what}: only some of a CTA's threads reach it")

    def locate(self, lane: int) -> str:
        """Names a thread, given its index in a flattened register."""
        cta, thread = divmod(lane, self.shape[1])
        z, y, x = map(int, np.unravel_index(self.ids[cta], self.launch.grid[::-1]))
        return f"thread {thread} of program {x, y, z}"
