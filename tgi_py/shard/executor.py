"""Executes step plans: rank 0 chooses each step's rows and samples, and the other ranks follow.

Both kinds of executor leave the forward pass to a `ModelRunner`.
"""

import time
from collections.abc import Sequence

from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.shard.grammars.store import GrammarStore
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.pooling import pool_rows
from tgi_py.shard.request_state import ActiveRow, PlannedRow, RequestState
from tgi_py.shard.results import LaunchedStep
from tgi_py.shard.sampling.prompt_logprobs import prompt_logits, score_prompt_chunk
from tgi_py.shard.sampling.sampler import Sampler
from tgi_py.shard.speculation.speculator import Speculator
from tgi_py.shard.tensor_parallel import TensorParallelGroup


class LeaderExecutor:
    """Rank 0's executor: it keeps each slot's `RequestState`, and overlaps host and device.

    On a GPU it launches a step before it reads the results of the one before, so the device
    never idles. On a CPU a step is done when its launch returns.
    """

    def __init__(
        self,
        model_runner: ModelRunner,
        sampler: Sampler,
        grammars: GrammarStore,
        group: TensorParallelGroup,
        speculator: Speculator,
    ) -> None:
        self._model_runner = model_runner
        self._runtime = model_runner.ops.runtime
        self._sampler = sampler
        self._grammars = grammars
        self._group = group
        self._speculator = speculator
        self._max_drafts = speculator.max_drafts
        self._requests: dict[int, RequestState] = {}  # by slot
        self._in_flight: LaunchedStep | None = None
        self._last_finished_at = 0.0

    def step(self, plan: StepPlan) -> list[StepResult]:
        """Launches a plan, and returns the results that are now known, oldest first."""
        started_at = time.perf_counter()
        for slot in (*plan.freed_slots, *(admit.slot for admit in plan.admits)):
            if request := self._requests.pop(slot, None):
                self._speculator.free(request)
        for admit in plan.admits:
            generated = admit.tokens[admit.prompt_length :]
            matcher = self._grammars.matcher(admit.grammar, generated) if admit.grammar else None
            self._requests[admit.slot] = request = RequestState(admit, matcher)
            self._speculator.admit(request)
        self._speculator.add_blocks(plan.new_blocks)
        self._model_runner.update_tables(plan)

        planned = [(self._requests[slot], max_tokens) for slot, max_tokens in plan.rows]
        results = self.flush() if self._needs_previous_tokens(planned) else []
        launched = self._launch(planned, started_at)
        results += self.flush()
        if launched.event:
            self._in_flight = launched
            return results
        return [*results, self._run_extra_steps(plan, planned, self._finish(launched))]

    def ready(self) -> bool:
        """Whether `flush` would return without waiting for the device."""
        return not (self._in_flight and self._in_flight.event) or self._in_flight.event.query()

    def flush(self) -> list[StepResult]:
        """Waits for the step in flight, if there is one, and returns its result."""
        launched, self._in_flight = self._in_flight, None
        return [self._finish(launched)] if launched else []

    def _run_extra_steps(
        self, plan: StepPlan, planned: list[PlannedRow], result: StepResult
    ) -> StepResult:
        """Multi-step decode: runs the rows again, into the same result, while the plan allows.

        `plan.seconds` is read on every pass, since the gRPC thread zeroes it to end the loop.
        """
        while planned and result.seconds < plan.seconds:
            pairs = zip(planned, result.rows, strict=True)
            remaining = [(request, limit - len(row.tokens)) for (request, limit), row in pairs]
            if any(request.finished or limit <= self._max_drafts for request, limit in remaining):
                break
            extra = self._finish(self._launch(remaining, self._last_finished_at))
            for row, extra_row in zip(result.rows, extra.rows, strict=True):
                row.extend(extra_row)
            result.seconds += extra.seconds
            result.num_draft_tokens += extra.num_draft_tokens
        return result

    def _needs_previous_tokens(self, planned: list[PlannedRow]) -> bool:
        """Whether the host must read the step in flight before it can build this one.

        It must if that step had drafts, since its rows' lengths are then unknown; or if a row's
        grammar, watermark or drafts depend on a token that is still on the device.
        """
        if not self._in_flight:
            return False
        if any(active.row.drafts for active in self._in_flight.rows):
            return True
        return any(
            request.needs_last_token and request.length > len(request.tokens)
            for request, _ in planned
        ) or self._speculator.needs_last_tokens(planned)

    def _launch(self, planned: list[PlannedRow], started_at: float) -> LaunchedStep:
        """Drafts; then queues the forward pass, sampling and prompt logprobs without waiting."""
        model_runner = self._model_runner
        drafts = self._speculator.propose(planned)
        next_rows = [
            (request, row, plan_index)
            for plan_index, (request, max_tokens) in enumerate(planned)
            if (row := request.next_row(max_tokens, drafts.get(request, ())))
        ]
        # The kernels want decode rows before prefill rows.
        next_rows.sort(key=lambda entry: entry[1].num_tokens > SHORT_ROW)
        active_rows: list[ActiveRow] = []
        sampling_params: list[tuple[float, ...]] = []  # by output
        penalty_start: list[int] = []  # by output
        num_tokens = 0
        for request, row, plan_index in next_rows:
            active_rows.append(
                ActiveRow(request, row, plan_index, num_tokens, len(sampling_params))
            )
            num_tokens += row.num_tokens
            end = row.start + row.num_tokens + 1  # an output is for the position after its token
            sampling_params += map(request.sampling_params, range(end - row.num_outputs, end))
            penalty_start += [request.penalty_start] * row.num_outputs

        rows = self._group.broadcast_rows([active.row for active in active_rows], len(planned))
        sampled = None
        if rows and (num_outputs := model_runner.run(rows, sampling_params, penalty_start)):
            sampled = self._sampler.sample(active_rows, num_outputs)
            self._group.broadcast_tokens(model_runner.output_views(num_outputs).tokens)
            model_runner.append_sampled(num_outputs)
        self._speculator.launched(active_rows)
        prompt_logprobs = {
            active.plan_index: score_prompt_chunk(model_runner, active)
            for active in active_rows
            if active.request.admit.logprob_options.prompt_logprobs
        }
        pooled = pool_rows(model_runner, active_rows)
        event = self._runtime.record_event()
        return LaunchedStep(
            len(planned), active_rows, sampled, prompt_logprobs, pooled, event, started_at
        )

    def _finish(self, launched: LaunchedStep) -> StepResult:
        rows, num_draft_tokens = launched.commit()
        for active in launched.rows if self._max_drafts else ():
            num_sampled = len(rows[active.plan_index].tokens)
            self._speculator.observe(active, num_sampled, len(launched.rows))
        # Time spent queued behind the previous step is not this step's.
        started_at = max(launched.started_at, self._last_finished_at)
        self._last_finished_at = time.perf_counter()
        seconds = self._last_finished_at - started_at
        return StepResult(rows=rows, seconds=seconds, num_draft_tokens=num_draft_tokens)


