"""The CPU's runtime: a captured step is a list of ops, replayed without Python."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tgi_py.kernels.batch import BatchShape
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.runtime import CPU_POLICY, Replay, Runtime


class CpuRuntime(Runtime):
    """Captures every step, on first use: that runs nothing and costs no more than running it."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(torch.device("cpu"))
        # One torch thread, because OpenMP's threads would spin against the kernels' own.
        self.policy = replace(CPU_POLICY, max_extra_steps=11, torch_threads=1)
        self._launcher = launcher

    def bucket(self, shape: BatchShape) -> BatchShape:
        # Kernels find the rows' bounds by themselves, so steps that differ only there share one.
        return shape._replace(short_rows=0, short_tokens=0, long_tokens=0)

    def capture(self, run: Callable[[], None]) -> Replay:
        return self._launcher.capture(run)

    capture_if_cheap = capture

    def free_memory(self) -> None:
        return None
