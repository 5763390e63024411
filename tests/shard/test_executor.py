"""Overlapped, padded and multi-step execution must change no token."""

import pytest

from tests.support.overlap import Event, as_a_gpu
from tests.support.runner import Driver
from tgi_py.protocol.request import Grammar, GrammarKind, LogprobOptions, SamplingParams
from tgi_py.protocol.step import Admit, StepPlan
from tgi_py.shard.worker_thread import WorkerThread

PROMPTS = [[5, 80, 81], list(range(10, 50)), [7], [9] * 20]


@pytest.mark.parametrize("speculate", [0, 3])
def test_running_ahead_of_the_tokens_changes_none(driver, tiny_llama, speculate):
    ahead = Driver(tiny_llama, as_a_gpu, device="cpu", dtype="float32", speculate=speculate)
    [unbounded] = driver.generate(PROMPTS[:1], 40)
    each = [
        {"eos_token_ids": (unbounded.tokens[5],)},
        {"sampling": SamplingParams(temperature=1, seed=1, repetition_penalty=1.3)},
        {"grammar": Grammar(GrammarKind.REGEX, "(ab[0-9]){4}")},
        {"sampling": SamplingParams(logit_bias=((40, 14.0), (41, 13.0)))},
    ]
    expected = driver.generate(PROMPTS, 40, each=each, chunk=16)
    assert ahead.generate(PROMPTS, 40, each=each, chunk=16) == expected
    assert bool(ahead.num_draft_tokens) == bool(speculate)


@pytest.mark.parametrize("speculate", [0, 3])
def test_repeated_steps_change_no_token(driver, tiny_llama, speculate):
    repeating = Driver(tiny_llama, device="cpu", dtype="float32", speculate=speculate)
    [unbounded] = driver.generate(PROMPTS[:1], 40)
    each = [
        {"eos_token_ids": (unbounded.tokens[5],)},
        {
            "sampling": SamplingParams(temperature=1, seed=1),
            "logprob_options": LogprobOptions(top_n=2),
        },
        {"grammar": Grammar(GrammarKind.REGEX, "(ab[0-9]){4}")},
        {"sampling": SamplingParams(watermark=True)},
    ]
    expected = driver.generate(PROMPTS, 40, each=each)
    assert repeating.generate(PROMPTS, 40, each=each, repeats=7) == expected
    assert repeating.steps < 15


def test_only_a_plan_that_changes_the_batch_ends_earlier_plans_extra_steps():
    thread, plans = WorkerThread(loop=None), [StepPlan(seconds=1), StepPlan(seconds=1)]
    for plan in plans:
        thread.submit(plan)
    assert [plan.seconds for plan in plans] == [1, 1]
    thread.submit(freeing := StepPlan(freed_slots=[0], seconds=1))
    assert [plan.seconds for plan in (*plans, freeing)] == [0, 0, 1]


@pytest.mark.parametrize(("watermark", "overlapped"), [(False, True), (True, False)])
def test_a_step_waits_for_the_last_only_if_it_needs_its_token(tiny_llama, watermark, overlapped):
    driver = Driver(tiny_llama, as_a_gpu, device="cpu")
    events, waited_at_launch = [], []

    def event():
        waited_at_launch.append(all(earlier.waited for earlier in events))
        events.append(Event())
        return events[-1]

    driver.model.ops.runtime.record_event = event
    admit = Admit(
        slot=0,
        tokens=[5, 6],
        prompt_length=2,
        num_cached_tokens=0,
        max_length=9,
        eos_token_ids=(),
        sampling=SamplingParams(watermark=watermark),
    )
    worker = driver.worker
    assert worker.step(StepPlan(admits=[admit], new_blocks=[(0, 0)], rows=[(0, 2)])) == []
    assert not worker.ready()
    assert len(worker.step(StepPlan(rows=[(0, 1)]))) == 1
    assert waited_at_launch == [True, not overlapped]
    assert len(worker.flush()) == 1
    assert worker.flush() == []
