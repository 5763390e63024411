"""What the cache manager hands to the scheduler."""

from dataclasses import dataclass

from tgi_py.front.scheduler.cache.state import HeldStates
from tgi_py.front.scheduler.cache.window import HeldWindow


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """The cached start of a sequence.

    It holds no reference to its blocks, so it is valid only until the cache next changes.
    """

    num_tokens: int
    blocks: list[int]  # of the full group
    # Where the sequence branches from all cached ones. It exceeds `num_tokens` if a window's
    # blocks or a state's snapshot are missing there.
    num_matched: int


@dataclass(slots=True, eq=False)
class Allocation:
    """All that one running sequence references, in every group. Only the manager changes it."""

    slot: int
    blocks: list[int]  # the full group's block table
    windows: list[HeldWindow]  # one for each window group
    states: HeldStates | None
    resume_points: list[int]  # lengths at which a later prompt is likely to branch, ascending
    num_published: int  # leading blocks that came from the prefix cache, or were offered to it
    # Rows that end within this many tokens need no call of `grow`. It is stored, since every
    # decode row compares with it.
    capacity: int = 0
