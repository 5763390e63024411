"""The scheduler's one interface to all caches: prefix hits, allocation, publishing, freeing."""

from collections.abc import Iterable

from tgi_py.front.scheduler.cache.allocation import Allocation, PrefixHit
from tgi_py.front.scheduler.cache.block_pool import BlockPool
from tgi_py.front.scheduler.cache.hashing import BlockHasher
from tgi_py.front.scheduler.cache.state import StateGroup
from tgi_py.front.scheduler.cache.window import WindowGroup
from tgi_py.front.scheduler.sequence import Owner, Sequence
from tgi_py.protocol.step import StepPlan
from tgi_py.protocol.worker import Capabilities

# A chat's next prompt may differ from this one in so many of its last tokens: Qwen3.5's
# generation prompt opens a `<think>`, which its template leaves out of the history. Counting back
# from the end also serves clients that render the template themselves.
GENERATION_PROMPT_TOKENS = 8
# A long prompt is often a document and a question about it, and the next has another question.
DOCUMENT_TOKENS, QUESTION_TOKENS = 1024, 256


class CacheManager:
    """Maps the tokens of sequences to the shards' caches, with prefix caching.

    Layers that cache alike form a group, which has a pool of its own:
    - full: a block for every `block_size` tokens. A model with no such layer still has this group,
      with blocks of no bytes, because its hashes show where prompts branch.
    - window, one for each width: only the blocks that are still in the window.
    - state: one recurrent state.

    Callers count in tokens. What the shards must know is written into the plan that is passed.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.pool = BlockPool(capabilities.blocks, capabilities.max_cached_blocks)  # full group
        self.windows = [WindowGroup(window, capabilities) for window in capabilities.window_blocks]
        self.states = StateGroup(capabilities) if capabilities.states else None
        self._kv_pools = [self.pool, *(group.pool for group in self.windows)]
        self._hasher = BlockHasher(capabilities)
        self._block_size = capabilities.block_size
        self._max_step_tokens = capabilities.max_step_tokens
        self._prefix_caching = capabilities.prefix_caching

    @property
    def capacity(self) -> int:
        """The tokens that the full group can hold."""
        return self.pool.num_blocks * self._block_size

    @property
    def usage(self) -> float:
        """The share of the fullest pool that running sequences reference, from 0 to 1."""
        pools = [*self._kv_pools, self.states.pool] if self.states else self._kv_pools
        return max(pool.num_referenced / pool.num_blocks for pool in pools)

    def begin_plan(self) -> None:
        if self.states:
            self.states.begin_plan()

    def longest_prefix_hit(self, sequence: Sequence[Owner]) -> PrefixHit:
        """The leading tokens of a sequence that no group needs computed."""
        if not self._prefix_caching or sequence.needs_every_token:
            return PrefixHit(0, [], 0)
        hashes = self._hashes_before_last_token(sequence)
        blocks = self.pool.find_cached(hashes)
        length = len(blocks)
        while length and not self._can_resume(hashes, length):
            length -= 1
        return PrefixHit(length * self._block_size, blocks[:length], len(blocks) * self._block_size)

    def would_repeat(
        self, sequence: Sequence[Owner], hit: PrefixHit, others: Iterable[Sequence[Owner]]
    ) -> bool:
        """Whether the first block that the cache lacks for `sequence` is in another's prompt."""
        if not self._prefix_caching or sequence.needs_every_token:
            return False
        block = slice(index := hit.num_matched // self._block_size, index + 1)
        missing = self._hashes_before_last_token(sequence)[block]
        return bool(missing) and any(
            self._hasher.hashes(other, len(other.tokens) // self._block_size)[block] == missing
            for other in others
        )

    def can_admit(self, sequence: Sequence[Owner], hit: PrefixHit, num_running: int) -> bool:
        """Whether the plan being made can admit a sequence, and give it a row of any length.

        A block is left spare for each running sequence. Otherwise the next one to grow would
        preempt this one at once.
        """
        pool, num_tokens = self.pool, len(sequence.tokens)
        num_new = self._num_blocks(num_tokens) - len(hit.blocks)
        if num_new + pool.count_evictable(hit.blocks) + num_running > pool.num_available:
            return False
        first_row_end = self._num_blocks(min(num_tokens, hit.num_tokens + self._max_step_tokens))
        for group in self.windows:
            held = group.find_hit(sequence.block_hashes, len(hit.blocks))
            if not (held and group.has_room(held, first_row_end, num_running)):
                return False
        return not self.states or (
            self.states.pool.num_available > 0
            and self._find_snapshot(sequence, hit) not in self.states.unwritten
        )

    def admit(
        self,
        plan: StepPlan,
        slot: int,
        sequence: Sequence[Owner],
        hit: PrefixHit,
        next_waiting: Sequence[Owner] | None,
    ) -> Allocation:
        """Adds to the plan a sequence that `can_admit` has passed, with its blocks and state."""
        num_tokens, num_hit = len(sequence.tokens), len(hit.blocks)
        self.pool.reference(hit.blocks)
        num_new = self._num_blocks(num_tokens) - num_hit
        blocks = hit.blocks + [self.pool.allocate() for _ in range(num_new)]
        plan.new_blocks += [(slot, block) for block in blocks]

        windows = []
        for group in self.windows:
            held = group.find_hit(sequence.block_hashes, num_hit)
            assert held is not None
            group.attach(plan, slot, held)
            windows.append(held)

        admit, states = sequence.admit(slot, hit.num_tokens), None
        if self.states:
            admit.snapshot = self._find_snapshot(sequence, hit)
            states = self.states.admit(admit.snapshot, num_tokens)
            admit.state = states.live
        plan.admits.append(admit)
        resume_points = self._resume_points(sequence, hit, next_waiting)
        return Allocation(slot, blocks, windows, states, resume_points, num_published=num_hit)

    def max_chunk(self, kv: Allocation, start: int) -> int:
        """The most tokens for a prefill row at `start`: it must end where a snapshot is due."""
        due = (point - start for point in kv.resume_points if point > start and self.states)
        return next(due, self._max_step_tokens)

    def grow(
        self, plan: StepPlan, sequence: Sequence[Owner], kv: Allocation, start: int, end: int
    ) -> bool:
        """Makes room for a row that lies within the positions [start, end), or returns False.

        The tokens before `start` must be committed, and their rows in earlier plans.
        """
        size, length = self._block_size, self._num_blocks(end)
        if kv.windows or kv.states:
            self._publish(sequence, kv, start)
            self._keep_next_turn(sequence, kv)
        for group, held in zip(self.windows, kv.windows, strict=True):
            group.slide(held, start // size, [point // size for point in kv.resume_points])
            if length - held.end > group.pool.num_available:
                return False
        if length - len(kv.blocks) > self.pool.num_available:
            return False

        new_blocks = [self.pool.allocate() for _ in range(length - len(kv.blocks))]
        kv.blocks += new_blocks
        plan.new_blocks += [(kv.slot, block) for block in new_blocks]
        kv.capacity = length * size
        for group, held in zip(self.windows, kv.windows, strict=True):
            group.grow(plan, kv.slot, held, length)
        if self.states and kv.states and self._prefix_caching:
            self.states.order_rolling(plan, kv.slot, kv.states, end)
            kv.capacity = min(kv.capacity, kv.states.next_boundary - 1)
        return True

    def can_grow(self, num_sequences: int, num_tokens: int) -> bool:
        """Whether that many sequences can each grow by `num_tokens`, with a block to spare."""
        num_blocks = num_sequences * (num_tokens // self._block_size + 2)
        return all(pool.num_available >= num_blocks for pool in self._kv_pools)

    def publish_chunk(
        self, plan: StepPlan, sequence: Sequence[Owner], kv: Allocation, end: int
    ) -> None:
        """Adds to the prefix cache what the plan's prefill row, which ends at `end`, computes.

        Tokens count as computed once they are scheduled: the shards run rows in plan order.
        """
        self._publish_blocks(sequence, kv, end)
        if self.states and end in kv.resume_points:
            block_hash = sequence.block_hashes[end // self._block_size - 1]
            self.states.snapshot_prompt(plan, kv.slot, end, block_hash)

    def free(self, sequence: Sequence[Owner], kv: Allocation, num_computed: int) -> None:
        """Publishes the first `num_computed` tokens, and drops every reference of `kv`."""
        self._publish(sequence, kv, num_computed)
        self.pool.release(kv.blocks)
        for group, held in zip(self.windows, kv.windows, strict=True):
            group.pool.release(held.blocks)
        if self.states and kv.states:
            self.states.free(kv.states)
        self._keep_next_turn(sequence, kv)

    def publish_interrupted(self, sequence: Sequence[Owner], kv: Allocation, end: int) -> None:
        """Keeps the state of a prefill that is about to be freed at `end`, for a retry to hit."""
        num_blocks, rest = divmod(end, self._block_size)
        if self.states and kv.states and self._prefix_caching and num_blocks and not rest:
            self.states.pool.publish(kv.states.live, sequence.block_hashes[num_blocks - 1])

    def _publish(self, sequence: Sequence[Owner], kv: Allocation, num_computed: int) -> None:
        self._publish_blocks(sequence, kv, num_computed)
        if self.states and kv.states:
            num_blocks = num_computed // self._block_size
            self.states.publish_rolling(kv.states, sequence.block_hashes, num_blocks)

    def _publish_blocks(self, sequence: Sequence[Owner], kv: Allocation, num_computed: int) -> None:
        num_full = num_computed // self._block_size
        if self._prefix_caching and num_full > kv.num_published:
            hashes = self._hasher.hashes(sequence, num_full)
            for index in range(kv.num_published, num_full):
                self.pool.publish(kv.blocks[index], hashes[index])
                for group, held in zip(self.windows, kv.windows, strict=True):
                    group.pool.publish(held.blocks[index - held.first], hashes[index])
            kv.num_published = num_full

    def _keep_next_turn(self, sequence: Sequence[Owner], kv: Allocation) -> None:
        """Marks as just used what the chat's next turn will hit, before the generation prompt.

        Otherwise it would age for as long as the answer takes, and a busy server would evict it.
        A reference would be safer still, but could keep another sequence from running.
        """
        length = (len(sequence.request.prompt) - GENERATION_PROMPT_TOKENS) // self._block_size
        if 0 < length <= kv.num_published:
            for group in self.windows:
                group.touch(sequence.block_hashes, length)
            if self.states:
                self.states.pool.touch([sequence.block_hashes[length - 1]])

    def _resume_points(
        self, sequence: Sequence[Owner], hit: PrefixHit, next_waiting: Sequence[Owner] | None
    ) -> list[int]:
        """The block boundaries in a prompt at which window and state groups prepare for a hit."""
        has_use = self._prefix_caching and (self.windows or self.states)
        if not has_use or sequence.needs_every_token:
            return []
        num_prompt_tokens = len(sequence.request.prompt)
        lengths = [
            hit.num_matched,  # a branch that was taken once is likely to be taken again
            self._common_prefix(sequence, next_waiting) if next_waiting else 0,
            num_prompt_tokens - GENERATION_PROMPT_TOKENS,  # for the chat's next turn
            num_prompt_tokens - 1,  # for the same prompt again, or a longer one
        ]
        if num_prompt_tokens - hit.num_tokens >= DOCUMENT_TOKENS:
            lengths.append(num_prompt_tokens - QUESTION_TOKENS)
        points = {length - length % self._block_size for length in lengths}
        return sorted(point for point in points if point >= max(hit.num_tokens, 1))

    def _common_prefix(self, first: Sequence[Owner], second: Sequence[Owner]) -> int:
        pairs = zip(*map(self._hashes_before_last_token, (first, second)), strict=False)
        return sum(one == other for one, other in pairs) * self._block_size

    def _can_resume(self, hashes: list[bytes], num_blocks: int) -> bool:
        if self.states and self.states.pool.find(hashes[num_blocks - 1]) is None:
            return False
        return all(group.find_hit(hashes, num_blocks) for group in self.windows)

    def _find_snapshot(self, sequence: Sequence[Owner], hit: PrefixHit) -> int | None:
        if not (self.states and hit.blocks):
            return None
        return self.states.pool.find(sequence.block_hashes[len(hit.blocks) - 1])

    def _hashes_before_last_token(self, sequence: Sequence[Owner]) -> list[bytes]:
        """Those of the blocks that can be hit. The last token is computed, for its logits."""
        return self._hasher.hashes(sequence, (len(sequence.tokens) - 1) // self._block_size)

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
