"""The thread that owns the model: it loads it, then runs plans until the process ends."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from tgi_py.errors import Fault
from tgi_py.protocol.grpc_errors import as_fault
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress, Worker
from tgi_py.shard.images.task import EncodeTask
from tgi_py.system.network import interface_towards
from tgi_py.telemetry import logs, tracing

_POLL_SECONDS = 0.0002  # between checks of a device that is still busy

WorkerEvent = LoadProgress | Capabilities | StepResult | Fault


class WorkerThread:
    """The worker's loop, and the queues that connect it to the gRPC thread.

    The gRPC thread uses `loads`, `submit`, `encode_image` and `next_event`; the worker's own
    thread calls `run`.
    """

    worker: Worker

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loads: SimpleQueue[tuple[LoadRequest, str]] = SimpleQueue()  # with a traceparent
        self._work: SimpleQueue[StepPlan | EncodeTask] = SimpleQueue()
        # The latest plans that allow extra steps: as many as the front keeps in flight.
        self._multi_step_plans: deque[StepPlan] = deque(maxlen=2)
        self._events: asyncio.Queue[WorkerEvent] = asyncio.Queue()
        self._loop = loop
        self._phase = "starting"

    def submit(self, plan: StepPlan) -> None:
        """Queues a plan.

        If it admits or frees a request, the plans before it stop taking extra steps, so that the
        change does not wait for them.
        """
        while self._multi_step_plans and (plan.freed_slots or plan.admits):
            self._multi_step_plans.pop().seconds = 0
        if plan.seconds:
            self._multi_step_plans.append(plan)
        self._work.put(plan)

    async def encode_image(self, image: EncodeImage) -> None:
        """Returns once the image is in the cache. If it is cancelled, no more slices run."""
        task = EncodeTask(self.worker.encode_image(image))
        self._work.put(task)
        await asyncio.wrap_future(task.result)

    async def next_event(self) -> LoadProgress | Capabilities | StepResult:
        """The worker's next message for the front. Raises the `Fault` that ended `run`."""
        event = await self._events.get()
        if isinstance(event, Fault):
            raise event
        return event

    def run(self, make_worker: Callable[[], Worker]) -> None:
        """Loads the model, then runs plans. Returns only on a failure."""
        try:
            self.worker = make_worker()
            load, traceparent = self.loads.get()
            logs.configure(load.settings, f"shard {load.rank}")
            tracing.configure(load.settings, f"shard {load.rank}")
            if load.world_size > 1:
                _choose_gloo_interface(load)
            with tracing.span("load", {"shard.rank": load.rank}, parent=traceparent):
                self._emit(self.worker.load(load, self._report))
            self._phase = "running a step"
            self._run_plans(send_results=load.rank == 0)
        except Exception as error:
            self._emit(as_fault(error, self._phase))

    def _run_plans(self, send_results: bool) -> None:
        """An image queues again after each of its turns, so that it alternates with the plans."""
        num_in_flight, step_seconds = 0, 0.0
        while True:
            work = self._next_work_while_busy() if num_in_flight else self._work.get()
            plan, started_at = work if isinstance(work, StepPlan) else None, perf_counter()
            results = self.worker.flush() if plan is None else self.worker.step(plan)
            num_in_flight += (plan is not None) - len(results)
            for result in results if send_results else ():
                self._emit(result)
            if isinstance(work, EncodeTask) and work.take_turn(step_seconds):
                self._work.put(work)
            step_seconds = perf_counter() - started_at if plan else 0.0
            del work  # an idle shard should not hold an image's pixels

    def _next_work_while_busy(self) -> StepPlan | EncodeTask | None:
        """Waits for work for as long as the device is busy, and returns None once it is done.

        Blocking in `flush` instead would leave the device idle until the next plan is launched.
        """
        while not (self._work.empty() and self.worker.ready()):
            with suppress(Empty):
                return self._work.get(timeout=_POLL_SECONDS)
        return None

    def _report(self, progress: LoadProgress) -> None:
        self._phase = progress.phase
        self._emit(progress)

    def _emit(self, event: WorkerEvent) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _choose_gloo_interface(load: LoadRequest) -> None:
    """By default gloo binds to the host name's address, which other ranks often cannot reach."""
    single_host = load.local_size == load.world_size
    if name := interface_towards("127.0.0.1" if single_host else load.settings.master_addr):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
