"""The executor on the CUDA stand-in, under the real scheduler, against the reference.

Each mutation below is a fault that a GPU would show only now and then. It must fail here.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from tests.support.adapters import choose, write_random
from tests.support.cuda import CudaError, FakeCuda
from tests.support.cuda.ops import QuickOps
from tests.support.random_llama import llama, write_model
from tests.support.ranks import sharded
from tests.support.runner import Driver, SchedulerLoop
from tgi_py.front.lora.registry import LoraRegistry
from tgi_py.kernels.triton.lora import Bank
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import CudaRuntime
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams
from tgi_py.shard.model_runner import ModelRunner

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")

CONFIG = llama(64, 128, 1, 4, 2, 256)
FLAGS = {"device": "cpu", "dtype": "float32", "max_batch_size": 6, "max_active_adapters": 2}
FLAGS |= {"admin_key": "lets adapters load"}
# So that drafts are made, and some are accepted.
LOOPING = SamplingParams(logit_bias=((40, 14.0), (41, 13.0)))
# Its masks depend on tokens that the device may not have returned yet.
FILTERED = SamplingParams(logit_bias=((40, 28.0), (41, 14.0)), bad_words=((40, 40, 40),))


def request(first, length, new_tokens, **fields):
    prompt = [1 + (first + 7 * i) % 255 for i in range(length)]
    return Request(prompt=prompt, max_new_tokens=new_tokens, **fields)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CONFIG)


@pytest.fixture(scope="module")
def reference(folder):
    return Driver(folder, kernels="reference", max_batch_total_tokens=1024, **FLAGS)


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    """Two payloads as the front sends them, which the reference holds in slots 0 and 1."""
    root, payloads = tmp_path_factory.mktemp("adapters"), []

    async def load_adapter(slot, payload):
        payloads.append(payload)
        return reference.worker.load_adapter(slot, payload)

    async def acquire():
        shards = SimpleNamespace(load_adapter=load_adapter)
        front = LoraRegistry(reference.load.settings, shards, reference.load.spec)
        await front.start(reference.capabilities)
        for seed in range(2):
            await front.load(str(seed), str(write_random(root / str(seed), CONFIG, seed)))
            assert (await front.acquire(choose(seed))).slot == seed
        await front.close()

    asyncio.run(acquire())
    return payloads


@pytest.fixture(scope="module")
def expect(reference):
    """Checks an answer against the reference's for that request alone."""
    answers = {}

    def check(out, request, adapter_slot=-1):
        if (key := (repr(request), adapter_slot)) not in answers:
            fields = {"sampling": request.sampling, "logprob_options": request.logprob_options}
            [answers[key]] = reference.generate(
                [request.prompt], request.max_new_tokens, adapter_slot=adapter_slot, **fields
            )
        expected = answers[key]
        assert (out.error, out.tokens) == (None, expected.tokens), "differs from the reference"
        for name in ("logprobs", "prompt_logprobs"):
            close = getattr(out, name) == pytest.approx(getattr(expected, name), abs=1e-4)
            assert close, "differs from the reference"
        assert [[i for i, _ in top] for top in out.top] == [
            [i for i, _ in top] for top in expected.top
        ]

    return check


@pytest.fixture
def cuda(adapters):
    with FakeCuda() as cuda:
        yield cuda


def start(cuda, folder):
    """A pool of 9 blocks, prompt chunks of 48 tokens, and graphs for up to 4 of the 6 rows."""
    flags = {"max_batch_total_tokens": 9 * 64, "max_batch_prefill_tokens": 48, "speculate": 3}
    return SchedulerLoop(Driver(folder, ops=QuickOps(cuda, (2, 4)), **FLAGS | flags))


def from_another_thread(cuda, loop, call, *arguments):
    """As the shard's service makes a control call. It must not wait for the step in flight."""

    def attached():
        with cuda.attach():
            call(*arguments)

    steps = cuda.context.default_stream
    assert loop.in_flight and (done := steps.done) < steps.queued
    with ThreadPoolExecutor(1) as thread:
        thread.submit(attached).result()
    assert steps.done == done


