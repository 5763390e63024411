"""A real `tgi-py serve` in a subprocess, on a free port of the loopback.

with serve(smollm, "--max-total-tokens", 256) as server:
    server.post("/generate", {"inputs": "Hi"}).json
with serve(smollm, fake=Fake(scripts=[([], [504, 3151])])) as server: ...  # no torch: quick
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from tests.support.fake_shard import VARIABLE

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds; a first start compiles the kernels
_reserved = deque()  # the sockets behind the latest free ports


def free_port():
    """A port that nothing listens on, for a server that sets SO_REUSEADDR.

    It stays bound here, since a server takes seconds to start. Meanwhile the kernel could give a
    port that was let go to another test's server or connection.
    """
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.bind(("127.0.0.1", 0))
    _reserved.append(sock)
    if len(_reserved) > 32:
        _reserved.popleft().close()
    return sock.getsockname()[1]


def wait_for(condition, seconds=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Command:
    """Any `tgi-py` command, with its output in `log`. Leaving a `with` block ends it.

    A variable of `env` that is None is unset. `prefix` is a command that runs it. `module` is
    another entry point, such as `tests.support.compiled_shard`. `stderr` takes the log instead.
    """

    def __init__(self, *words, fake=None, env=None, prefix=(), module="tgi_py", stderr=None):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": path, **(env or {})}
        if fake:
            variables[VARIABLE] = msgspec.json.encode(fake).decode()
            module = "tests.support.fake_shard" if module == "tgi_py" else module
        self._output = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._final_log = None
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", module, *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=stderr or subprocess.STDOUT,
            env={name: str(value) for name, value in variables.items() if value is not None},
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.log)

    @property
    def log(self):
        if self._final_log is not None:
            return self._final_log
        return Path(self._output.name).read_text(errors="replace")

    def shards(self):
        """The live shard processes, as psutil's, in rank order."""
        children = filter(is_alive, psutil.Process(self.process.pid).children())
        return sorted(children, key=lambda child: (child.create_time(), child.pid))  # pids wrap

    def wait(self, seconds=PATIENCE):
        """The exit status."""
        return self.process.wait(seconds)

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(10)
        self.process.kill()
        self.wait()
        self._final_log = self.log
        self._output.close()


class Server(Command):
    """A server that is starting. `serve` also waits until it is ready."""

    def __init__(self, model, *flags, grpc=False, patience=PATIENCE, **options):
        self.patience = patience  # seconds for an answer
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc_port = free_port() if grpc else None
        flags += ("--grpc-port", self.grpc_port) if grpc else ()
        address = ("--hostname", "127.0.0.1", "--port", self.port)
        super().__init__("serve", "--model-id", model, *address, *flags, **options)

    def healthy(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        try:
            return self.get("/health").status == 200
        except OSError:
            return False

    @contextmanager
    def open(self, method, path, body=None, headers=None):
        """The unread response. A body that is not bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, self.patience)
        with closing(connection):
            connection.request(
                method, path, body, {"Content-Type": "application/json", **(headers or {})}
            )
            with connection.getresponse() as response:
                yield response

    def request(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def stream(self, path, body, headers=None):
        """Yields each event's JSON, or "[DONE]". Closing the generator hangs up."""
        with self.open("POST", path, body, headers) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data:"):
                    data = line[5:].strip()
                    yield "[DONE]" if data == b"[DONE]" else json.loads(data)

    def metrics(self):
        """Each sample by its name and labels, as written."""
        lines = (line for line in self.get("/metrics").text.splitlines() if line[0] != "#")
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}

    def num_in_scheduler(self):
        metrics = self.metrics()
        return metrics["tgi_batch_current_size"] + metrics["tgi_queue_size"]

    @contextmanager
    def paused(self):
        """Freezes the shards, so that what is queued meanwhile does not depend on their speed."""
        shards = self.shards()
        for shard in shards:
            shard.suspend()
        try:
            yield
        finally:
            for shard in shards:
                with suppress(psutil.NoSuchProcess):
                    shard.resume()

    def together(self, send, items):
        """`send(item)` for each item. All are queued, in order, before the idle shards run any."""
        futures = []
        with ThreadPoolExecutor(len(items)) as pool, self.paused():
            for item in items:
                futures.append(pool.submit(send, item))
                wait_for(lambda: futures[-1].done() or self.num_in_scheduler() == len(futures))
        return [future.result() for future in futures]


@contextmanager
def serve(model, *flags, **options):
    """Options: `fake` (a `Fake`), `env`, `module`, `grpc=True`."""
    with Server(model, *flags, **options) as server:
        wait_for(server.healthy)
        yield server
