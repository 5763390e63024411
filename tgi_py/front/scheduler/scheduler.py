"""The batching policy: continuous batching with chunked prefill and preemption.

A step has one token budget and no separate phases. Every decoding sequence gets a row first,
and prompts share the rest. `queue` has the order of admission.
"""

from bisect import insort_right
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic

from tgi_py.front.scheduler.cache.allocation import PrefixHit
from tgi_py.front.scheduler.cache.manager import CacheManager
from tgi_py.front.scheduler.crash_blame import is_suspect, record_crash
from tgi_py.front.scheduler.images import ImageScheduler
from tgi_py.front.scheduler.prefill_budget import PrefillBudget
from tgi_py.front.scheduler.queue import WaitingQueue, has_aged
from tgi_py.front.scheduler.sequence import Owner, RunningSequence, Sequence
from tgi_py.protocol.media import bidirectional_ranges
from tgi_py.protocol.step import RowResult, StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities

# How long a shard may repeat a decode step before it reports (see `StepPlan`). A report costs the
# front time for each row, so few rows report often. Many still move about 25 times a second.
MULTI_STEP_SECONDS, MULTI_STEP_SECONDS_PER_ROW = 0.035, 0.007
# How far down the queue a step looks for short prompts. Each costs a prefix cache lookup.
OVERTAKER_LOOKAHEAD = 32


@dataclass(slots=True)
class ScheduledStep(Generic[Owner]):
    """A plan for the shards, with what the front needs to read its result."""

    plan: StepPlan
    # For each row of the plan: whose it is, and the most tokens that it can generate.
    rows: list[tuple[RunningSequence[Owner], int]] = field(default_factory=list)
    admitted: list[Sequence[Owner]] = field(default_factory=list)  # one for each of `plan.admits`
    num_tokens: int = 0
    num_prefill_tokens: int = 0
    preempted: int = 0
    num_recomputed_tokens: int = 0  # past the hits: cached, but for a snapshot or a window's blocks