def serve_drafts(cuda, loop, expect, adapters):
    requests = [
        request(0, 5, 24, sampling=LOOPING),
        request(1, 20, 16, sampling=SamplingParams(temperature=1, seed=1, repetition_penalty=1.3)),
        request(2, 1, 20, logprob_options=LogprobOptions(top_n=2)),
    ]
    outs = list(map(loop.add, requests))
    loop.finish()
    for out, each in zip(outs, requests, strict=True):
        expect(out, each)


def serve_with_preemption(cuda, loop, expect, adapters):
    """Five sequences that each grow into a second block, in a pool of nine."""
    requests = [request(first, 58, 18) for first in range(3, 7)]
    requests.append(request(7, 58, 18, logprob_options=LogprobOptions(prompt_logprobs=True)))
    outs = list(map(loop.add, requests))
    loop.finish()
    for out, each in zip(outs, requests, strict=True):
        expect(out, each)


def serve_adapters(cuda, loop, expect, adapters):
    """Beside a stream, slot 0 gets one adapter, then another, and is then left empty."""
    worker, stream, short = loop.worker, request(8, 4, 30), request(9, 6, 4)
    streamed = loop.add(stream)
    loop.step()
    for call, arguments, in_reference in (
        (worker.load_adapter, (0, adapters[0]), 0),
        (worker.load_adapter, (0, adapters[1]), 1),
        (worker.evict_adapter, (0,), -1),
    ):
        from_another_thread(cuda, loop, call, *arguments)
        out = loop.add(short, adapter_slot=0)
        while not (out.finish or out.error):
            loop.step()
        loop.step()
        expect(out, short, in_reference)
    loop.finish()
    expect(streamed, stream)


def test_graphs_drafts_preemption_and_adapter_loads_change_no_token(cuda, folder, expect, adapters):
    loop = start(cuda, folder)
    captures, replays = cuda.captures, cuda.replays
    serve_drafts(cuda, loop, expect, adapters)
    assert 0 < loop.driver.num_accepted_drafts < loop.driver.num_draft_tokens
    serve_with_preemption(cuda, loop, expect, adapters)
    assert loop.driver.num_preemptions
    serve_adapters(cuda, loop, expect, adapters)
    out = loop.add(filtered := request(3, 2, 24, sampling=FILTERED))
    loop.finish()
    expect(out, filtered)
    assert out.tokens[:6] == [40, 40, 41] * 2
    assert loop.driver.num_planned_ahead > 50 and cuda.replays - replays > 50
    assert cuda.captures == captures


def test_each_step_with_a_prompt_is_one_replay(cuda, folder, expect, adapters):
    """Beside a stream, with and without adapters, up to the 512 tokens of the prefill budget."""
    flags = {"max_batch_total_tokens": 2048, "max_batch_size": 2, "speculate": 0}
    loop = SchedulerLoop(Driver(folder, ops=QuickOps(cuda, (2,)), **FLAGS | flags))
    loop.worker.load_adapter(0, adapters[0])
    captures, replays = cuda.captures, cuda.replays
    streamed = loop.add(stream := request(8, 4, 20))
    for length, adapter_slot in ((5, -1), (70, 0), (512, -1), (512, 0)):
        out = loop.add(prompted := request(length, length, 2), adapter_slot)
        while not (out.finish or out.error):
            loop.step()
        expect(out, prompted, adapter_slot)
    loop.finish()
    expect(streamed, stream)
    assert cuda.replays - replays == loop.driver.steps == 20 and cuda.captures == captures


def test_two_gpus_gather_logits_within_their_graphs_and_after_them(cuda, folder, expect, adapters):
    """Decode's graphs hold the head's all-gather. After a prompt's graph, it is launched."""
    devices = [(each, partial(QuickOps, each, (2, 4))) for each in (cuda, FakeCuda())]
    with sharded(2, devices):
        loop = start(cuda, folder)
        captures, replays = cuda.captures, cuda.replays
        serve_drafts(cuda, loop, expect, adapters)
        serve_with_preemption(cuda, loop, expect, adapters)
        loop.worker.load_adapter(0, adapters[0])
        out = loop.add(adapted := request(9, 6, 4), adapter_slot=0)
        loop.finish()
        expect(out, adapted, 0)
    assert loop.driver.num_accepted_drafts and loop.driver.num_preemptions
    assert cuda.replays - replays > 30 and cuda.captures == captures
    assert devices[1][0].replays == cuda.replays


