"""How steps run on a device: capture and replay, warm-up, transfers, memory and defaults.

`Ops` has the kernels, and `Ops.runtime` is one of these. The eager runtime is here; the others
are in `cpu.runtime` and `triton.runtime`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, BatchShape
from tgi_py.specs.memory import CPU_STEP_TOKENS, GPU_STEP_TOKENS

Replay = Callable[[], None]


class Event(Protocol):
    """A point in the device's queue of work, as `torch.cuda.Event` is."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


@dataclass(frozen=True, slots=True)
class DevicePolicy:
    """What suits a kind of device, so that the shard need not ask which kind it has."""

    default_max_batch_size: int
    default_max_step_tokens: int
    default_num_drafts: int
    # The roofline's ridge: with this many tokens, a step's arithmetic takes about as long as
    # reading the weights. Below it, a draft token is nearly free.
    ridge_tokens: int
    host_visible: bool  # the host can write into device tensors directly
    min_prefill_tokens: int = 0  # the floor of the prefill budget, beside decode rows
    max_extra_steps: int = 0  # multi-step decoding: steps that may follow a plan's first
    torch_threads: int | None = None  # torch's thread count while serving; None leaves it


CPU_POLICY = DevicePolicy(
    default_max_batch_size=128,
    default_max_step_tokens=CPU_STEP_TOKENS,
    default_num_drafts=SHORT_ROW - 1,
    ridge_tokens=8,
    host_visible=True,
)
GPU_POLICY = DevicePolicy(
    default_max_batch_size=512,
    default_max_step_tokens=GPU_STEP_TOKENS,
    default_num_drafts=3,
    ridge_tokens=128,
    host_visible=False,
    min_prefill_tokens=512,
)


class Runtime(ABC):
    """Runs a back end's steps. By default nothing is captured, and ops finish as they return."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.policy = CPU_POLICY if device.type == "cpu" else GPU_POLICY

    def bucket(self, shape: BatchShape) -> BatchShape | None:
        """The shape, no smaller, under which a step is captured and replayed; None for eager.

        It may have no outputs, and then the LM head runs after the replay.
        """
        return None

    def padded_tokens(self, num_tokens: int) -> int:
        """The token count, no smaller, at which to run a step that has no bucket."""
        return num_tokens

    def capture(self, run: Callable[[], None]) -> Replay:
        """Returns a function that repeats the ops that `run` calls. Capturing may run them too."""
        return run

    def capture_if_cheap(self, run: Callable[[], None]) -> Replay:
        """As `capture` where that runs nothing and is quick enough for a request; else `run`."""
        return run

    def drop_captures(self) -> None:
        """Frees all that `capture` has made. None of it may be replayed afterwards."""
        return

    def warm_up_shapes(
        self, max_rows: int, max_tokens: int, tokens_per_row: int
    ) -> list[BatchShape]:
        """Steps to run before serving, so that no request waits for a compile or a capture.

        `tokens_per_row` is the length of a decode row with all its draft tokens.
        """
        return []

    def warm_up_matmuls(self, max_outputs: int) -> None:
        """Repeats each `linear` since `warm_up_shapes` at every smaller size that a step can have.

        Those are the values of `padded_tokens`, and any number of logits' rows to `max_outputs`.
        """
        return

    def staging(self, size: int) -> Tensor:
        """An int32 host buffer for copies to and from the device that do not block."""
        return torch.zeros(size, dtype=torch.int32)

    def record_event(self) -> Event | None:
        """Marks the work queued so far. None where ops finish before they return."""
        return None

    @abstractmethod
    def free_memory(self) -> int | None:
        """Device bytes to spare beside the steps run and captured so far. None for host memory."""


class EagerRuntime(Runtime):
    """Runs each op as it is called, on a CPU or a GPU: the reference back end's runtime."""

    def __init__(self, device: torch.device, memory_fraction: float = 1.0) -> None:
        super().__init__(device)
        self._memory_fraction = memory_fraction

    def free_memory(self) -> int | None:
        if self.device.type == "cpu":
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        # Only half, since the reference's attention scores grow with the context.
        return max(0, free - int(total * (1 - self._memory_fraction))) // 2
