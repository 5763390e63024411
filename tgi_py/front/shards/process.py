"""This host's shard processes. It imports little, so that they can start before all else."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple, Self

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.system.children import python_command, python_environment
from tgi_py.system.devices import serving_gpus

SHARD_MODULE = "tgi_py.shard"
_LONGEST_FOLDER = 90  # a socket's whole path may have about 104 bytes
_PARTING_SECONDS = 3  # for a shard to send its last spans
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Exit(NamedTuple):
    code: int  # negative for a signal
    peak_memory: int


class ShardProcess:
    """It listens on `path` from the outset, so a caller need not wait for it to start."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.exit: Future[Exit] = Future()
        self.exit.set_running_or_notify_cancel()  # so that no waiter can cancel it
        with suppress(FileNotFoundError):
            os.unlink(path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            self._child = subprocess.Popen(
                python_command(SHARD_MODULE, str(listener.fileno())),
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=python_environment(),
                process_group=0,  # Ctrl-C is for the front alone
            )
        threading.Thread(target=self._reap, daemon=True).start()

    def dismiss(self) -> None:
        if self._child.stdin:
            self._child.stdin.close()

    def kill(self) -> None:
        self.dismiss()
        if not self.exit.done():
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _reap(self) -> None:
        _, status, usage = os.wait4(self._child.pid, 0)
        self._child.returncode = code = os.waitstatus_to_exitcode(status)
        self.exit.set_result(Exit(code, usage.ru_maxrss * _RSS_UNIT))


class LocalShards:
    """Starts the shards on entry, and leaves none on exit.

    Linux kills a shard when the thread that started it ends, so use it on one that outlives them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.processes: list[ShardProcess] = []

    def __enter__(self) -> Self:
        self.folder = _private_folder()
        try:
            self._add()  # it imports torch while the GPUs are counted
            count = self._settings.num_shard or len(serving_gpus(self._settings))
            while len(self.processes) < count:
                self._add()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.dismiss()
        try:
            self._wait()
        finally:
            self.kill()
            self._wait()
            shutil.rmtree(self.folder, ignore_errors=True)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def respawn(self) -> None:
        self.processes = [ShardProcess(process.path) for process in self.processes]

    def fresh_rendezvous(self) -> str:
        """A torch.distributed init method that needs no port."""
        path = os.path.join(self.folder, "rendezvous")
        with suppress(FileNotFoundError):
            os.unlink(path)
        return f"file://{path}"

    def _add(self) -> None:
        self.processes.append(ShardProcess(os.path.join(self.folder, str(len(self.processes)))))

    def _wait(self) -> None:
        wait([process.exit for process in self.processes], _PARTING_SECONDS)


def _private_folder() -> str:
    for parent in (None, "/tmp", "/dev/shm"):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="tgi-py-", dir=parent)
            if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
                return folder
            os.rmdir(folder)
    raise Fault(
        "no-temporary-folder",
        "The shards' sockets need a folder, and none of TMPDIR, /tmp and /dev/shm is writable",
        "mount a small writable volume at /tmp",
    )
