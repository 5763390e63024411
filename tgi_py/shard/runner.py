"""Rank 0's step: choose the rows, run them, sample, and answer the plan."""

import time
from dataclasses import dataclass

from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.kernels.runtime import Event
from tgi_py.protocol.step import RowResult, StepPlan, StepResult
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import RequestState
from tgi_py.shard.sampling.grammars import GrammarCompiler
from tgi_py.shard.sampling.logprobs import Scores
from tgi_py.shard.sampling.sampler import Running, Sampler, Samples
from tgi_py.shard.speculation.ngram import MAX_DRAFTING_TOKENS, worthwhile_chance
from tgi_py.shard.tensor_parallel import TensorParallelGroup
from tgi_py.shard.transfer import upload


@dataclass(frozen=True, slots=True)
class _Launched:
    """A step whose results may still be on the device."""

    plan_rows: int
    running: list[Running]
    samples: Samples | None
    prompt_scores: dict[int, list[Scores]]  # by row of the plan
    drafting: bool
    event: Event | None
    started: float


class Runner:
    def __init__(
        self,
        model_runner: ModelRunner,
        sampler: Sampler,
        grammars: GrammarCompiler,
        group: TensorParallelGroup,
        max_drafts: int,
    ) -> None:
        self._model_runner = model_runner
        self._sampler = sampler
        self._grammars = grammars
        self._group = group
        self._max_drafts = max_drafts
        self._slots: dict[int, RequestState] = {}
        self._launched: _Launched | None = None
        self._last_finished = 0.0

    def step(self, plan: StepPlan) -> list[StepResult]:
        started = time.perf_counter()
        for slot in plan.freed_slots:
            self._slots.pop(slot, None)
        for admit in plan.admits:
            generated = admit.tokens[admit.prompt_length :]
            matcher = self._grammars.matcher(admit.grammar, generated) if admit.grammar else None
            self._slots[admit.slot] = RequestState(admit, matcher)
        self._model_runner.apply(plan)

        wanted = [(self._slots[slot], most) for slot, most in plan.rows]
        least_chance = self._least_chance(wanted)
        results = self.flush() if self._must_wait(wanted, least_chance) else []
        launched = self._launch(wanted, least_chance, started)
        results += self.flush()
        if launched.event:
            self._launched = launched
            return results
        return [*results, self._repeat(plan, wanted, self._finish(launched))]

    def ready(self) -> bool:
        return not (self._launched and self._launched.event) or self._launched.event.query()

    def flush(self) -> list[StepResult]:
        launched, self._launched = self._launched, None
        return [self._finish(launched)] if launched else []

    def _repeat(
        self, plan: StepPlan, rows: list[tuple[RequestState, int]], result: StepResult
    ) -> StepResult:
        """Adds further steps to a result, for as long as the plan allows."""
        while rows and result.seconds < plan.seconds:
            pairs = zip(rows, result.rows, strict=True)
            wanted = [(slot, most - len(row.tokens)) for (slot, most), row in pairs]
            if any(slot.halted or most <= self._max_drafts for slot, most in wanted):
                break
            launched = self._launch(wanted, self._least_chance(wanted), self._last_finished)
            later = self._finish(launched)
            for row, more in zip(result.rows, later.rows, strict=True):
                row.extend(more)
            result.seconds += later.seconds
            result.num_draft_tokens += later.num_draft_tokens
        return result

    def _least_chance(self, wanted: list[tuple[RequestState, int]]) -> float | None:
        """What a draft needs in order to be run in this step. None: the step is too busy."""
        tokens = sum(min(most, slot.length - slot.computed) for slot, most in wanted)
        if not self._max_drafts or tokens > MAX_DRAFTING_TOKENS:
            return None
        return worthwhile_chance(tokens, self._model_runner.ops.runtime.policy.ridge_tokens)

    def _must_wait(
        self, wanted: list[tuple[RequestState, int]], least_chance: float | None
    ) -> bool:
        """Whether this step needs the last one's tokens on the host."""
        if not self._launched:
            return False
        if any(entry.row.drafts for entry in self._launched.running):
            return True
        return any(
            slot.needs_last_token
            or (least_chance is not None and slot.drafter.propose(most - 1, least_chance))
            for slot, most in wanted
            if slot.length > len(slot.tokens)
        )

    def _launch(
        self, wanted: list[tuple[RequestState, int]], least_chance: float | None, started: float
    ) -> _Launched:
        model_runner = self._model_runner
        advanced = [
            (slot, row, answers)
            for answers, (slot, most) in enumerate(wanted)
            if (row := slot.advance(most, least_chance, self._max_drafts))
        ]
        advanced.sort(key=lambda entry: entry[1].count > SHORT_ROW)
        running: list[Running] = []
        sampling_params: list[tuple[float, ...]] = []
        penalty_start: list[int] = []
        tokens = 0
        for slot, row, answers in advanced:
            running.append(Running(slot, row, answers, tokens, len(sampling_params)))
            tokens += row.count
            after = row.start + row.count + 1
            sampling_params += map(slot.sampling_params, range(after - row.outputs, after))
            penalty_start += [slot.penalty_start] * row.outputs

        rows = self._group.share_rows([entry.row for entry in running], len(wanted))
        samples = None
        if rows and (count := model_runner.run(rows, sampling_params, penalty_start)):
            samples = self._sampler.sample(running, count)
            self._group.share_tokens(model_runner.views(count).tokens)
            model_runner.feed(count)
        prompt_scores = {
            entry.answers: self._score_prompt(entry)
            for entry in running
            if entry.slot.admit.logprob_options.prompt_logprobs
        }
        drafting = bool(self._max_drafts) and len(running) <= MAX_DRAFTING_TOKENS
        event = model_runner.ops.runtime.record_event()
        return _Launched(len(wanted), running, samples, prompt_scores, drafting, event, started)

    def _score_prompt(self, entry: Running) -> list[Scores]:
        """In slices, since a whole chunk's logits could take gigabytes."""
        model_runner, row, admit = self._model_runner, entry.row, entry.slot.admit
        end = min(row.start + row.count, admit.prompt_length - 1)
        scores = []
        for start in range(row.start, end, len(model_runner.logits)):
            count = min(end - start, len(model_runner.logits))
            logits = model_runner.score(entry.first_token + start - row.start, count, row.adapter)
            following = upload(model_runner.ops, admit.tokens[start + 1 : start + 1 + count])
            scores.append(
                Scores.of(
                    model_runner.ops, logits.log_softmax(-1), following, admit.logprob_options.top_n
                )
            )
        return scores

    def _finish(self, launched: _Launched) -> StepResult:
        if launched.event:
            launched.event.synchronize()
        samples = launched.samples
        tokens, logprobs = samples.read() if samples else ([], [])
        results = [RowResult()] * launched.plan_rows
        for entry in launched.running:
            slot, outputs = entry.slot, entry.outputs
            mine = slice(outputs.start, outputs.stop)
            result = results[entry.answers] = slot.commit(entry.row, tokens[mine], logprobs[mine])
            top_n = slot.admit.logprob_options.top_n
            if top_n and samples and result.tokens:
                result.top = [samples.top(o, top_n) for o in outputs[: len(result.tokens)]]
            if slices := launched.prompt_scores.get(entry.answers):
                result.prompt_logprobs = [p for scores in slices for p in scores.chosen.tolist()]
                if top_n:
                    result.prompt_top = [
                        s.top(i, top_n) for s in slices for i in range(len(s.chosen))
                    ]
            if result.tokens and launched.drafting:
                slot.drafter.observe(slot.tokens)
            else:
                slot.drafter.forget()
        began, self._last_finished = max(launched.started, self._last_finished), time.perf_counter()
        drafted = sum(len(entry.row.drafts) for entry in launched.running)
        return StepResult(
            rows=results, seconds=self._last_finished - began, num_draft_tokens=drafted
        )


class Follower:
    """The other ranks' step: they run the rows that rank 0 chose, and never read a result."""

    def __init__(self, model_runner: ModelRunner, group: TensorParallelGroup) -> None:
        self._model_runner = model_runner
        self._group = group

    def step(self, plan: StepPlan) -> list[StepResult]:
        self._model_runner.apply(plan)
        rows = self._group.share_rows([], len(plan.rows))
        if rows and (count := self._model_runner.run(rows)):
            self._group.share_tokens(self._model_runner.views(count).tokens)
            self._model_runner.feed(count)
        return [StepResult(rows=[])]

    def ready(self) -> bool:
        return True

    def flush(self) -> list[StepResult]:
        return []
