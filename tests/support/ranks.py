"""Tensor-parallel ranks as threads of this process, each with a real `ModelWorker`.

    with sharded(3):
        driver = Driver(folder, kernels="reference")

Only torch.distributed is replaced. Like NCCL, it needs every rank to make the same calls in the
same order, and on the CUDA stand-in a collective is work that is queued on the stream.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import torch
from msgspec.structs import replace

from tests.support import runner
from tests.support.loading import load_on
from tgi_py.kernels import ops
from tgi_py.shard import tensor_parallel
from tgi_py.shard.worker import ModelWorker

_DEADLOCK_SECONDS = 240
_thread = threading.local()  # has the `rank` that the thread is acting for


class Rank:
    """One rank's end of the collectives. `cuda` is its `FakeCuda`, if it has one."""

    def __init__(self, index, count, queues, cuda):
        self.index, self.cuda = index, cuda
        self._others = [other for other in range(count) if other != index]
        self._queues = queues  # by (sender, receiver, whether the tensors are on a device)

    def call(self, name, *tensors, **options):
        on_device = tensors[0].device.type != "cpu"
        label = name, tensors[-1].shape, tensors[-1].dtype
        work = partial(getattr(self, f"_{name}"), (label, on_device), **options)
        assert all(tensor.is_contiguous() for tensor in tensors), name
        if on_device:
            self.cuda.launch(work, *tensors)
            return
        if name != "broadcast" or self.index:
            self.finish_device_work()  # as a GPU would, while its host waits
        work(*tensors)

    def finish_device_work(self):
        if self.cuda:
            self.cuda.context.synchronize()

    def fail(self, error):
        """Wakes the ranks that wait for this one."""
        for on_device in (False, True):
            self._send((None, on_device), error)

    def _all_reduce(self, call, x, op=None):
        parts = torch.stack(self._exchange(call, x))
        x.copy_(parts.amin(0) if op == torch.distributed.ReduceOp.MIN else parts.sum(0))

    def _all_gather(self, call, out, x):
        assert out.shape == (len(x) * (1 + len(self._others)), *x.shape[1:])
        torch.cat(self._exchange(call, x), out=out)

    def _barrier(self, call, x):
        self._exchange(call, x)

    def _broadcast(self, call, x):
        if self.index:
            x.copy_(self._receive(call, 0))
        else:
            self._send(call, x.clone())

    def _exchange(self, call, x):
        self._send(call, x.clone())
        parts = [self._receive(call, other) for other in self._others]
        return [*parts[: self.index], x, *parts[self.index :]]

    def _send(self, call, value):
        for other in self._others:
            self._queues[self.index, other, call[1]].put((call[0], value))

    def _receive(self, call, sender):
        label, value = self._queues[sender, self.index, call[1]].get(timeout=_DEADLOCK_SECONDS)
        if isinstance(value, BaseException):
            raise value
        assert label == call[0], f"rank {self.index} is in {call[0]}, and rank {sender} in {label}"
        return value


class ShardedWorker(ModelWorker):
    """Rank 0, which passes each call on to the others, as the front does."""

    def __init__(self, count, devices, exits):
        keys = product(range(count), range(count), (False, True))
        self._queues = {key: SimpleQueue() for key in keys}
        cudas = [cuda for cuda, _ in devices] or [None] * count
        self._ranks = [Rank(index, count, self._queues, cudas[index]) for index in range(count)]
        self._make_ops = [make_ops for _, make_ops in devices] or [lambda: None] * count
        self._followers = {rank: ModelWorker() for rank in self._ranks[1:]}
        self._threads = {rank: ThreadPoolExecutor(1) for rank in self._followers}
        self._calls = []
        self.models = [None] * count
        exits.push(self._close)

    def init_runtime(self, model, load, report):
        def start(worker):
            index = _thread.rank.index
            own = replace(load, rank=index, world_size=len(self._ranks))
            self.models[index] = self.models[index] or load_on(own, self._make_ops[index]())
            return ModelWorker.init_runtime(worker, self.models[index], own, report)

        self.models[0] = model
        return self._on_every_rank(start)

    def step(self, plan):
        return self._on_every_rank(lambda worker: ModelWorker.step(worker, plan))

    def load_adapter(self, slot, adapter):
        """On the CUDA stand-in, no step may be in flight."""
        self._wait()
        self._on_followers(lambda worker: worker.load_adapter(slot, adapter))
        sizes = self._wait()
        return max([*sizes, super().load_adapter(slot, adapter)])

    def evict_adapter(self, slot):
        self._on_every_rank(lambda worker: ModelWorker.evict_adapter(worker, slot))

    def _on_every_rank(self, function):
        def run(worker):
            result = function(worker)
            if not _thread.rank.cuda:  # so that a missing collective is an error, not a deadlock
                _thread.rank.call("barrier", torch.empty(0))
            return result

        self._on_followers(run)
        _thread.rank = self._ranks[0]
        return run(self)

    def _on_followers(self, function):
        def run(rank):
            _thread.rank = rank
            try:
                with rank.cuda.attach() if rank.cuda else nullcontext():
                    result = function(self._followers[rank])
                    rank.finish_device_work()
                return result
            except BaseException as error:
                rank.fail(error)
                raise

        self._calls += [thread.submit(run, rank) for rank, thread in self._threads.items()]

    def _wait(self):
        calls, self._calls = self._calls, []
        return [call.result() for call in calls]

    def _close(self, kind, error, traceback):
        """Raises a follower's error, such as a collective that rank 0 never made."""
        if not error:
            self._ranks[0].finish_device_work()
        unanswered = any(not queue.empty() for (_, to, _), queue in self._queues.items() if not to)
        for _ in self._calls:
            self._ranks[0].fail(AssertionError("rank 0 did not make this collective"))
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=bool(error))
        if not error:
            self._wait()
            assert not unanswered, "a follower made a collective that rank 0 did not"


@contextmanager
def sharded(count, devices=()):
    """Within it, each new `Driver` has `count` ranks. It yields a list of their workers.

    On the CUDA stand-in, `devices` has each rank's `FakeCuda` and a function that makes its `Ops`.
    """
    workers = []

    def new_worker():
        workers.append(ShardedWorker(count, devices, exits))
        return workers[-1]

    def load_rank_0(load, _):
        return load_on(replace(load, world_size=count), devices[0][1]() if devices else None)

    dist = SimpleNamespace(
        init_process_group=lambda *arguments, **options: None,
        ReduceOp=torch.distributed.ReduceOp,
        all_reduce=lambda x, op=None: _thread.rank.call("all_reduce", x, op=op),
        broadcast=lambda x, source: _thread.rank.call("broadcast", x),
    )
    with (
        patch.multiple(runner, ModelWorker=new_worker, load_on=load_rank_0),
        patch.multiple(ops, dist=dist, _all_gather=lambda *x: _thread.rank.call("all_gather", *x)),
        patch.object(tensor_parallel, "dist", dist),
        ExitStack() as exits,
    ):
        yield workers
