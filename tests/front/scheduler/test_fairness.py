"""Short prompts overtake long ones, `priority` is honoured, nobody starves, and salts isolate."""

import pytest

from tests.front.scheduler.rig import Rig
from tests.support.fake_shard import continuation
from tgi_py.front.scheduler.queue import MAX_TIMES_OVERTAKEN

ROOMY = {"blocks": 4096, "max_step_tokens": 128}


def admission_order(rig):
    return [sequence.owner for step in rig.steps for sequence in step.admitted]


def tick_until(rig, condition):
    while not condition():
        assert rig.tick()


@pytest.mark.parametrize("num_long", [1, 3])
def test_a_short_prompt_overtakes_long_ones(num_long):
    rig = Rig(**ROOMY)
    for token in range(num_long):
        rig.add([token] * 4000, 1)
    rig.tick()
    short = rig.add([9], 1)
    tick_until(rig, lambda: short.tokens)
    assert rig.prompt_tokens() <= 4 * 128


def test_a_short_prompt_overtakes_one_that_waits_for_a_common_prefix():
    rig, document = Rig(**ROOMY), [1] * 4000
    long = [rig.add([*document, question], 1) for question in (2, 3)]
    short = rig.add([9], 1)
    rig.finish()
    assert admission_order(rig) == [long[0], short, long[1]]
    assert rig.prompt_tokens() == 4001 + 1 + 1


def test_overtakers_compute_a_common_prefix_once():
    rig, system = Rig(**ROOMY), [5] * 256
    rig.add([*system, *[1] * 4000], 1)
    for question in (2, 3):
        rig.add([*system, question], 1)
        rig.add([*[6] * 256, question], 1)
    rig.finish()
    assert rig.prompt_tokens() == 4256 + 256 + 4


def test_prompts_of_one_length_finish_in_order():
    rig = Rig(**ROOMY)
    first, second = (rig.add([token] * 1024, 1) for token in (1, 2))
    tick_until(rig, lambda: first.tokens)
    assert second.sequence.run.num_scheduled <= 128


def test_a_long_prompt_keeps_half_of_the_budget_among_endless_short_ones():
    rig = Rig(**ROOMY)
    long = rig.add([1] * 1280, 1)
    for token in range(2, 2 + 1280 // 64 + 1):
        rig.add([token] * 200, 1)
        rig.tick()
    assert long.ended


def test_the_queue_is_in_order_of_priority_then_arrival():
    rig = Rig(slots=1)
    jobs = [rig.add([1], 2, priority=priority) for priority in (100, 0, -7, 0, 99)]
    rig.finish()
    assert admission_order(rig) == [jobs[index] for index in (2, 1, 3, 4, 0)]


def test_an_urgent_prompt_overtakes_a_shorter_one_in_progress():
    rig = Rig(**ROOMY)
    older = rig.add([1] * 1000, 1)
    rig.tick()
    urgent = rig.add([2] * 2000, 1, priority=-1)
    rig.tick()
    assert urgent.sequence.run and not older.tokens


@pytest.mark.parametrize("limit", [{"slots": 3}, {"blocks": 11}])
def test_an_urgent_request_preempts_the_least_urgent(limit):
    rig = Rig(**limit)
    held = [rig.add([token] * 33, 14, priority=token) for token in (1, 3, 2)]
    rig.tick()
    same = rig.add([4] * 5, 2, priority=3)
    urgent = rig.add([5] * 5, 2)
    tick_until(rig, lambda: urgent.ended)
    assert not any(job.ended for job in [*held, same])
    rig.finish()
    assert [len(job.num_cached_tokens) for job in held] == [1, 2, 1]
    assert held[1].tokens == continuation([3] * 33, 14)


def test_a_request_of_the_same_priority_waits_for_a_slot():
    rig = Rig(slots=1)
    rig.add([1], 20, priority=4)
    rig.tick()
    rig.run([2], priority=4)
    assert not any(step.preempted for step in rig.steps)


def test_when_kv_runs_out_the_least_urgent_is_preempted_not_the_newest():
    rig = Rig(blocks=6)
    older = rig.add([1], 80, priority=1)
    rig.tick()
    newer = rig.run([2], 80)
    assert len(older.num_cached_tokens) > 1 and len(newer.num_cached_tokens) == 1


def test_a_request_ages_past_endless_urgent_ones_and_then_keeps_its_slot():
    rig = Rig(slots=1)
    patient = rig.add([1], 30, priority=10**9)
    for turn in range(500):
        rig.add([2], 1, priority=-turn)
        rig.tick()
        if patient.ended:
            break
    assert patient.tokens == continuation([1], 30)
    assert admission_order(rig).index(patient) >= MAX_TIMES_OVERTAKEN


def test_only_requests_with_the_same_salt_share_a_prefix():
    rig, prompt = Rig(), list(range(40))
    hits = [rig.run(prompt, cache_salt=salt).num_cached_tokens[0] for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 32]
