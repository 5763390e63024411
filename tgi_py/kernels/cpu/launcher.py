"""Runs a kernel at once, or adds it to the step that is being captured."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.cpu.library import EntryPoint
from tgi_py.kernels.cpu.pool import KernelLaunch, KernelThreadPool, Program
from tgi_py.kernels.runtime import Replay

# A smaller kernel runs on one thread: waking the others would take longer than the work.
_MIN_PARALLEL_ELEMENTS = 8192


class Launcher:
    """Launches kernels on the thread pool.

    While capturing, consecutive kernels are joined into one `Program`, so that a replay returns to
    Python only where `in_python` asks for it.
    """

    def __init__(self, pool: KernelThreadPool) -> None:
        self._pool = pool
        self._steps: list[Replay] | None = None  # while capturing
        self._program: Program | None = None  # the last step, while it takes more ops
        self._workspaces: dict[str, Tensor] = {}

    def __call__(
        self,
        entry: EntryPoint,
        tasks: int,
        cost: int,
        *arguments: Any,
        scratch: int = 0,
        commit: EntryPoint | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Launches `tasks` tasks of about `cost` elements each. See `KernelLaunch`."""
        if tasks == 0:
            return
        program = self._program or Program()
        parallel = tasks > 1 and tasks * cost >= _MIN_PARALLEL_ELEMENTS
        program.ops.append(
            KernelLaunch(entry, commit, tasks, parallel, scratch, weights, arguments)
        )
        if self._program is None:
            self.in_python(partial(self._pool.run, program))
            self._program = None if self._steps is None else program

    def in_python(self, step: Replay) -> None:
        """Runs a Python function in order with the kernels: now, or in each replay."""
        self._program = None
        if self._steps is None:
            step()
        else:
            self._steps.append(step)

    def capture(self, run: Callable[[], None]) -> Replay:
        """Returns a function that repeats what `run` launches. Nothing is run now."""
        steps: list[Replay] = []
        self._steps = steps
        try:
            run()
        finally:
            self._steps = self._program = None

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def workspace(
        self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A buffer of 32-bit elements between two kernels. All uses of a name share it."""
        buffer = self._workspaces.get(name)
        if buffer is None or len(buffer) < rows * width:
            # Earlier captures keep the old buffer alive, so grow it seldom.
            buffer = self._workspaces[name] = torch.empty(2 * rows * width, dtype=dtype)
        return buffer.as_strided((rows, width), (width, 1))
