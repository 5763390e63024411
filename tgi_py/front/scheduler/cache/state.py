"""The cache group of the recurrent layers: a state for each sequence, and snapshots of states.

A state cannot be rewound, so a prefix hit must end where a snapshot was taken. Snapshots are taken
at block boundaries, and indexed by the hash of the block that ends there.

The end of an answer is known too late to ask for a snapshot of it: rows in flight have by then
moved the state on. So a decoding sequence takes a rolling snapshot at every boundary, and keeps
the last that its committed tokens have passed. That one also serves it after a preemption.
"""

from collections import deque
from dataclasses import dataclass, field

from tgi_py.front.scheduler.cache.block_pool import BlockPool
from tgi_py.protocol.step import Snapshot, StepPlan
from tgi_py.protocol.worker import Capabilities

# Where the prefix cache is capped: how many superseded rolling snapshots it keeps. One is hit if
# a stop string cuts the answer short of the last boundary.
_MAX_EXPENDABLE_STATES = 2


@dataclass(slots=True)
class HeldStates:
    """The entries of the state pool that a sequence references."""

    live: int  # what its rows advance
    next_boundary: int  # the first at which no rolling snapshot was yet ordered or skipped
    ordered: deque[Snapshot] = field(default_factory=deque)  # rolling, and maybe not yet taken
    latest: int | None = None  # the last rolling snapshot that is known to be taken


class StateGroup:
    """Allocates live states and snapshots from one pool, so idle slots leave more snapshots.

    A snapshot is never essential: one that finds no room is skipped.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.pool = BlockPool(
            capabilities.states, capabilities.max_cached_states, _MAX_EXPENDABLE_STATES
        )
        self._block_size = capabilities.block_size
        # Snapshots of prompts, ordered by the plan being made. They are taken at its step's end,
        # so until the next plan they can be neither restored nor evicted.
        self.unwritten: list[int] = []

    def begin_plan(self) -> None:
        self.pool.release(self.unwritten)
        self.unwritten = []

    def admit(self, snapshot: int | None, num_tokens: int) -> HeldStates:
        """A live state for a sequence of `num_tokens`. The caller has checked the pool."""
        if snapshot is not None:
            # This makes it the last to be evicted. It needs no lasting reference, since a shard
            # restores snapshots in the order of the admits, before it runs anything.
            self.pool.reference([snapshot])
            self.pool.release([snapshot])
        return HeldStates(self.pool.allocate(), num_tokens + -num_tokens % self._block_size)

    def snapshot_prompt(self, plan: StepPlan, slot: int, length: int, block_hash: bytes) -> None:
        """Orders and publishes a snapshot after the plan's prefill row, which ends at `length`."""
        if self.pool.num_available and self.pool.find(block_hash) is None:
            state = self.pool.allocate()
            self.pool.publish(state, block_hash)
            self.unwritten.append(state)
            plan.snapshots.append(Snapshot(slot, length, state))

    def order_rolling(self, plan: StepPlan, slot: int, held: HeldStates, length: int) -> None:
        """Orders a snapshot at each new boundary that a row ending within `length` may reach."""
        while held.next_boundary <= length:
            # Half of the pool is left to admissions, and to the snapshots of earlier requests.
            if self.pool.num_available > self.pool.num_blocks // 2:
                held.ordered.append(Snapshot(slot, held.next_boundary, self.pool.allocate()))
                plan.snapshots.append(held.ordered[-1])
            else:
                self._release_latest(held)
            held.next_boundary += self._block_size

    def publish_rolling(self, held: HeldStates, hashes: list[bytes], num_blocks: int) -> None:
        """Publishes the rolling snapshots within `num_blocks` of committed, computed tokens."""
        while held.ordered and held.ordered[0].length <= num_blocks * self._block_size:
            snapshot = held.ordered.popleft()
            self.pool.publish(snapshot.state, hashes[snapshot.length // self._block_size - 1])
            self._release_latest(held, expendable=True)
            held.latest = snapshot.state

    def free(self, held: HeldStates) -> None:
        self._release_latest(held)
        self.pool.release([held.live, *(snapshot.state for snapshot in held.ordered)])

    def _release_latest(self, held: HeldStates, expendable: bool = False) -> None:
        if held.latest is not None:
            self.pool.release([held.latest], expendable)
            held.latest = None
