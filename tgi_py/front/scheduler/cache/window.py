"""The cache group of the layers that share one sliding window."""

from dataclasses import dataclass

from tgi_py.front.scheduler.cache.block_pool import BlockPool
from tgi_py.protocol.step import StepPlan
from tgi_py.protocol.worker import Capabilities

# Where the prefix cache is capped: how many of the tokens that last left a window it keeps.
_MAX_EXPENDABLE_TOKENS = 1024


@dataclass(slots=True)
class HeldWindow:
    """The blocks that a sequence references in one window group.

    |-- released --|------ blocks ------|
    0            first                 end     indices of its block table
    """

    first: int
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class WindowGroup:
    """Gives a sequence blocks as its rows reach them, and takes back those that left the window.

    So a prefix hit needs only the window before its end, but may find that one evicted.
    Lengths here are in blocks.
    """

    def __init__(self, window: int, capabilities: Capabilities) -> None:
        size = capabilities.block_size
        self.pool = BlockPool(
            capabilities.window_blocks[window],
            capabilities.max_cached_blocks,
            _MAX_EXPENDABLE_TOKENS // size,
        )
        self._window = window
        self._reach = -(-(window - 1) // size)  # the earlier blocks that a block's tokens read

    def find_hit(self, hashes: list[bytes], length: int) -> HeldWindow | None:
        """The cached blocks that a hit of `length` needs, not yet referenced, if all are there."""
        first = max(length - self._reach, 0)
        blocks = self.pool.find_cached(hashes[i] for i in reversed(range(first, length)))
        return HeldWindow(first, blocks[::-1]) if len(blocks) == length - first else None

    def touch(self, hashes: list[bytes], length: int) -> None:
        """Makes the blocks that a hit of `length` needs the last to be evicted."""
        self.pool.touch(hashes[max(length - self._reach, 0) : length])

    def has_room(self, hit: HeldWindow, length: int, num_spare: int) -> bool:
        """Whether a hit can be referenced and grown to `length`."""
        num_needed = self.pool.count_evictable(hit.blocks) + length - hit.end
        return num_needed + num_spare <= self.pool.num_available

    def attach(self, plan: StepPlan, slot: int, hit: HeldWindow) -> None:
        self.pool.reference(hit.blocks)
        self._grant(plan, slot, hit.first, hit.blocks)

    def grow(self, plan: StepPlan, slot: int, held: HeldWindow, length: int) -> None:
        """The caller has checked the pool's `num_available`."""
        new_blocks = [self.pool.allocate() for _ in range(length - held.end)]
        self._grant(plan, slot, held.end, new_blocks)
        held.blocks += new_blocks

    def slide(self, held: HeldWindow, length: int, resume_points: list[int]) -> None:
        """Releases the blocks that no token after the first `length` blocks reads.

        They are expendable, unless a hit at one of the resume points would need them.
        """
        count = max(length - self._reach - held.first, 0)
        for index, block in enumerate(held.blocks[:count], held.first):
            needed = any(point - self._reach <= index < point for point in resume_points)
            self.pool.release([block], expendable=not needed)
        del held.blocks[:count]
        held.first += count

    def _grant(self, plan: StepPlan, slot: int, first: int, blocks: list[int]) -> None:
        if blocks:
            cells = plan.new_window_blocks.setdefault(self._window, [])
            cells += [(slot, index, block) for index, block in enumerate(blocks, first)]
