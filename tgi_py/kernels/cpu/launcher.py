"""Runs an op at once, or adds it to the step that is being recorded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.cpu.library import Entry
from tgi_py.kernels.cpu.pool import Op, Pool, Program
from tgi_py.kernels.runtime import Replay

_WORTH_SHARING = 8192  # elements; waking the other threads costs more than fewer take


class Launcher:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._steps: list[Replay] | None = None  # while recording
        self._program: Program | None = None  # the last step, while it takes more ops
        self._workspaces: dict[str, Tensor] = {}

    def __call__(
        self,
        entry: Entry,
        tasks: int,
        cost: int,
        *arguments: Any,
        scratch: int = 0,
        deliver: Entry | None = None,
        streams: Tensor | None = None,
    ) -> None:
        """`cost` is roughly the elements in a task. The rest are as in `Op`."""
        if tasks == 0:
            return
        program = self._program or Program()
        shared = tasks > 1 and tasks * cost >= _WORTH_SHARING
        program.ops.append(Op(entry, deliver, tasks, shared, scratch, streams, arguments))
        if self._program is None:
            self.in_python(partial(self._pool.run, program))
            self._program = None if self._steps is None else program

    def in_python(self, step: Replay) -> None:
        """Takes its turn among the ops."""
        self._program = None
        if self._steps is None:
            step()
        else:
            self._steps.append(step)

    def capture(self, run: Callable[[], None]) -> Replay:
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
        """32-bit memory for what one op hands to the next. Every use of a name shares it."""
        held = self._workspaces.get(name)
        if held is None or len(held) < rows * width:
            # Earlier recordings keep the old one, so grow in few steps.
            held = self._workspaces[name] = torch.empty(2 * rows * width, dtype=dtype)
        return held.as_strided((rows, width), (width, 1))
