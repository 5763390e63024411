"""Starts and stops this host's shard processes.

This module imports little, so that the shards can start before the rest of the front is imported.
"""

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
_MAX_FOLDER_BYTES = 90  # a socket's whole path may have about 104 bytes
_SHUTDOWN_SECONDS = 3  # for a shard to send its last spans
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Exit(NamedTuple):
    """How a process ended."""

    code: int  # negative for a signal
    peak_memory: int  # resident bytes


class ShardProcess:
    """One shard process, serving gRPC on the Unix socket at `path`.

    The socket listens before the child starts, so a caller can connect without waiting for it.
    """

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

    def request_exit(self) -> None:
        """Closes the shard's standard input, which is its signal to exit."""
        if self._child.stdin:
            self._child.stdin.close()

    def kill(self) -> None:
        self.request_exit()
        if not self.exit.done():
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _reap(self) -> None:
        _, status, usage = os.wait4(self._child.pid, 0)
        self._child.returncode = code = os.waitstatus_to_exitcode(status)
        self.exit.set_result(Exit(code, usage.ru_maxrss * _RSS_UNIT))


class LocalShards:
    """This host's shard processes, as a context manager: started on entry, all gone on exit.

    Linux kills a shard when the thread that started it ends, so use a thread that outlives them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.processes: list[ShardProcess] = []

    def __enter__(self) -> Self:
        self.folder = _private_folder()
        try:
            self._spawn()  # the first shard imports torch while the GPUs are counted
            num_shards = self._settings.num_shard or len(serving_gpus(self._settings))
            while len(self.processes) < num_shards:
                self._spawn()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.request_exit()
        try:
            self._wait_for_exits()
        finally:
            self.kill()
            self._wait_for_exits()
            shutil.rmtree(self.folder, ignore_errors=True)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def respawn(self) -> None:
        """Starts a new process in place of each. The old ones must have been killed.

        The folder is new too: a cleaner may have removed the old one, and anyone can take its name.
        """
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = _private_folder()
        paths = [os.path.join(self.folder, str(index)) for index in range(len(self.processes))]
        self.processes = list(map(ShardProcess, paths))

    def fresh_rendezvous(self) -> str:
        """A torch.distributed init method that needs no port."""
        path = os.path.join(self.folder, "rendezvous")
        with suppress(FileNotFoundError):
            os.unlink(path)
        return f"file://{path}"

    def _spawn(self) -> None:
        self.processes.append(ShardProcess(os.path.join(self.folder, str(len(self.processes)))))

    def _wait_for_exits(self) -> None:
        wait([process.exit for process in self.processes], _SHUTDOWN_SECONDS)


def _private_folder() -> str:
    """A new folder for the sockets, that only this user can enter and whose path is short."""
    for parent in (None, "/tmp", "/dev/shm"):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="tgi-py-", dir=parent)
            if len(os.fsencode(folder)) <= _MAX_FOLDER_BYTES:
                return folder
            os.rmdir(folder)
    raise Fault(
        "no-temporary-folder",
        "The shards' sockets need a folder, and none of TMPDIR, /tmp and /dev/shm is writable",
        "mount a small writable volume at /tmp",
    )
