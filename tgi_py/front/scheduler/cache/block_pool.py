"""A pool of block ids: reference counts, the prefix cache's index, and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Allocates blocks, and keeps unreferenced ones cached by hash until they are needed.

    A block is referenced (by one sequence or more), evictable (unreferenced, but still in the
    prefix cache), free, or never used. Allocation takes the block freed last, then one never
    used, and only then evicts. With `max_cached_blocks` capping the evictable ones, that order
    bounds the memory that a shard ever writes to.

    An expendable block is an evictable one that is unlikely to be hit. Those are evicted first,
    and a capped pool keeps only `max_expendable` of them, besides the others.

    In the pool of recurrent states, a block is one sequence's state.
    """

    def __init__(
        self, num_blocks: int, max_cached_blocks: int | None = None, max_expendable: int = 0
    ) -> None:
        self.num_blocks = num_blocks
        self._max_evictable = num_blocks if max_cached_blocks is None else max_cached_blocks
        self._max_expendable = num_blocks if max_cached_blocks is None else max_expendable
        self._num_ever_used = 0
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._expendable: OrderedDict[int, None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_referenced(self) -> int:
        return len(self._ref_counts)

    @property
    def num_available(self) -> int:
        """How many blocks can be allocated, by eviction if need be."""
        return self.num_blocks - len(self._ref_counts)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def find_cached(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first that is not cached."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def count_evictable(self, blocks: list[int]) -> int:
        """By how much referencing these cached blocks would lower `num_available`."""
        return sum(block not in self._ref_counts for block in blocks)

    def reference(self, blocks: list[int]) -> None:
        """Adds a reference to each of these cached blocks."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._expendable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Makes the evictable blocks with these hashes the last to be evicted."""
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is not None and block in self._evictable:
                self._evictable.move_to_end(block)

    def allocate(self) -> int:
        """A block with one reference. The caller has checked `num_available`."""
        if self._free:
            block = self._free.pop()
        elif self._num_ever_used < self.num_blocks:
            block = self._num_ever_used
            self._num_ever_used += 1
        else:
            block = self._evict(self._expendable or self._evictable)
        self._ref_counts[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache, unless a referenced one already has its hash.

        An unreferenced one is replaced. It is older, so it would be evicted before the blocks
        that follow this one, and then no hit could reach them.
        """
        old = self._block_by_hash.get(block_hash)
        if old in self._ref_counts:
            return
        if old is not None:
            self._evictable.pop(old, None)
            self._expendable.pop(old, None)
            del self._hash_by_block[old]
            self._free.append(old)
        self._block_by_hash[block_hash] = block
        self._hash_by_block[block] = block_hash

    def release(self, blocks: list[int], expendable: bool = False) -> None:
        """Drops a reference to each block of a block table."""
        cached = self._expendable if expendable else self._evictable
        # Backwards, so that a prefix is evicted from its end and its start can still be hit.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                cached[block] = None
            else:
                self._free.append(block)
        while len(cached) > (self._max_expendable if expendable else self._max_evictable):
            self._free.append(self._evict(cached))

    def _evict(self, cached: OrderedDict[int, None]) -> int:
        block, _ = cached.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
