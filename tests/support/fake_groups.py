"""The fake shard's window and state pools, which fail an assertion on any wrong read.

Each holds a copy of what the fake's full cache has for a position: a hash of all tokens up to it.
As on a real shard, all rows of a step write before any reads, and snapshots come last.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple


class FakeRow(NamedTuple):
    """What a row ran, rejected drafts included."""

    slot: int
    start: int
    end: int
    is_decode: bool
    value: Callable[[int], int]  # what the full cache holds for a position


class FakeGroups:
    """The pools, and each slot's tables."""

    def __init__(self, block_size, window_blocks, num_states):
        self._block_size, self._window_blocks = block_size, window_blocks
        self._num_states = num_states
        self._tables = defaultdict(dict)  # by slot: (window, index) to block
        self._cells = {}
        self._states = {}  # by entry: for each position that a row may start at, the value before
        self._live, self._orders = {}, {}  # by slot

    def apply(self, plan):
        for admit in plan.admits:
            self._tables[admit.slot].clear()
            self._live[admit.slot], self._orders[admit.slot] = admit.state, []
            if self._num_states:
                assert 0 <= admit.state < self._num_states
                assert (admit.snapshot is None) == (admit.num_cached_tokens == 0)
                self._states[admit.state] = self._states.get(admit.snapshot)
        for window, cells in plan.new_window_blocks.items():
            for slot, index, block in cells:
                assert 0 <= block < self._window_blocks[window]
                self._tables[slot][window, index] = block
        for order in plan.snapshots:
            assert 0 <= order.state < self._num_states
            self._orders[order.slot].append(order)

    def run(self, rows):
        for window in self._window_blocks:
            self._run_window(window, rows)
        if self._num_states:
            self._run_states(rows)

    def _run_window(self, window, rows):
        def cell(row, position):
            index, offset = divmod(position, self._block_size)
            return window, self._tables[row.slot][window, index], offset

        for row in rows:
            for position in range(row.start, row.end):
                self._cells[cell(row, position)] = row.value(position)
        for row in rows:
            for position in range(max(row.start - window + 1, 0), row.end):
                assert self._cells[cell(row, position)] == row.value(position)

    def _run_states(self, rows):
        for row in rows:
            entry = self._live[row.slot]
            assert not row.start or self._states[entry][row.start] == row.value(row.start - 1)
            starts = range(row.start + 1, row.end + 1) if row.is_decode else [row.end]
            self._states[entry] = {start: row.value(start - 1) for start in starts}
        for row in rows:
            for order in self._orders[row.slot]:
                if row.start < order.length <= row.end:
                    self._states[order.state] = self._states[self._live[row.slot]]
