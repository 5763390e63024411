"""Work that is done in slices, so that a shard can run steps between them."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")

# It yields a slice's cost in FLOPs, and does that slice when it is resumed.
Slices = Generator[float, None, Result]

_MIN_SLICE_PATCHES = 64  # with fewer, reading the weights would take most of the time


class EncodeJob:
    """One image on its way through the tower. It owns its buffers, so jobs may take turns."""

    def __init__(self, slices: Slices[Tensor]) -> None:
        self._slices = slices
        self._output: Tensor | None = None
        self.next_cost = next(slices)  # in FLOPs

    @property
    def done(self) -> bool:
        return self._output is not None

    @property
    def output(self) -> Tensor:
        """[image tokens, `VisionSpec.width`], on the device. A GPU may still be computing it."""
        assert self._output is not None, "the job has slices left"
        return self._output

    def advance(self) -> None:
        """Runs the next slice."""
        try:
            self.next_cost = next(self._slices)
        except StopIteration as end:
            self._output, self.next_cost = end.value, 0.0

    def finish(self) -> Tensor:
        while not self.done:
            self.advance()
        return self.output


@dataclass(frozen=True, slots=True)
class Slicer:
    """Cuts a pass over some patches into slices of bounded cost."""

    max_cost: float
    max_patches: int
    block: int  # a slice is a multiple of this many patches

    def __call__(self, patches: int, patch_cost: float) -> Iterator[tuple[slice, float]]:
        """Each slice and its cost. They are of nearly one size, so that none is tiny."""
        most = min(self.max_patches, max(self.max_cost / max(patch_cost, 1), _MIN_SLICE_PATCHES))
        blocks = patches // self.block
        count = -(-blocks // max(int(most) // self.block, 1))
        for index in range(count):
            start, stop = (blocks * i // count * self.block for i in (index, index + 1))
            yield slice(start, stop), (stop - start) * patch_cost
