"""A shard's entry point. `front.shards.process` starts it, passing a listening socket's number."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

import uvloop
from grpclib.server import Server

from tgi_py.protocol.worker import Worker
from tgi_py.shard.service import ShardService
from tgi_py.shard.worker_thread import WorkerThread
from tgi_py.telemetry import logs, tracing

_PR_SET_PDEATHSIG = 1
# The longest that a control call's Python code can hold the GIL while a step waits for it.
_GIL_SWITCH_SECONDS = 0.0005


def serve(make_worker: Callable[[], Worker]) -> None:
    """Runs the worker on this thread and gRPC on another, until the parent closes stdin or dies."""
    if sys.platform == "linux":  # the kernel's signal kills even a shard that hangs holding the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # systemd signals every process at once, and the front needs its shards in order to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable(all_threads=False)
    logs.never_block()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    threading.Thread(target=_exit_when_stdin_closes).start()

    loop = uvloop.new_event_loop()
    worker_thread = WorkerThread(loop)
    serving = _serve_grpc(worker_thread, socket.socket(fileno=int(sys.argv[1])))
    grpc_thread = threading.Thread(target=loop.run_until_complete, args=(serving,), name="grpc")
    grpc_thread.start()
    worker_thread.run(make_worker)
    grpc_thread.join()  # `run` has failed: stay alive, so that gRPC can report why


async def _serve_grpc(worker_thread: WorkerThread, listener: socket.socket) -> None:
    server = Server([ShardService(worker_thread)])
    await server.start(sock=listener)
    await asyncio.Event().wait()


def _exit_when_stdin_closes() -> None:
    try:
        os.read(sys.stdin.fileno(), 1)
        tracing.shutdown()
    finally:
        os._exit(0)  # unloading torch takes a second, and saves nothing


def _model_worker() -> Worker:
    """Imports torch only now, when gRPC is already answering."""
    gc.disable()  # collections find nothing to free here, and take a tenth of the import's time
    from tgi_py.shard.worker import ModelWorker

    gc.freeze()
    gc.enable()
    return ModelWorker()


if __name__ == "__main__":
    serve(_model_worker)
