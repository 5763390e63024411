"""A shard process. `engine.launch` starts it, with a listening socket as its argument."""

import asyncio
import ctypes
import faulthandler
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
from tgi_py.telemetry import tracing

_PR_SET_PDEATHSIG = 1
# The longest that Python code of a control call can keep the GIL from a step.
_SWITCH_SECONDS = 0.0005


def serve(make_worker: Callable[[], Worker]) -> None:
    """Computes on this thread and talks on another, until the parent closes stdin or dies."""
    if sys.platform == "linux":  # this reaches even a shard that hangs with the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # systemd signals every process at once, and the front needs its shards in order to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable(all_threads=False)
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=_leave_with_parent).start()

    loop = uvloop.new_event_loop()
    compute = WorkerThread(loop)
    talk = _talk(compute, socket.socket(fileno=int(sys.argv[1])))
    talker = threading.Thread(target=loop.run_until_complete, args=(talk,), name="grpc")
    talker.start()
    compute.run(make_worker)
    talker.join()  # the front has yet to hear what went wrong


async def _talk(compute: WorkerThread, listener: socket.socket) -> None:
    server = Server([ShardService(compute)])
    await server.start(sock=listener)
    await asyncio.Event().wait()


def _leave_with_parent() -> None:
    try:
        os.read(sys.stdin.fileno(), 1)
        tracing.shutdown()
    finally:
        os._exit(0)  # unloading torch takes a second, and saves nothing


def _model_worker() -> Worker:
    from tgi_py.shard.worker import ModelWorker

    return ModelWorker()


if __name__ == "__main__":
    serve(_model_worker)
