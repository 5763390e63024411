"""Divides a shard's memory among the pools of its cache groups: full, window and state."""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.caches import CacheCosts, PoolSizes, max_window_tokens

log = logging.getLogger(__name__)

_MIB = 1 << 20
# Window and state pools have room for the running sequences, and for a prefix hit on as many
# finished ones, or this many if that is more.
_MIN_CACHED_SEQUENCES = 64
_STATE_SHARE = 1 / 2  # the most of the memory that states take, beside a KV cache
_SNAPSHOT_SHARE = 1 / 4  # of a state pool that is too small for the slots, kept for snapshots
# The states that let one chat hit at every turn: its own, its prompt's two, and its answer's two.
_STATES_FOR_ONE_CHAT = 5
# The most of the KV memory that windows take, if that is scarce. A larger share would favour
# sequences shorter than the window, and a smaller one long sequences.
_WINDOW_SHARE = 2 / 3
# Bounds a full group that has no layer. Its blocks cost only the front's bookkeeping.
_MAX_TOKENS_WITHOUT_KV = 1 << 22


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolPlanner:
    """Sizes a model's pools for a budget of bytes."""

    costs: CacheCosts
    settings: Settings
    block_size: int
    max_length: int  # the model's
    num_slots: int  # as the flags ask
    max_step_tokens: int

    def sequence_bytes(self, length: int) -> int:
        """The least memory in which one sequence of this length can run."""
        return self.costs.sequence_bytes(length, self.max_step_tokens, self.block_size)

    def wanted_bytes(self, length: int) -> int:
        """The memory in which one sequence of this length can run, and keep its snapshots."""
        default = _STATES_FOR_ONE_CHAT if self.settings.prefix_caching else 1
        # Unless a flag sets their number, states get only a share of what the sequence leaves.
        num_others = (default - 1) / self._state_share
        if self.settings.state_cache_size:
            num_others = self.settings.state_cache_size - 1
        return self.sequence_bytes(length) + math.ceil(num_others * self.costs.state_bytes)

    def plan(self, budget: int) -> PoolSizes:
        """The best pools within `budget`. They may be too small to serve: see `check`."""
        num_states = self._num_states(budget - self.sequence_bytes(self._required_length))
        budget -= num_states * self.costs.state_bytes
        limits = self._window_limits(budget)

        def pools(blocks: int) -> PoolSizes:
            window_blocks = {window: min(limit, blocks) for window, limit in limits.items()}
            return PoolSizes(blocks, window_blocks, num_states)

        counts = range(1, self._max_blocks + 1)
        return pools(bisect_right(counts, budget, key=lambda blocks: self._kv_bytes(pools(blocks))))

    def check(self, pools: PoolSizes) -> None:
        """Raises `Fault` if the pools cannot hold one request, and logs the flags they lower."""
        num_tokens, required = pools.blocks * self.block_size, self._required_length
        if pools.blocks < min(self._blocks(required), self._max_blocks):
            takers, remedy = "The weights", "lower --max-total-tokens"
            if pools.states:
                state_mib = pools.states * self.costs.state_bytes // _MIB
                takers += f" and {state_mib:,} MiB of recurrent state"
                remedy += " or --state-cache-size" if self.settings.state_cache_size else ""
            raise Fault(
                "kv-cache-too-small",
                f"{takers} leave room for a KV cache of {num_tokens:,} tokens, and one "
                f"request needs {self._blocks(required) * self.block_size:,} "
                f"({self.sequence_bytes(required) // _MIB:,} MiB)",
                f"{remedy}, or use --quantize, --kv-cache-dtype or --num-shard",
            )
        if (requested := self.settings.max_batch_total_tokens or 0) > num_tokens:
            log.warning(
                "--max-batch-total-tokens %d is lowered to the %d that memory allows",
                requested,
                num_tokens,
            )
        if pools.states:
            self._log_states(pools)
        elif self.settings.state_cache_size:
            log.warning("--state-cache-size has no effect: no recurrent layer runs on our kernels")

    def usable_slots(self, pools: PoolSizes) -> int:
        """How many sequences may run at once. Each needs a state, if the model has any."""
        if not self.costs.state_bytes:
            return self.num_slots
        share = _SNAPSHOT_SHARE if self.settings.prefix_caching else 0
        return min(self.num_slots, max(pools.states - math.ceil(pools.states * share), 1))

    def _log_states(self, pools: PoolSizes) -> None:
        settings, num_slots = self.settings, self.usable_slots(pools)
        log.info(
            "The state cache holds %d recurrent states of %.1f MiB; up to %d sequences run at once",
            pools.states,
            self.costs.state_bytes / _MIB,
            num_slots,
        )
        if settings.max_batch_size and num_slots < settings.max_batch_size:
            log.warning(
                "--max-batch-size %d is lowered to %d, since each sequence needs a recurrent "
                "state: raise --state-cache-size if memory allows",
                settings.max_batch_size,
                num_slots,
            )
        if settings.prefix_caching and pools.states == 1:
            log.warning(
                "The state cache has no room for a snapshot, so each turn of a chat is computed "
                "from its start: raise --state-cache-size, or lower --max-total-tokens"
            )

    @property
    def _state_share(self) -> float:
        return _STATE_SHARE if self.costs.token_bytes or self.costs.window_token_bytes else 1

    @property
    def _required_length(self) -> int:
        return min(self.settings.max_total_tokens or self.block_size, self.max_length)

    @property
    def _num_sequences(self) -> int:
        """Those that a window or state pool should hold, running or cached."""
        num_cached = max(self.num_slots, _MIN_CACHED_SEQUENCES)
        return self.num_slots + (num_cached if self.settings.prefix_caching else 0)

    @property
    def _max_blocks(self) -> int:
        """The size of the full group's pool where memory is ample."""
        if self.settings.max_batch_total_tokens:
            return self._blocks(self.settings.max_batch_total_tokens)
        num_blocks = self.num_slots * self._blocks(self.max_length)
        if self.costs.token_bytes:
            return num_blocks
        return min(num_blocks, self._blocks(max(self.max_length, _MAX_TOKENS_WITHOUT_KV)))

    def _num_states(self, spare_bytes: int) -> int:
        """`spare_bytes` are those that one request leaves."""
        costs = self.costs
        if not costs.state_bytes:
            return 0
        affordable = 1 + int(max(spare_bytes, 0) * self._state_share) // costs.state_bytes
        return self.settings.state_cache_size or min(self._num_sequences, affordable)

    def _window_limits(self, budget: int) -> dict[int, int]:
        """By window, the most blocks for its pool: never too few for a sequence of any length."""
        costs, size = self.costs, self.block_size
        if not costs.window_token_bytes:
            return {}
        # Windows also get what the full group has no use for, even with the longest sequences.
        longest = min(self.settings.max_total_tokens or self.max_length, self.max_length)
        full_block_bytes = costs.token_bytes * size
        longest_kv_bytes = self.sequence_bytes(longest) - costs.state_bytes
        full_share = self._blocks(longest) * full_block_bytes / longest_kv_bytes
        full_bytes = min(
            budget * min(1 - _WINDOW_SHARE, full_share), self._max_blocks * full_block_bytes
        )
        full_bytes = max(full_bytes, self._blocks(self._required_length) * full_block_bytes)

        windows = costs.window_token_bytes
        least = {w: max_window_tokens(w, self.max_step_tokens, size) for w in windows}
        spare_bytes = int(budget - full_bytes) - sum(least[w] * windows[w] for w in windows)
        affordable = max(spare_bytes, 0) // sum(windows.values())  # more tokens, for each window
        useful = {w: self._num_sequences * max_window_tokens(w, 0, size) for w in windows}
        return {w: (least[w] + min(useful[w], affordable)) // size for w in windows}

    def _kv_bytes(self, pools: PoolSizes) -> int:
        windows = self.costs.window_token_bytes.items()
        window_bytes = sum(pools.window_blocks[window] * cost for window, cost in windows)
        return (pools.blocks * self.costs.token_bytes + window_bytes) * self.block_size

    def _blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
