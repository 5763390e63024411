"""The scheduler's one interface to the KV cache: prefix hits, allocation, publishing, freeing."""

from array import array
from hashlib import sha256

from tgi_py.front.scheduler.cache.allocation import KVAllocation, PrefixHit
from tgi_py.front.scheduler.cache.block_pool import BlockPool
from tgi_py.front.scheduler.sequence import Owner, Sequence
from tgi_py.protocol.worker import Capabilities


class KVCacheManager:
    """Maps the tokens of sequences to blocks of the paged KV cache, with prefix caching.

    Callers count in tokens and only pass block ids on to the shards. The block size, the
    hashes, and which lengths can be a prefix hit are known here alone, so a layer with another
    kind of cache (a sliding window, a recurrent state) needs no change to the batching policy.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.pool = BlockPool(capabilities.blocks, capabilities.max_cached_blocks)
        self._block_size = capabilities.block_size
        self._prefix_caching = capabilities.prefix_caching
        self._rope_fixed_until = capabilities.rope_fixed_until

    @property
    def capacity(self) -> int:
        """The tokens that the whole cache can hold."""
        return self.pool.num_blocks * self._block_size

    @property
    def usage(self) -> float:
        """The share of the cache that running sequences reference, from 0 to 1."""
        return self.pool.num_referenced / self.pool.num_blocks

    def longest_prefix_hit(self, sequence: Sequence[Owner]) -> PrefixHit:
        """The leading tokens of a sequence that need not be computed."""
        if not self._prefix_caching or sequence.needs_prompt_logprobs:
            return PrefixHit(0, [])
        # The last token is always computed, for its logits.
        max_blocks = (len(sequence.tokens) - 1) // self._block_size
        blocks = self.pool.find_cached(self._block_hashes(sequence, max_blocks))
        return PrefixHit(len(blocks) * self._block_size, blocks)

    def allocate(self, hit: PrefixHit, num_tokens: int, num_running: int) -> KVAllocation | None:
        """KV for a sequence of `num_tokens` that starts with `hit`, or None if there is no room.

        A block is left spare for each running sequence. Otherwise the next one to grow would
        preempt this one at once.
        """
        pool = self.pool
        num_new = self._num_blocks(num_tokens) - len(hit.blocks)
        if num_new + pool.count_evictable(hit.blocks) + num_running > pool.num_available:
            return None
        pool.reference(hit.blocks)
        blocks = hit.blocks + [pool.allocate() for _ in range(num_new)]
        return KVAllocation(blocks, len(blocks) * self._block_size, len(hit.blocks))

    def grow(self, kv: KVAllocation, num_tokens: int) -> list[int] | None:
        """Extends `kv` to hold `num_tokens`. Returns the new blocks, or None for lack of room."""
        num_new = self._num_blocks(num_tokens) - len(kv.blocks)
        if num_new > self.pool.num_available:
            return None
        new_blocks = [self.pool.allocate() for _ in range(num_new)]
        kv.blocks += new_blocks
        kv.capacity = len(kv.blocks) * self._block_size
        return new_blocks

    def can_grow(self, num_sequences: int, num_tokens: int) -> bool:
        """Whether that many sequences can each grow by `num_tokens`, with a block to spare."""
        return self.pool.num_available >= num_sequences * (num_tokens // self._block_size + 2)

    def publish(self, sequence: Sequence[Owner], kv: KVAllocation, num_computed: int) -> None:
        """Adds to the prefix cache the blocks that the first `num_computed` tokens fill.

        Tokens count as computed once they are scheduled: the shards run rows in plan order.
        """
        num_full = num_computed // self._block_size
        if self._prefix_caching and num_full > kv.num_published:
            hashes = self._block_hashes(sequence, num_full)
            for index in range(kv.num_published, num_full):
                self.pool.publish(kv.blocks[index], hashes[index])
            kv.num_published = num_full

    def free(self, kv: KVAllocation) -> None:
        """Drops the references of `kv`. Its published blocks stay cached until they are evicted."""
        self.pool.release(kv.blocks)

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _block_hashes(self, sequence: Sequence[Owner], num_blocks: int) -> list[bytes]:
        """The hashes of the first `num_blocks` blocks. Each is computed once and kept."""
        hashes, size = sequence.block_hashes, self._block_size
        for start in range(len(hashes) * size, num_blocks * size, size):
            parent = hashes[-1] if hashes else self._root_hash(sequence)
            hashes.append(_hash_block(parent, sequence.tokens[start : start + size]))
        return hashes[:num_blocks]

    def _root_hash(self, sequence: Sequence[Owner]) -> bytes:
        """Covers what KV depends on besides the tokens: the LoRA adapter and the RoPE table."""
        length, fixed_until = len(sequence.request.prompt), self._rope_fixed_until
        rope_is_scaled = fixed_until is not None and length > fixed_until
        return _hash_block(sequence.adapter_key, [length if rope_is_scaled else 0])


def _hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """Chained through `parent`, so the hash identifies every token up to the block's end."""
    return sha256(parent + array("I", tokens).tobytes()).digest()