def test_tritons_own_kernels_and_their_scratch_buffers_run_on_it(cuda, folder, expect, adapters):
    """Through the production launchers, so it is short: the interpreter is slow."""
    ops = TritonOps(CudaRuntime(cuda.device, 1.0), torch.float32, torch.float32, (2,))
    flags = {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 2, "max_batch_size": 2}
    loop = SchedulerLoop(Driver(folder, ops=ops, **FLAGS | flags))
    replays, plain, adapted = cuda.replays, request(0, 2, 5), request(1, 1, 3)
    first = loop.add(plain)
    loop.step()
    from_another_thread(cuda, loop, loop.worker.load_adapter, 1, adapters[1])
    second = loop.add(adapted, adapter_slot=1)
    loop.finish()
    expect(first, plain)
    expect(second, adapted, 1)
    assert cuda.replays - replays >= 4


def skip_the_event_wait(patch):
    patch.setattr(
        CudaRuntime, "record_event", lambda self: SimpleNamespace(synchronize=lambda: None)
    )


def skip_the_side_streams_sync(patch):
    @contextmanager
    def side_stream(self):
        with torch.cuda.stream(self._side_stream):
            yield

    patch.setattr(CudaRuntime, "side_stream", side_stream)


def reuse_a_staging_buffer(patch):
    """The step's inputs go through one buffer, which the next step writes before the copy."""
    staging, kept = CudaRuntime.staging, cache(CudaRuntime.staging)
    patch.setattr(
        CudaRuntime, "staging", lambda self, size: (kept if size > 512 else staging)(self, size)
    )


def free_a_captured_tensor(patch):
    def capture_reading_a_copy(self, shape):
        norm = self.model.stack.layers[-1].exit_norm
        weight = norm.weight
        object.__setattr__(norm, "weight", weight.clone())
        replay = original(self, shape)
        object.__setattr__(norm, "weight", weight)  # the graph has the freed copy's address
        return replay

    original = ModelRunner._capture
    patch.setattr(ModelRunner, "_capture", capture_reading_a_copy)


def bake_a_host_scalar_into_a_graph(patch):
    """The first row's length is passed by value: right when run eagerly, stale in a graph."""
    run, forward, lengths = ModelRunner.run, ModelRunner._forward, [0]

    def note_length(self, rows, *rest):
        lengths[0] = rows[0].start + rows[0].num_tokens
        return run(self, rows, *rest)

    def pass_length(self, shape):
        self.inputs.batch(shape).row_lengths[:1].fill_(max(lengths[0], shape.short_tokens))
        forward(self, shape)

    patch.setattr(ModelRunner, "run", note_length)
    patch.setattr(ModelRunner, "_forward", pass_length)


def free_an_adapters_weights(patch):
    put = Bank.put

    def put_and_forget(self, slot, parts):
        size = put(self, slot, parts)
        self._held[slot] = []
        return size

    patch.setattr(Bank, "put", put_and_forget)


def keep_the_profiling_graphs(patch):
    """They would replay on the profiling pass's KV pool, which is freed."""
    patch.setattr(ModelRunner, "drop_captures", lambda self: None)


@pytest.mark.parametrize(
    ("mutate", "serve"),
    [
        (skip_the_event_wait, serve_drafts),
        (skip_the_side_streams_sync, serve_adapters),
        (reuse_a_staging_buffer, serve_with_preemption),
        (free_a_captured_tensor, serve_drafts),
        (bake_a_host_scalar_into_a_graph, serve_drafts),
        (free_an_adapters_weights, serve_adapters),
        (keep_the_profiling_graphs, serve_drafts),
    ],
    ids=lambda function: function.__name__,
)
def test_a_mutation_is_caught(cuda, folder, expect, adapters, monkeypatch, mutate, serve):
    mutate(monkeypatch)
    loop = start(cuda, folder)
    with pytest.raises((AssertionError, CudaError), match=r"differs from the ref|illegal memory"):
        serve(cuda, loop, expect, adapters)
