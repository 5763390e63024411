"""The engine's core loop: it sends the scheduler's plans to the shards, and commits the results."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn

from tgi_py.errors import RequestError
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.image_loop import ImageLoop
from tgi_py.front.engine.step_metrics import StepMetrics
from tgi_py.front.scheduler.scheduler import ScheduledStep, Scheduler
from tgi_py.front.shards.group import ShardGroup
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.packing import pack, unpack_result
from tgi_py.protocol.step import StepResult
from tgi_py.protocol.worker import Capabilities
from tgi_py.system.tasks import run_with_watchdogs
from tgi_py.telemetry.metrics import Metrics

PIPELINE_DEPTH = 2  # steps in flight: the shards have the next plan while they run one


@dataclass(slots=True)
class _StepInFlight:
    """A step that was sent to the shards, and whose result has not come."""

    step: ScheduledStep[Generation]
    sent_at: float
    done_callbacks: list[Callable[[], None]] = field(default_factory=list)


class StepLoop:
    """Keeps the shards' pipeline of steps full, and delivers each result to its generations.

    It only moves messages: what runs in a step is the `Scheduler`'s decision.
    """

    def __init__(self, capabilities: Capabilities, metrics: Metrics) -> None:
        self.num_finished = 0  # generations that ran to their end
        self._scheduler: Scheduler[Generation] = Scheduler(capabilities)
        self._metrics = StepMetrics(metrics, self._scheduler)
        self._in_flight: deque[_StepInFlight] = deque()
        self._wake_sender, self._wake_receiver = asyncio.Event(), asyncio.Event()
        self._image_loop = ImageLoop(metrics, on_ready=self._wake_sender.set)

    @property
    def capabilities(self) -> Capabilities:
        return self._scheduler.capabilities

    def add(self, generation: Generation) -> None:
        self._scheduler.add(generation.sequence)
        self._wake_sender.set()

    def retire(self, generation: Generation) -> None:
        """Removes a generation that has ended, whether it finished, failed or was cancelled."""
        self._scheduler.remove(generation.sequence)
        self._wake_sender.set()
        if generation.request.images:
            self._image_loop.wake()
        if generation.finish:
            self.num_finished += 1
            self._metrics.record_finished(generation)

    def after_steps_in_flight(self, callback: Callable[[], None]) -> None:
        """Calls back once the shards are done with every plan sent so far."""
        if self._in_flight:
            self._in_flight[-1].done_callbacks.append(callback)
        else:
            callback()

    async def run(self, shards: ShardGroup) -> NoReturn:
        """Runs steps until the shards fail, and raises their `Fault`."""
        encoding = self._image_loop.run(self._scheduler.images, shards.clients[0])
        await run_with_watchdogs(self._send_plans(shards), self._receive_results(shards), encoding)

    def handle_crash(self, has_other_cause: bool) -> bool:
        """Queues the running requests again, and fails one that is to blame.

        Returns whether any request was in the crash, even one that has since been cancelled.
        """
        lost_steps, self._in_flight = self._in_flight, deque()
        lost = {run.sequence for each in lost_steps for run, _ in each.step.rows}
        had_work = bool(lost or self._scheduler.images.encoding)
        culprit = self._scheduler.requeue_after_crash(lost, has_other_cause)
        if culprit:
            culprit.owner.end(RequestError("this request crashed the model, even when run alone"))
        for in_flight in lost_steps:
            self._metrics.record_lost_step(in_flight.step)
            for callback in in_flight.done_callbacks:
                callback()
        return had_work

    def reset(self, capabilities: Capabilities) -> None:
        """Adopts the limits of restarted shards."""
        self._scheduler.reset(capabilities)

    async def _send_plans(self, shards: ShardGroup) -> NoReturn:
        while True:
            self._wake_sender.clear()
            while self._can_send() and (step := self._plan()):
                await shards.send(pb.Plan(packed=pack(step.plan)))
                self._wake_receiver.set()
            if len(self._scheduler.images):
                self._image_loop.wake()
            await self._wake_sender.wait()

    async def _receive_results(self, shards: ShardGroup) -> NoReturn:
        limits = self.capabilities
        max_seconds_per_token = limits.weight_bytes / limits.min_weight_bytes_per_second
        while True:
            while not self._in_flight:
                self._wake_receiver.clear()
                await self._wake_receiver.wait()
            num_tokens = sum(in_flight.step.num_tokens for in_flight in self._in_flight)
            message = await shards.receive(extra_seconds=num_tokens * max_seconds_per_token)
            # The sender is woken before the streams, so the next plan leaves before their text.
            self._wake_sender.set()
            self._commit(unpack_result(message.packed))

    def _can_send(self) -> bool:
        """Whether the pipeline has room for another plan.

        A CPU shard repeats its decode step until a new plan arrives, so an admission or a
        cancellation is sent at once, even when the pipeline is full.
        """
        in_flight = self._in_flight
        if len(in_flight) == PIPELINE_DEPTH:
            return bool(in_flight[-1].step.plan.seconds) and self._scheduler.has_pending_changes
        return len(in_flight) < PIPELINE_DEPTH

    def _plan(self) -> ScheduledStep[Generation] | None:
        started_at = monotonic()
        if step := self._scheduler.plan():
            now = monotonic()
            self._metrics.record_plan(step, now - started_at)
            for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
                admit.traceparent = sequence.owner.mark_admitted(admit.num_cached_tokens, now)
            self._in_flight.append(_StepInFlight(step, now))
        return step

    def _commit(self, result: StepResult) -> None:
        in_flight, started_at = self._in_flight.popleft(), monotonic()
        outputs = self._scheduler.commit(in_flight.step, result)
        now = monotonic()
        self._metrics.record_tokens(outputs, result.num_draft_tokens, now)
        for generation, row in outputs:
            generation.deliver(row, now)
        for callback in in_flight.done_callbacks:
            callback()
        self._metrics.record_result(
            in_flight.step,
            round_trip_seconds=now - in_flight.sent_at,
            forward_seconds=result.seconds,
            commit_seconds=now - started_at,
            detokenize_seconds=monotonic() - now,
        )