class FollowerExecutor:
    """The executor of every other tensor-parallel rank.

    It runs the rows that rank 0 broadcasts and takes rank 0's tokens, so it never reads a result.
    """

    def __init__(self, model_runner: ModelRunner, group: TensorParallelGroup) -> None:
        self._model_runner = model_runner
        self._group = group
        self._scored_lengths: dict[int, int] = {}  # by slot: the prompt's, or 0 if it is not scored

    def step(self, plan: StepPlan) -> list[StepResult]:
        self._model_runner.update_tables(plan)
        for admit in plan.admits:
            is_scored = admit.logprob_options.prompt_logprobs
            self._scored_lengths[admit.slot] = admit.prompt_length if is_scored else 0
        rows = self._group.broadcast_rows([], len(plan.rows))
        if rows and (num_outputs := self._model_runner.run(rows)):
            self._group.broadcast_tokens(self._model_runner.output_views(num_outputs).tokens)
            self._model_runner.append_sampled(num_outputs)
        if self._model_runner.model.has_head:
            self._compute_prompt_logits(rows)
        return [StepResult(rows=[])]

    def ready(self) -> bool:
        return True

    def flush(self) -> list[StepResult]:
        return []

    def _compute_prompt_logits(self, rows: Sequence[BatchRow]) -> None:
        """This rank's share of the logits that rank 0 gathers for prompt logprobs, in its order."""
        first_token = 0
        for row in rows:
            if length := self._scored_lengths[row.slot]:
                list(prompt_logits(self._model_runner, row, first_token, length))
            first_token += row.num_tokens
