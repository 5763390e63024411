"""Recorded steps, and the threads that run them."""

import gc
import threading
import time
import weakref

import psutil
import pytest
import torch

from tgi_py.kernels.batch import BatchShape
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.pool import shared_pool
from tgi_py.kernels.cpu.target import host


def chain(threads, rows, layers=20):
    """A replay of dependent products, with its input and output."""
    torch.manual_seed(0)
    ops = CpuOps(torch.float16, threads)
    matrix = ops.pack((torch.randn(512, 512) / 512**0.5).bfloat16())
    x, y, z = torch.randn(rows, 512), torch.empty(rows, 512), torch.empty(rows, 512)

    def run():
        ops.linear(x, matrix, y)
        for _ in range(layers):
            ops.linear(y, matrix, z)
            ops.add(x, z)
            ops.linear(z, matrix, y)

    return ops.runtime.capture(run), y


@pytest.mark.parametrize("rows", [1, 20])
def test_threads_that_lose_their_cores_change_no_result(rows):
    alone, expected = chain(1, rows)
    alone()
    crowded, out = chain(4 * psutil.cpu_count(), rows)
    for _ in range(100):
        out.zero_()
        crowded()
        assert torch.equal(out, expected)


def test_workers_join_a_step_that_was_slow_to_encode():
    replay, _ = chain(2, 20, layers=2000)
    status = shared_pool(host(), 2)._state.statuses[1]
    time.sleep(0.05)  # so that the worker is asleep
    ticket = status[0].item()
    replay()
    assert status[0].item() > ticket


def test_a_replay_owns_its_tensors():
    ops, x, out = CpuOps(torch.float16, 2), torch.ones(2, 8), torch.zeros(2, 8)
    alive, operands = weakref.ref(x), [x]
    replay = ops.runtime.capture(lambda: ops.add(operands.pop(), out))
    del x
    gc.collect()
    replay()
    assert alive() is not None and out.eq(1).all()
    del replay
    assert alive() is None


def test_all_reduce_takes_its_turn(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x: x.mul_(10))
    ops, x, out = CpuOps(torch.float16, 2), torch.ones(1, 8), torch.zeros(1, 8)

    def run():
        ops.add(x, out)
        ops.all_reduce(out)
        ops.add(x, out, 2)

    replay = ops.runtime.capture(run)
    replay()
    replay()
    assert out.eq(132).all()


def test_ops_run_at_once_after_a_failed_recording():
    ops, x, out = CpuOps(torch.float16, 2), torch.ones(1, 8), torch.zeros(1, 8)
    with pytest.raises(ZeroDivisionError):
        ops.runtime.capture(lambda: (ops.add(x, out), 1 / 0))
    ops.add(x, out, 5)
    assert out.eq(5).all()


def test_python_runs_during_a_replay():
    ops, x, out = CpuOps(torch.float16, 1), torch.ones(1, 1 << 20), torch.zeros(1, 1 << 20)
    replay = ops.runtime.capture(lambda: [ops.add(x, out) for _ in range(2000)])
    thread, progress, seen = threading.Thread(target=replay), out.numpy(), set()
    thread.start()
    while thread.is_alive():
        seen.add(progress[0, 0])
        time.sleep(0.001)
    assert seen - {0, 2000}


def test_idle_workers_sleep():
    chain(3, 1)[0]()
    workers = {t.native_id for t in threading.enumerate() if t.name.startswith("kernels-")}
    assert workers
    deadline = time.monotonic() + 60
    while any(psutil.Process(w).status() != psutil.STATUS_SLEEPING for w in workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_steps_that_differ_in_their_rows_lengths_share_a_capture():
    ops = CpuOps(torch.float16, 2)
    assert ops.runtime.bucket(BatchShape(40, 2, 1, 1, 39, 2)) == ops.runtime.bucket(
        BatchShape(40, 2, 0, 0, 20, 2)
    )