class Scheduler(Generic[Owner]):
    """Decides which sequences run in each step, and for how many tokens.

    It can plan any number of steps ahead of their results, which must be committed in order.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.waiting: WaitingQueue[Owner] = WaitingQueue()
        self._prefill_budget = PrefillBudget()
        self.reset(capabilities)

    def reset(self, capabilities: Capabilities) -> None:
        """Adopts newly loaded shards, whose slots and blocks are all empty. The queue is kept."""
        self.capabilities = capabilities
        self.kv_cache = CacheManager(capabilities)
        self.images = ImageScheduler(capabilities, self.waiting)
        self.running: list[RunningSequence[Owner]] = []  # by priority, then oldest first
        self._prefilling: list[RunningSequence[Owner]] = []  # with prefill left, oldest first
        num_slots = min(capabilities.slots, capabilities.max_step_tokens)
        self._free_slots = list(reversed(range(num_slots)))
        self._freed_since_last_plan: list[int] = []

    def add(self, sequence: Sequence[Owner]) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence[Owner]) -> None:
        """Cancels a sequence, waiting or running. The results of its rows in flight are ignored."""
        if sequence.run:
            self._free(sequence.run)
        else:
            self.waiting.discard(sequence)
            self.images.discard(sequence)

    @property
    def has_pending_changes(self) -> bool:
        """Whether a sequence waits for admission, or has left without the shards being told."""
        return bool(self.waiting or self._freed_since_last_plan)

    def plan(self) -> ScheduledStep[Owner] | None:
        """The next step, or None if there is nothing to tell the shards."""
        step: ScheduledStep[Owner] = ScheduledStep(StepPlan())
        self.kv_cache.begin_plan()
        first, num_displaced = self._first_ready(), 0
        if first and is_suspect(first):
            self._isolate_suspects()
        elif first:
            num_displaced = self._make_room(first)
        self._schedule_decodes(step)
        if self.capabilities.chunked_prefill:
            self._schedule_prefills(step)
        else:
            self._schedule_whole_prompts(step)
        step.preempted += num_displaced  # only now, since `preempted` stops admissions
        if self.capabilities.max_extra_steps and not (step.num_prefill_tokens or self.waiting):
            step.plan.seconds = min(MULTI_STEP_SECONDS_PER_ROW * len(step.rows), MULTI_STEP_SECONDS)
        step.plan.freed_slots, self._freed_since_last_plan = self._freed_since_last_plan, []
        return step if step.rows or step.plan.freed_slots else None

    def commit(
        self, step: ScheduledStep[Owner], result: StepResult
    ) -> list[tuple[Owner, RowResult]]:
        """Applies a step's result. Returns each row that has tokens or ended, with its owner."""
        if step.rows and not step.plan.seconds:  # else the time is not that of one step
            self._prefill_budget.observe(step.num_prefill_tokens, result.seconds)
        if step.admitted:
            self.images.commit(step.plan.admits)
        outputs = []
        for (run, max_new_tokens), row in zip(step.rows, result.rows, strict=True):
            sequence = run.sequence
            if sequence.run is not run:  # it ended or was preempted while the step was in flight
                continue
            if max_new_tokens:
                run.min_in_flight -= 1
                run.max_in_flight -= max_new_tokens
            if row.prompt_logprobs:
                sequence.prompt_logprobs += row.prompt_logprobs
                sequence.prompt_top += row.prompt_top or ()
                sequence.prompt_ranks += row.prompt_ranks or ()
            if row.pooled:
                sequence.pooled += row.pooled
            sequence.tokens += row.tokens
            if row.finish or row.error:
                self._free(run)
            elif not row.tokens:
                continue
            outputs.append((sequence.owner, row))
        return outputs

    def requeue_after_crash(
        self, lost: set[Sequence[Owner]], has_other_cause: bool
    ) -> Sequence[Owner] | None:
        """Queues the running sequences again, except one to blame, which is returned.

        `lost` are those with a row in a step that never ended.
        """
        sequences = [run.sequence for run in self.running]
        in_crash = set(lost)
        for sequence in sequences:
            sequence.run = None
        if encoding := self.images.encoding:  # its image may be what crashed the shard
            self.images.discard(encoding)
            sequences.append(encoding)
            in_crash.add(encoding)
        self.images.requeue()
        survivors, culprit = record_crash(sequences, in_crash, has_other_cause)
        for sequence in reversed(survivors):
            self.waiting.prepend(sequence)
        self.reset(self.capabilities)
        return culprit

    def _first_ready(self) -> Sequence[Owner] | None:
        """The head of the queue, once those there that lack an image have gone to wait for it."""
        while (first := self.waiting.first) and first.request.images and not self._is_barred(first):
            num_cached_tokens = self.kv_cache.longest_prefix_hit(first).num_tokens
            if not self.images.lacks(first, num_cached_tokens):
                break
            self.images.wait_for(first, num_cached_tokens)
        return first

    def _is_barred(self, sequence: Sequence[Owner]) -> bool:
        """Whether starting a sequence would keep a crash suspect from running alone."""
        if self.running and (is_suspect(sequence) or is_suspect(self.running[-1].sequence)):
            return True
        return self.images.has_suspect

    def _isolate_suspects(self) -> None:
        """Preempts every other sequence, so that the crash suspects can run alone at once.

        Waiting for the others to finish instead would hold up the suspects, and the whole queue
        behind them.
        """
        for run in self.running[::-1]:
            if not is_suspect(run.sequence):
                self._preempt(run)

    def _make_room(self, sequence: Sequence[Owner]) -> int:
        """Preempts less urgent sequences until a waiting one fits. Returns how many."""
        num_preempted = 0
        for run in self.running[::-1]:
            victim = run.sequence
            if victim.priority <= sequence.priority or is_suspect(victim):
                break
            if self._fits(sequence, self.kv_cache.longest_prefix_hit(sequence)):
                break
            if not has_aged(victim):
                self._preempt(run)
                num_preempted += 1
        return num_preempted

    def _schedule_decodes(self, step: ScheduledStep[Owner]) -> None:
        """Gives a row to each running sequence whose prefill is all scheduled."""
        if not self.running:
            return
        tokens_per_row = self._decode_tokens_per_row()
        plan_rows, step_rows = step.plan.rows, step.rows
        for run in self.running:  # preemption shortens the list, but only after this entry
            sequence = run.sequence
            length = len(sequence.tokens)
            if run.num_prompt_left or length + run.min_in_flight >= sequence.max_length:
                continue
            max_kv_length = length + run.max_in_flight + tokens_per_row - 1
            has_room = max_kv_length <= run.kv.capacity
            if not (has_room or self._grow(step, run, length - 1, max_kv_length)):
                break
            run.min_in_flight += 1
            run.max_in_flight += tokens_per_row
            plan_rows.append((run.slot, tokens_per_row))
            step_rows.append((run, tokens_per_row))
        step.num_tokens = len(plan_rows) * tokens_per_row

    def _decode_tokens_per_row(self) -> int:
        """One token, plus room for speculative drafts and for repeats of the step.

        The extra room is only ever made of tokens and blocks that no other sequence needs.
        """
        limits, num_running = self.capabilities, len(self.running)
        extra_steps = 0 if self.waiting else limits.max_extra_steps
        num_tokens = min(1 + limits.max_drafts + extra_steps, limits.max_step_tokens // num_running)
        if self._prefilling or not self.kv_cache.can_grow(num_running, num_tokens):
            return 1
        if self.waiting:  # half of the budget is left for prefill
            return max(1, min(num_tokens, limits.max_step_tokens // 2 // num_running))
        return num_tokens

    def _grow(
        self, step: ScheduledStep[Owner], run: RunningSequence[Owner], start: int, end: int
    ) -> bool:
        """Makes room for a row within [start, end), preempting the last of `running` if it must.

        Returns False if `run` itself was preempted.
        """
        end = min(end, run.sequence.max_length)
        while not self.kv_cache.grow(step.plan, run.sequence, run.kv, start, end):
            victim = self.running[-1]
            self._preempt(victim)
            step.preempted += 1
            if victim is run:
                return False
        return True

    def _schedule_prefills(self, step: ScheduledStep[Owner]) -> None:
        """Fills the rest of the step's budget with chunks of prompts, oldest first.

        A prompt that does not end in this step leaves up to half of the budget to those that
        may overtake it. It keeps the other half, so it cannot starve.
        """
        has_decodes = bool(step.rows)
        budget = self.capabilities.max_step_tokens - step.num_tokens
        unscheduled = self._prefilling[::-1]
        while budget > 0:
            run = unscheduled.pop() if unscheduled else self._admit(step, self._first_ready())
            if not run or run.sequence.run is not run:  # an older one has just preempted it
                return
            if has_decodes:
                max_tokens = self._prefill_budget.max_tokens(run.num_scheduled)
                max_tokens = max(max_tokens, self.capabilities.min_prefill_tokens)
                budget = min(budget, max_tokens - step.num_prefill_tokens)
            overtakers = self._overtakers(run) if run.num_prompt_left > budget else []
            shared = min(budget // 2, sum(num_left for _, num_left in overtakers))
            # The older prompt goes first, as only a step's first row may preempt to find room.
            if not (num_tokens := self._schedule_chunk(step, run, budget - shared)):
                return
            if overtakers:
                self._schedule_overtakers(step, overtakers, budget - num_tokens)
                return
            budget -= num_tokens

    def _schedule_whole_prompts(self, step: ScheduledStep[Owner]) -> None:
        """For a model that cannot take a prompt in chunks. Any prompt fits in an empty step."""
        while sequence := self.waiting.first:
            budget = self.capabilities.max_step_tokens - step.num_tokens
            if len(sequence.tokens) > budget or not (run := self._admit(step, sequence)):
                return
            self._schedule_chunk(step, run, budget)

    def _overtakers(self, run: RunningSequence[Owner]) -> list[tuple[Sequence[Owner], int]]:
        """The prompts that are more urgent than `run`, or as urgent and at most half as long.

        Each comes with the tokens that it has left, the most urgent and then the shortest first.
        Prompts of a similar length stay in order: sharing would delay all but the last of them.
        """
        later = self._prefilling[self._prefilling.index(run) + 1 :]
        candidates = [(other.sequence, other.num_prompt_left) for other in later]
        first = self.waiting.first
        for sequence in islice(self.waiting, OVERTAKER_LOOKAHEAD if self._free_slots else 0):
            if first and sequence.priority > first.priority:
                break
            hit = self.kv_cache.longest_prefix_hit(sequence)
            if self._can_admit(sequence, hit):
                candidates.append((sequence, len(sequence.tokens) - hit.num_tokens))

        def order(candidate: tuple[Sequence[Owner], int]) -> tuple[int, int]:
            return candidate[0].priority, candidate[1]

        limit = run.sequence.priority, run.num_prompt_left // 2
        return sorted((each for each in candidates if order(each) <= limit), key=order)

    def _schedule_overtakers(
        self, step: ScheduledStep[Owner], overtakers: list[tuple[Sequence[Owner], int]], budget: int
    ) -> None:
        for sequence, _ in overtakers:
            if budget > 0 and (run := sequence.run or self._admit(step, sequence)):
                budget -= self._schedule_chunk(step, run, budget)

    def _schedule_chunk(
        self, step: ScheduledStep[Owner], run: RunningSequence[Owner], budget: int
    ) -> int:
        """Gives a prompt a row, and returns its tokens: 0 if a window's pool has no room for them.

        The row then waits for the others to free blocks, and preempts only if none of them runs.
        """
        max_chunk = self.kv_cache.max_chunk(run.kv, run.num_scheduled)
        # An admitted sequence always gets a row, so no crash is blamed on one that never ran.
        num_tokens = max(1, min(budget, run.num_prompt_left, max_chunk))
        start, end = run.num_scheduled, run.num_scheduled + num_tokens
        if run.sequence.request.images:
            end = self._chunk_end(run.sequence, start, end)
            num_tokens = end - start
            if step.num_tokens + num_tokens > self.capabilities.max_step_tokens:
                return 0  # in the next step, decode rows leave it room
        if not self.kv_cache.grow(step.plan, run.sequence, run.kv, start, end) and (
            step.rows or not self._grow(step, run, start, end)
        ):
            return 0
        run.num_scheduled = end
        run.num_prompt_left -= num_tokens
        if not run.num_prompt_left:  # only the last chunk samples a token
            run.min_in_flight = run.max_in_flight = 1
            self._prefilling.remove(run)
            self.images.release(run.sequence)
        step.plan.rows.append((run.slot, num_tokens))
        step.rows.append((run, run.max_in_flight))
        step.num_tokens += num_tokens
        step.num_prefill_tokens += num_tokens
        self.kv_cache.publish_chunk(step.plan, run.sequence, run.kv, end)
        return num_tokens

    def _chunk_end(self, sequence: Sequence[Owner], start: int, end: int) -> int:
        """Moves a chunk's end out of any tokens that attend to each other: back, if it can."""
        attention, prompt_length = self.capabilities.span_attention, len(sequence.request.prompt)
        for unsplit in bidirectional_ranges(attention, sequence.image_spans, prompt_length):
            if unsplit.start < end < unsplit.stop:
                return unsplit.start if unsplit.start > start else unsplit.stop
        return end

    def _fits(self, sequence: Sequence[Owner], hit: PrefixHit) -> bool:
        return bool(self._free_slots) and self.kv_cache.can_admit(sequence, hit, len(self.running))

    def _can_admit(self, sequence: Sequence[Owner], hit: PrefixHit) -> bool:
        """Whether a waiting sequence may start now.

        It waits while a prompt in progress has yet to compute a block that both have, so that
        requests that arrive together compute their common prefix once.
        """
        if self._is_barred(sequence) or self.images.lacks(sequence, hit.num_tokens):
            return False
        in_progress = (run.sequence for run in self._prefilling)
        return self._fits(sequence, hit) and not self.kv_cache.would_repeat(
            sequence, hit, in_progress
        )

    def _admit(
        self, step: ScheduledStep[Owner], sequence: Sequence[Owner] | None
    ) -> RunningSequence[Owner] | None:
        """Gives a waiting sequence a slot and KV for the tokens that it has, if it can."""
        if not sequence or not self._free_slots or step.preempted:
            return None
        hit = self.kv_cache.longest_prefix_hit(sequence)
        if not self._can_admit(sequence, hit):
            return None

        self.waiting.take(sequence)
        slot, next_waiting = self._free_slots.pop(), self.waiting.first
        sequence.run = run = RunningSequence(
            sequence,
            slot,
            self.kv_cache.admit(step.plan, slot, sequence, hit, next_waiting),
            num_scheduled=hit.num_tokens,
            num_prompt_left=len(sequence.tokens) - hit.num_tokens,
        )
        insort_right(self.running, run, key=lambda other: other.sequence.priority)
        self._prefilling.append(run)
        if sequence.request.images:
            self.images.admit(sequence, hit.num_tokens)
        step.admitted.append(sequence)
        step.num_recomputed_tokens += hit.num_matched - hit.num_tokens
        return run

    def _preempt(self, run: RunningSequence[Owner]) -> None:
        self._free(run)
        self.waiting.prepend(run.sequence)

    def _free(self, run: RunningSequence[Owner]) -> None:
        """Frees a slot and its KV at once. Plans run in order, so the next one may reuse them."""
        sequence = run.sequence
        num_computed = len(sequence.tokens) - 1  # the newest token has no KV yet
        if run.num_prompt_left:
            num_computed = run.num_scheduled
            self._prefilling.remove(run)
            self.images.release(sequence)
            self.kv_cache.publish_interrupted(sequence, run.kv, num_computed)
        self.kv_cache.free(sequence, run.kv, num_computed)
        self.running.remove(run)
        self._free_slots.append(run.slot)
        self._freed_since_last_plan.append(run.slot)
        sequence.run = None
