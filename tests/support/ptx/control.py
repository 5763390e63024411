"""Runs a grid: batches of CTAs in lockstep, with branches and divergence.

Where CTAs branch differently, their cohort splits for good. Where the threads of a CTA do, each
path runs under a mask, the earliest in the program first, and paths merge where they meet. This is
one of the schedules that a GPU may choose; the race checks do not depend on which.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array
from tests.support.ptx.global_memory import GlobalMemory, Region
from tests.support.ptx.program import Program
from tests.support.ptx.shared_memory import SharedMemory
from tests.support.ptx.threads import Cohort, Launch

# Threads in a batch: enough to hide Python's cost, while their registers still fit in cache.
_LANES = 1 << 14


def run_grid(
    program: Program,
    parameters: Sequence[int],
    regions: Iterable[Region],
    grid: tuple[int, int, int],
    warps: int,
    shared_bytes: int,
) -> None:
    """`parameters` holds each one's bits, and `regions` the global memory that may be touched."""
    symbols = program.symbols
    tables = [Region.dense(table.ctypes.data, table.nbytes) for table in symbols.tables.values()]
    named = dict(zip(symbols.module.parameters, parameters, strict=True))
    launch = Launch(grid, 32 * warps, shared_bytes, named, GlobalMemory([*regions, *tables]))
    ctas = math.prod(grid)
    if ctas == 0:
        return
    try:
        with np.errstate(all="ignore"):
            for ids in np.array_split(np.arange(ctas), -(-ctas * launch.threads // _LANES)):
                cohort = _start(program, launch, ids)
                waiting = [_Schedule(program, cohort, {0: cohort.everyone})]
                while waiting:
                    waiting += waiting.pop().run()
        launch.memory.check_races()
    except ExecutionError as error:
        raise ExecutionError(f"{program.name}: {error}") from None


def _start(program: Program, launch: Launch, ids: Array) -> Cohort:
    thread = np.arange(launch.threads)[None]
    special: dict[str, Array | int] = {"%laneid": thread % 32}
    places = np.unravel_index(ids, launch.grid[::-1])[::-1]
    for axis, place, size in zip("xyz", places, launch.grid, strict=True):
        special |= {
            f"%tid.{axis}": thread if axis == "x" else 0,
            f"%ntid.{axis}": launch.threads if axis == "x" else 1,
            f"%ctaid.{axis}": place[:1, None] if (place == place[0]).all() else place[:, None],
            f"%nctaid.{axis}": size,
        }
    registers = program.poison.copy()
    for name, value in special.items():
        registers[program.symbols.numbers[0, name]] = np.array(value, np.uint32, ndmin=2)
    shared = SharedMemory(len(ids), launch.shared_bytes, program.smallest_shared_store)
    return Cohort(launch, ids, registers, shared, program.symbols.module.local[1])


@dataclass
class _Schedule:
    """A cohort's paths: masks of threads, by the instruction that they run next.

    Every path has at least one thread of each CTA.
    """

    program: Program
    cohort: Cohort
    ready: dict[int, Array]
    parked: dict[int, Array] = field(default_factory=dict)  # at a collective, for the other paths

    def run(self) -> list["_Schedule"]:
        """Runs until the CTAs end or part ways. Returns the parts."""
        while self.ready or self.parked:
            released = not self.ready
            paths = self.ready or self.parked
            pc = min(paths)
            if parts := self._run_path(pc, paths.pop(pc), released):
                return parts
        return []

    def _run_path(self, pc: int, threads: Array, released: bool) -> list["_Schedule"]:
        cohort, operations, poison = self.cohort, self.program.operations, self.program.poison
        mask = None if threads.all() else threads
        while pc < len(operations):
            operation = operations[pc]
            if mask is not None:
                for paths in (self.ready, self.parked):
                    mask = mask | paths.pop(pc) if pc in paths else mask
                if mask.all():
                    mask = None
                elif operation.collective and not released:
                    self.parked[pc] = mask
                    return []
                released = False

            active = mask
            if operation.guard:
                active = operation.guard(cohort) if mask is None else operation.guard(cohort) & mask
                active = None if active.all() else active
            runs = active is None or active.any()
            if operation.step is None:
                if mask is not None or (runs and active is not None):
                    return self._branch(pc, cohort.everyone if mask is None else mask, active)
                pc = operation.target if runs else pc + 1
                continue
            if runs:
                cohort.mask = active
                try:
                    operation.step(cohort)
                except ExecutionError as error:
                    raise ExecutionError(f"{error}, in `{operation.text}`") from None
            if mask is None:  # or another path may still need them
                for number in operation.last_uses:
                    cohort.registers[number] = poison[number]
            pc += 1
        return []

    def _branch(self, pc: int, threads: Array, taken: Array | None) -> list["_Schedule"]:
        taken = threads if taken is None else self.cohort.spread(taken)
        sides = ((self.program.operations[pc].target, taken), (pc + 1, threads & ~taken))
        outcomes = sides[0][1].any(1) + 2 * sides[1][1].any(1)
        if (outcomes != outcomes[0]).any():
            self.ready[pc] = threads  # each part takes the branch again
            return [self._select(outcomes == outcome) for outcome in np.unique(outcomes)]
        for target, side in sides:
            if side.any():
                self.ready[target] = side | self.ready.get(target, False)
        return []

    def _select(self, chosen: Array) -> "_Schedule":
        ready, parked = (
            {pc: mask[chosen] for pc, mask in paths.items()} for paths in (self.ready, self.parked)
        )
        return _Schedule(self.program, self.cohort.select(chosen), ready, parked)
