"""The thread that owns the model: it loads it, then runs plans for ever."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from tgi_py.errors import Fault
from tgi_py.protocol.grpc_errors import as_fault
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress, Worker
from tgi_py.system.network import interface_towards
from tgi_py.telemetry import logs, tracing

_GLANCE_SECONDS = 0.0002  # between looks at a device that is still busy

Event = LoadProgress | Capabilities | StepResult | Fault


class WorkerThread:
    """A step crosses threads twice: its plan on the way in, and its result on the way out."""

    worker: Worker

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loads: SimpleQueue[tuple[LoadRequest, str]] = SimpleQueue()  # with a traceparent
        self._plans: SimpleQueue[StepPlan] = SimpleQueue()
        self._repeating: deque[StepPlan] = deque(maxlen=2)  # as many as the front sends ahead
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = loop
        self._phase = "starting"

    def submit(self, plan: StepPlan) -> None:
        """A plan with news stops those before it from repeating."""
        while self._repeating and (plan.freed_slots or plan.admits):
            self._repeating.pop().seconds = 0
        if plan.seconds:
            self._repeating.append(plan)
        self._plans.put(plan)

    async def next_event(self) -> LoadProgress | Capabilities | StepResult:
        """Raises the `Fault` that ended `run`."""
        event = await self._events.get()
        if isinstance(event, Fault):
            raise event
        return event

    def run(self, make_worker: Callable[[], Worker]) -> None:
        """Returns only on a failure."""
        try:
            self.worker = make_worker()
            load, traceparent = self.loads.get()
            logs.configure(load.settings, f"shard {load.rank}")
            tracing.configure(load.settings, f"shard {load.rank}")
            if load.world_size > 1:
                _choose_interface(load)
            with tracing.span("load", {"shard.rank": load.rank}, parent=traceparent):
                self._emit(self.worker.load(load, self._report))
            self._phase = "running a step"
            self._run_plans(answers=load.rank == 0)
        except Exception as error:
            self._emit(as_fault(error, self._phase))

    def _run_plans(self, answers: bool) -> None:
        owed = 0
        while True:
            plan = self._plan_while_busy() if owed else self._plans.get()
            results = self.worker.flush() if plan is None else self.worker.step(plan)
            owed += (plan is not None) - len(results)
            for result in results if answers else ():
                self._emit(result)

    def _plan_while_busy(self) -> StepPlan | None:
        """A plan that comes before the device is done keeps it fed; a flush would idle it."""
        while not (self._plans.empty() and self.worker.ready()):
            with suppress(Empty):
                return self._plans.get(timeout=_GLANCE_SECONDS)
        return None

    def _report(self, progress: LoadProgress) -> None:
        self._phase = progress.phase
        self._emit(progress)

    def _emit(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _choose_interface(load: LoadRequest) -> None:
    """Left alone, gloo goes by the host's name, which often stands for the wrong address."""
    alone = load.local_size == load.world_size
    if name := interface_towards("127.0.0.1" if alone else load.settings.master_addr):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
