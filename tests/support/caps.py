"""Runs a server under a cap on memory, so that a failing test cannot take the machine down."""

import threading
from contextlib import contextmanager, suppress

import psutil

from tests.support.server import is_alive, serve, wait_for

MIB = 1 << 20


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return list(filter(is_alive, process.children(recursive=True)))
    return []


def private_bytes(*processes):
    """Resident memory, less that of mapped files."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_info()
            total += usage.rss - getattr(usage, "shared", 0)
    return total


@contextmanager
def serve_capped(model, *flags, max_bytes, **options):
    """As `serve`. If the server's processes together pass `max_bytes`, it is killed and fails."""
    with serve(model, *flags, **options) as server:
        server.front = psutil.Process(server.process.pid)
        done, excess = threading.Event(), []

        def watch():
            while not (excess or done.wait(0.2)):
                if (used := private_bytes(server.front, *descendants(server.front))) > max_bytes:
                    excess.append(used)
                    server.process.kill()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield server
        finally:
            done.set()
            watcher.join()
            assert not excess, f"the server took {excess[0] // MIB} MiB"


def restarts(server):
    return server.metrics()["tgi_shard_restart_count"]


def kill_shard(server, rank=0):
    """Returns once new shards serve."""
    before = restarts(server)
    server.shards()[rank].kill()
    wait_for(lambda: restarts(server) > before and server.healthy())
