"""Runs the engine on a thread and an event loop of its own.

So it works from any thread and inside a running loop, and a caller that blocks its own loop holds
up neither the steps nor the heartbeats. Linux kills a shard when the thread that started it ends,
which is why this thread, and not the caller's, starts them.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from tgi_py.errors import Fault
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.engine.engine import Engine
from tgi_py.front.shards.process import LocalShards
from tgi_py.settings import Settings
from tgi_py.system.tasks import cancel_and_wait
from tgi_py.telemetry import tracing

T = TypeVar("T")

log = logging.getLogger(__name__)

EngineJob = Callable[[RequestHandler], Awaitable[T]]


class EngineThread:
    """The thread that runs an engine, and starts loading its model at once.

    Every method may be called from any thread of this process.
    """

    def __init__(self, settings: Settings) -> None:
        self.started: Future[None] = _uncancellable()  # raises what stopped the start
        self.stopped: Future[None] = _uncancellable()  # done once no shard is left
        self._settings = settings
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._handler: asyncio.Future[RequestHandler] = self._loop.create_future()
        self._jobs: set[asyncio.Task[None]] = set()
        self._main = self._loop.create_task(self._serve())

        self._lock = threading.RLock()  # reentrant, since garbage collection may call `stop`
        self._pending: set[Future[Any]] = set()
        self._refusal: BaseException | None = None  # why no job is taken any more
        # A daemon, or Python would wait for it before running the exit hook that stops it.
        self._thread = threading.Thread(target=self._run, name="tgi-py engine", daemon=True)
        self._thread.start()

    def submit(self, job: EngineJob[T]) -> Future[T]:
        """Runs `job` on the engine's loop, once loaded. Cancelling the future cancels the job."""
        if os.getpid() != self._pid:
            raise Fault(
                "llm-forked",
                "This LLM belongs to the process that made it, and cannot be used after a fork",
                "pass it all the prompts at once, use threads, or make an LLM in each process",
            )
        future: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise self._refusal
            self._pending.add(future)
            self._loop.call_soon_threadsafe(self._start_job, job, future)
        future.add_done_callback(self._forget)
        return future

    def stop(self) -> None:
        """Fails the jobs in progress and begins to shut down, without waiting."""
        if os.getpid() == self._pid and self._refuse(_closed()):
            self._call_soon(self._main.cancel)

    def close(self) -> None:
        """As `stop`, and waits until the shards have exited."""
        self.stop()
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self.stopped.result()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_until_complete(self._main)
        except BaseException as error:
            # After `stop` this is the cancellation, or Python's refusal to start a thread at exit.
            log.debug("The engine stopped: %r", error)
            self._refuse(error)
        finally:
            if not self.started.done():
                self.started.set_exception(self._refusal)
            if not self.stopped.done():
                self.stopped.set_result(None)

    async def _serve(self) -> None:
        try:
            tracing.configure(self._settings)
            with LocalShards(self._settings) as shards:
                async with Engine.start(self._settings, shards) as engine:
                    handler = RequestHandler(engine, wait=True, log_level=logging.DEBUG)
                    self._handler.set_result(handler)
                    self.started.set_result(None)
                    try:
                        await engine.wait_closed()
                    finally:
                        await cancel_and_wait(list(self._jobs))
        except Exception as error:
            self._refuse(error)
        finally:
            with suppress(RuntimeError):  # Python starts no thread while it exits
                tracing.flush()
            self.stopped.set_result(None)

    def _start_job(self, job: EngineJob[T], future: Future[T]) -> None:
        task = self._loop.create_task(self._run_job(job, future))
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)
        future.add_done_callback(lambda _: self._call_soon(task.cancel))

    async def _run_job(self, job: EngineJob[T], future: Future[T]) -> None:
        with suppress(InvalidStateError):  # the future was cancelled or refused meanwhile
            try:
                handler = await asyncio.shield(self._handler)
                result = await job(handler)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def _refuse(self, reason: BaseException) -> bool:
        """Fails every job, present and future. False if an earlier reason already did."""
        with self._lock:
            if self._refusal:
                return False
            self._refusal, pending = reason, list(self._pending)
        for future in pending:
            with suppress(InvalidStateError):
                future.set_exception(reason)
        return True

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            self._pending.discard(future)

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)


def _uncancellable() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def _closed() -> Fault:
    return Fault("llm-closed", "This LLM has been closed", "make a new one")
