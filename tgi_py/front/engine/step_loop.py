"""The step coroutine. It only moves messages: the policy is the scheduler's."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn

from tgi_py.errors import RequestError
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.step_metrics import StepMetrics
from tgi_py.front.scheduler.scheduler import ScheduledStep, Scheduler
from tgi_py.front.shards.group import ShardGroup
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.packing import pack, unpack_result
from tgi_py.protocol.step import StepResult
from tgi_py.protocol.worker import Capabilities
from tgi_py.system.tasks import run_with_watchdogs
from tgi_py.telemetry.metrics import Metrics

PIPELINE_DEPTH = 2


@dataclass(slots=True)
class _StepInFlight:
    step: ScheduledStep[Generation]
    sent_at: float
    on_landing: list[Callable[[], None]] = field(default_factory=list)


class StepLoop:
    def __init__(self, capabilities: Capabilities, metrics: Metrics) -> None:
        self.scheduler: Scheduler[Generation] = Scheduler(capabilities)
        self.finished = 0  # generations that ran to their end
        self._meter = StepMetrics(metrics, self.scheduler)
        self._flights: deque[_StepInFlight] = deque()
        self._work, self._sent = asyncio.Event(), asyncio.Event()

    def add(self, generation: Generation) -> None:
        self.scheduler.add(generation.sequence)
        self._work.set()

    def retire(self, generation: Generation) -> None:
        self.scheduler.remove(generation.sequence)
        self._work.set()
        if generation.finish:
            self.finished += 1
            self._meter.finished(generation)

    def when_landed(self, callback: Callable[[], None]) -> None:
        """Calls back once the shards are done with every plan sent so far."""
        if self._flights:
            self._flights[-1].on_landing.append(callback)
        else:
            callback()

    async def drive(self, shards: ShardGroup) -> NoReturn:
        await run_with_watchdogs(self._send(shards), self._receive(shards))

    def crashed(self) -> bool:
        """Queues the running requests again. Returns whether one was to blame, and failed."""
        flights, self._flights = self._flights, deque()
        culprit = self.scheduler.crashed()
        if culprit:
            culprit.owner.end(RequestError("this request crashed the model, even when run alone"))
        for flight in flights:
            self._meter.lost(flight.step)
            for callback in flight.on_landing:
                callback()
        return culprit is not None

    async def _send(self, shards: ShardGroup) -> NoReturn:
        while True:
            self._work.clear()
            while self._has_room() and (step := self._plan()):
                await shards.send(pb.Plan(packed=pack(step.plan)))
                self._sent.set()
            await self._work.wait()

    async def _receive(self, shards: ShardGroup) -> NoReturn:
        limits = self.scheduler.capabilities
        slowest = limits.min_weight_bytes_per_second
        while True:
            while not self._flights:
                self._sent.clear()
                await self._sent.wait()
            tokens = sum(flight.step.tokens for flight in self._flights)
            message = await shards.receive(tokens * limits.weight_bytes / slowest)
            self._work.set()  # first, so that the next plan leaves before the text does
            self._land(unpack_result(message.packed))

    def _has_room(self) -> bool:
        """News goes out at once behind plans that repeat, since it cuts them short."""
        flights = self._flights
        if len(flights) == PIPELINE_DEPTH:
            return bool(flights[-1].step.plan.seconds) and self.scheduler.has_news
        return len(flights) < PIPELINE_DEPTH

    def _plan(self) -> ScheduledStep[Generation] | None:
        began = monotonic()
        if step := self.scheduler.plan():
            now = monotonic()
            self._meter.planned(step, now - began)
            for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
                admit.traceparent = sequence.owner.admitted(admit.num_cached_tokens, now)
            self._flights.append(_StepInFlight(step, now))
        return step

    def _land(self, result: StepResult) -> None:
        flight, began = self._flights.popleft(), monotonic()
        news = self.scheduler.commit(flight.step, result)
        now = monotonic()
        self._meter.tokens(news, result.num_draft_tokens, now)
        for generation, row in news:
            generation.deliver(row, now)
        for callback in flight.on_landing:
            callback()
        self._meter.landed(
            flight.step, now - flight.sent_at, result.seconds, now - began, monotonic() - now
        )
