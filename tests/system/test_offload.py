"""Work off the event loop ends with its caller, and slow work makes way for the usual."""

import asyncio
import threading

import pytest

from tgi_py.errors import InvalidRequest, Overloaded
from tgi_py.system import offload as lanes
from tgi_py.system.offload import LARGE_SIZE, checkpoint, keyless, offload


def spin():
    while True:
        checkpoint()


async def test_work_ends_when_its_caller_leaves_and_queued_work_never_starts():
    started, ended, ran = threading.Event(), threading.Event(), []

    def work():
        started.set()
        try:
            spin()
        finally:
            ended.set()

    calls = [offload(each, size=LARGE_SIZE + 1) for each in (work, lambda: ran.append(1))]
    running, queued = map(asyncio.create_task, calls)
    await asyncio.to_thread(started.wait)
    for task in (queued, running):
        task.cancel()
        await asyncio.wait([task])
    await offload(lambda: None, size=LARGE_SIZE + 1)
    assert ended.is_set() and not ran


async def test_work_that_proves_slow_moves_to_the_large_lane_and_has_a_limit_there(monkeypatch):
    monkeypatch.setattr(lanes, "_USUAL_CPU_SECONDS", 0.01)
    monkeypatch.setattr(lanes, "MAX_CPU_SECONDS", 0.02)
    threads = []

    def work():
        threads.append(threading.current_thread().name.rpartition("_")[0])
        spin()

    with pytest.raises(InvalidRequest, match="s to prepare"):
        await offload(work, size=None)
    assert threads == ["offload", "offload-large"]


async def test_keyless_callers_spend_only_their_own_allowance(monkeypatch):
    monkeypatch.setattr(lanes, "_keyless_allowance", lanes._CpuAllowance(0, 1e-9))

    async def without_key():
        keyless.set(True)
        return await offload(lambda: sum(range(1000)), size=1)

    assert await asyncio.create_task(without_key())
    with pytest.raises(Overloaded, match="without a key"):
        await asyncio.create_task(without_key())
    assert await offload(lambda: 1, size=1)
