"""One token budget and no phases: streams first, then prompts in their order of arrival."""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic

from tgi_py.front.scheduler.cache.block_pool import BlockPool, chain
from tgi_py.front.scheduler.prefill_budget import PrefillBudget
from tgi_py.front.scheduler.sequence import Owner, RunningSequence, Sequence
from tgi_py.protocol.step import RowResult, StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities

# A sequence that saw this many crashes runs alone, until it has made this many tokens.
SUSPECT_CRASHES = 2
PROBATION_TOKENS = 16
# A stream still moves about 25 times a second.
REPEAT_SECONDS = 0.035


@dataclass(slots=True)
class ScheduledStep(Generic[Owner]):
    """A plan, with what is needed to read its result."""

    plan: StepPlan
    runs: list[tuple[RunningSequence[Owner], int]] = field(
        default_factory=list
    )  # and most new tokens
    admitted: list[Sequence[Owner]] = field(default_factory=list)  # one for each admit
    tokens: int = 0
    prompt_tokens: int = 0
    preempted: int = 0


class Scheduler(Generic[Owner]):
    """Plans steps, any number ahead. Their results are committed in the same order."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.waiting: deque[Sequence[Owner]] = deque()
        self._budget = PrefillBudget()
        self.reset(capabilities)

    def reset(self, capabilities: Capabilities) -> None:
        """Starts afresh on new shards, whose slots and blocks are all empty."""
        self.capabilities = capabilities
        most_idle = capabilities.max_cached_blocks
        if most_idle is None:
            most_idle = capabilities.blocks
        self.pool = BlockPool(capabilities.blocks, most_idle)
        self.running: list[RunningSequence[Owner]] = []  # oldest first
        self._slots = list(reversed(range(min(capabilities.slots, capabilities.max_step_tokens))))
        self._drops: list[int] = []

    def add(self, sequence: Sequence[Owner]) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence[Owner]) -> None:
        """Cancels a sequence wherever it is. Its rows in flight will be ignored."""
        if sequence.run:
            self._vacate(sequence.run)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    @property
    def has_news(self) -> bool:
        """Whether a sequence has come or gone that the shards have not heard of."""
        return bool(self.waiting or self._drops)

    def plan(self) -> ScheduledStep[Owner] | None:
        """The next step, or None if there is nothing to tell the shards."""
        step: ScheduledStep[Owner] = ScheduledStep(StepPlan())
        if self.waiting and _is_suspect(self.waiting[0]):
            self._clear_the_floor()
        self._plan_streams(step)
        self._plan_prompts(step)
        if self.capabilities.max_extra_steps and not (step.prompt_tokens or self.waiting):
            step.plan.seconds = REPEAT_SECONDS
        step.plan.freed_slots, self._drops = self._drops, []
        return step if step.runs or step.plan.freed_slots else None

    def commit(
        self, step: ScheduledStep[Owner], result: StepResult
    ) -> list[tuple[Owner, RowResult]]:
        """Takes in a step's result, and returns the rows that have news for their owners."""
        self._budget.observe(step.prompt_tokens, result.seconds)
        news = []
        for (run, most), row in zip(step.runs, result.rows, strict=True):
            sequence = run.sequence
            if sequence.run is not run:
                continue
            if most:
                run.least_ahead -= 1
                run.most_ahead -= most
            if row.prompt_logprobs:
                sequence.prompt_logprobs += row.prompt_logprobs
                sequence.prompt_top += row.prompt_top or ()
            sequence.tokens += row.tokens
            if row.finish or row.error:
                self._vacate(run)
            elif not row.tokens:
                continue
            news.append((sequence.owner, row))
        return news

    def crashed(self) -> Sequence[Owner] | None:
        """Queues the running sequences again, but returns one that crashed the shards alone."""
        sequences = [run.sequence for run in self.running]
        culprit = sequences.pop() if sequences and _is_suspect(sequences[-1]) else None
        for run in self.running:
            run.sequence.run = None
        for sequence in sequences:
            stuck = len(sequence.tokens) < sequence.cleared_at
            sequence.crashes = sequence.crashes + 1 if stuck else 1
            sequence.cleared_at = len(sequence.tokens) + PROBATION_TOKENS
        self.waiting.extendleft(reversed(sequences))
        self.reset(self.capabilities)
        return culprit

    def _clear_the_floor(self) -> None:
        """Moves whoever is not under suspicion behind those who are, so that all wait little."""
        place = sum(1 for _ in takewhile(_is_suspect, self.waiting))
        for run in self.running[::-1]:
            if not _is_suspect(run.sequence):
                self._vacate(run)
                self.waiting.insert(place, run.sequence)

    def _plan_streams(self, step: ScheduledStep[Owner]) -> None:
        """Gives a row to each run that has only its newest token left."""
        limits, running = self.capabilities, self.running
        if not running:
            return
        size = limits.block_size
        # Drafts and repeats use only tokens and blocks that nobody else wants.
        repeats = 0 if self.waiting else limits.max_extra_steps
        width = min(1 + limits.max_drafts + repeats, limits.max_step_tokens // len(running))
        if running[-1].unplanned or self.pool.available < len(running) * (width // size + 2):
            width = 1
        elif self.waiting:
            width = max(1, min(width, limits.max_step_tokens // 2 // len(running)))
        rows, runs = step.plan.rows, step.runs
        for run in running:  # preemption shortens the list, but only behind this run
            sequence = run.sequence
            length = len(sequence.tokens)
            if run.unplanned or length + run.least_ahead >= sequence.max_length:
                continue
            reach = length + run.most_ahead + width - 1
            if reach > len(run.blocks) * size and not self._make_room(step, run, reach):
                break
            run.least_ahead += 1
            run.most_ahead += width
            rows.append((run.slot, width))
            runs.append((run, width))
        step.tokens = len(rows) * width

    def _make_room(
        self, step: ScheduledStep[Owner], run: RunningSequence[Owner], reach: int
    ) -> bool:
        """Grants blocks for `reach` tokens by preempting the newest runs, at last this one."""
        wanted = self._blocks_for(min(reach, run.sequence.max_length))
        while self.pool.available < wanted - len(run.blocks):
            victim = self.running[-1]
            self._vacate(victim)
            self.waiting.appendleft(victim.sequence)
            step.preempted += 1
            if victim is run:
                return False
        self._grant(step, run, wanted)
        return True

    def _plan_prompts(self, step: ScheduledStep[Owner]) -> None:
        """Fills the rest of the step. Only the newest run is ever left in mid-prompt.

        So by the time a sequence is admitted, all earlier prompts are in the index, and
        requests that arrive together compute their common prefix once.
        """
        streams = bool(step.runs)
        room = self.capabilities.max_step_tokens - step.tokens
        while room > 0:
            run = self.running[-1] if self.running else None
            if not run or not run.unplanned:
                run = None if step.preempted else self._admit(step)
            if not run:
                return
            if streams:
                room = min(room, self._budget.tokens(run.filled) - step.prompt_tokens)
            # A new run always gets a row, so that a crash is never blamed on one that never ran.
            count = max(1, min(room, run.unplanned))
            room -= count
            run.filled += count
            run.unplanned -= count
            run.least_ahead = run.most_ahead = 0 if run.unplanned else 1
            step.plan.rows.append((run.slot, count))
            step.runs.append((run, run.most_ahead))
            step.tokens += count
            step.prompt_tokens += count
            self._publish(run, run.filled)

    def _admit(self, step: ScheduledStep[Owner]) -> RunningSequence[Owner] | None:
        """Gives the first waiting sequence a slot and the blocks for all its tokens."""
        if not self.waiting or not self._slots:
            return None
        sequence, size = self.waiting[0], self.capabilities.block_size
        if self.running and (_is_suspect(sequence) or _is_suspect(self.running[-1].sequence)):
            return None
        length = len(sequence.tokens)
        shared = []
        if self.capabilities.prefix_caching and not sequence.scores_prompt:
            # The last token is always computed, for its logits.
            shared = self.pool.find(self._keys(sequence, (length - 1) // size))
        wanted = self._blocks_for(length)
        # A spare block for each stream keeps the newcomer from being preempted at once.
        needed = wanted - len(shared) + self.pool.count_idle(shared) + len(self.running)
        if needed > self.pool.available:
            return None

        self.waiting.popleft()
        self.pool.share(shared)
        cached = len(shared) * size
        run = RunningSequence(
            sequence, self._slots.pop(), shared, cached, length - cached, len(shared)
        )
        sequence.run = run
        self.running.append(run)
        step.admitted.append(sequence)
        step.plan.admits.append(sequence.admit(run.slot, cached))
        step.plan.new_blocks += [(run.slot, block) for block in shared]
        self._grant(step, run, wanted)
        return run

    def _grant(self, step: ScheduledStep[Owner], run: RunningSequence[Owner], wanted: int) -> None:
        while len(run.blocks) < wanted:
            run.blocks.append(self.pool.take())
            step.plan.new_blocks.append((run.slot, run.blocks[-1]))

    def _vacate(self, run: RunningSequence[Owner]) -> None:
        """Frees a slot and its blocks at once: plans run in order, so reuse is safe."""
        if not run.unplanned:
            self._publish(run, len(run.sequence.tokens) - 1)  # the newest token has no KV yet
        self.pool.release(run.blocks)
        self.running.remove(run)
        self._slots.append(run.slot)
        self._drops.append(run.slot)
        run.sequence.run = None

    def _publish(self, run: RunningSequence[Owner], computed: int) -> None:
        """Indexes the blocks that are full once the plans made so far have run."""
        full = computed // self.capabilities.block_size
        if self.capabilities.prefix_caching and full > run.published:
            keys = self._keys(run.sequence, full)
            for index in range(run.published, full):
                self.pool.publish(run.blocks[index], keys[index])
            run.published = full

    def _keys(self, sequence: Sequence[Owner], count: int) -> list[bytes]:
        keys, size = sequence.keys, self.capabilities.block_size
        for start in range(len(keys) * size, count * size, size):
            previous = keys[-1] if keys else self._root_key(sequence)
            keys.append(chain(previous, sequence.tokens[start : start + size]))
        return keys[:count]

    def _root_key(self, sequence: Sequence[Owner]) -> bytes:
        """Stands for all but the tokens that KV depends on: the adapter and the RoPE table."""
        length, fixed_until = len(sequence.request.prompt), self.capabilities.rope_fixed_until
        stretched = fixed_until is not None and length > fixed_until
        return chain(sequence.adapter_key, [length if stretched else 0])

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.capabilities.block_size)


def _is_suspect(sequence: Sequence[Owner]) -> bool:
    return sequence.crashes >= SUSPECT_CRASHES and len(sequence.tokens) < sequence.cleared_at
