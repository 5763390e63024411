"""The batching policy, prefix caching and crash blame, one behaviour at a time."""

import pytest
from msgspec.structs import replace

from tests.front.scheduler.rig import Rig
from tests.support.fake_shard import continuation
from tgi_py.front.scheduler.prefill_budget import PrefillBudget


def test_freed_blocks_are_reused_before_untouched_ones():
    rig = Rig(prefix_caching=False)
    for start in range(20):
        rig.run(list(range(start, start + 40)))
    assert {block for step in rig.steps for _, block in step.plan.new_blocks} == {0, 1, 2}


@pytest.mark.parametrize(("max_cached_blocks", "num_hit"), [(None, 64), (2, 32), (0, 0)])
def test_the_shard_sets_the_cap_on_cached_blocks(max_cached_blocks, num_hit):
    rig, prompt = Rig(), list(range(70))
    rig.scheduler.reset(replace(rig.worker.capabilities, max_cached_blocks=max_cached_blocks))
    assert [rig.run(prompt).num_cached_tokens for _ in range(2)] == [[0], [num_hit]]


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(max_step_tokens=100)
    prefix = list(range(256))
    jobs = [rig.add([*prefix, *[own] * 8], 4) for own in range(8)]
    rig.finish()
    assert rig.prompt_tokens() == 256 + 8 * 8
    assert [job.num_cached_tokens for job in jobs] == [[0]] + [[256]] * 7


def test_the_next_turn_finds_the_prompt_and_the_answer():
    rig = Rig()
    prompt = list(range(20))
    answer = rig.run(prompt, 29).tokens
    assert rig.run([*prompt, *answer, 1, 2]).num_cached_tokens == [48]


def test_the_least_recently_used_prefix_goes_first():
    rig = Rig(blocks=5)
    first, second, third = ([token] * 33 for token in (1, 2, 3))
    for prompt in (first, second, first, third):
        rig.run(prompt)
    assert rig.run(first).num_cached_tokens == [32]
    assert rig.run(second).num_cached_tokens == [0]


def test_a_prefix_is_not_shared_across_adapters_or_their_versions():
    rig, prompt = Rig(), list(range(40))
    keys = [b"one", b"two", b"one"]
    assert [rig.run(prompt, adapter=0, key=key).num_cached_tokens for key in keys] == [
        [0],
        [0],
        [32],
    ]
    assert rig.run(prompt).num_cached_tokens == [0]


def test_a_cancelled_request_is_dropped_by_the_next_plan():
    rig = Rig()
    job = rig.add([1, 2, 3], 100)
    for _ in range(3):
        rig.tick()
    rig.scheduler.remove(job.sequence)
    assert rig.scheduler.kv_cache.pool.num_referenced == 0
    plan = rig.scheduler.plan().plan
    assert (plan.freed_slots, plan.rows) == ([0], [])


def test_a_decode_row_has_room_for_drafts():
    rig = Rig(max_drafts=4)
    assert rig.run([1, 2, 3], 100).tokens == continuation([1, 2, 3], 100)
    assert len(rig.steps) < 60


def test_a_lone_prompt_takes_whole_steps():
    rig = Rig()
    rig.run([1] * 2048, 1)
    assert [step.num_prefill_tokens for step in rig.steps if step.rows] == [512] * 4


@pytest.mark.parametrize("doubling_length", [1500, 4000, 1e9])
def test_a_stream_pauses_for_a_twentieth_of_a_long_prompt_at_most(doubling_length):
    budget, depth, seconds = PrefillBudget(), 0, []
    while depth < 4096:
        count = min(budget.max_tokens(depth), 4096 - depth)
        seconds.append(count * (1 + (depth + count / 2) / doubling_length) / 700)
        budget.observe(count, seconds[-1])
        depth += count
    assert max(seconds) < sum(seconds) / 20


def test_a_fast_device_keeps_large_chunks():
    budget = PrefillBudget()
    for _ in range(10):
        budget.observe(4000, 0.1)
    assert budget.max_tokens(0) > 1500


def prefill_chunks(fixed, per_token, stream_steps=20, eager=0.0, **limits):
    """A long prompt's chunks beside a stream. Beyond 576 tokens, `eager` is the least time."""
    rig = Rig(max_step_tokens=8192, max_length=16_384, audits=False, **limits)
    run = rig.worker.step

    def timed(plan):
        (result,), tokens = run(plan), sum(count for _, count in plan.rows)
        result.seconds = max(fixed + per_token * tokens, eager * (tokens > 576))
        return [result]

    rig.worker.step = timed
    rig.add([1], 500)
    for _ in range(stream_steps):
        rig.tick()
    prompt = rig.add([2] * 10_000, 1)
    while not prompt.ended:
        rig.tick()
    return [step.num_prefill_tokens for step in rig.steps[1:] if step.num_prefill_tokens][:-1]


@pytest.mark.parametrize(("fixed", "tokens"), [(0.01, 800), (0.06, 1200), (0.1, 2000)])
def test_a_steps_fixed_cost_is_not_charged_to_its_prompt(fixed, tokens):
    """A prompt fills an unnoticed pause, or gets as much time as the fixed cost."""
    chunks = prefill_chunks(fixed, per_token=50e-6)
    assert chunks[-1] == pytest.approx(tokens, rel=0.25) and max(chunks) <= 1.05 * tokens


@pytest.mark.parametrize(
    "costs", [{"fixed": 0.06, "stream_steps": 1}, {"fixed": 0.01, "eager": 0.06}]
)
def test_a_gpu_keeps_its_floor_where_decode_steps_have_not_shown_the_fixed_cost(costs):
    assert min(prefill_chunks(per_token=50e-6, min_prefill_tokens=512, **costs)) == 512


def test_one_slow_decode_step_does_not_make_the_pauses_longer():
    budget = PrefillBudget()
    for tokens, seconds in [(0, 30.0), (0, 0.02), (160, 0.5), (160, 0.5)]:
        budget.observe(tokens, seconds)
    assert budget.max_tokens(0) == 160


def test_a_stream_gets_a_row_in_every_step_of_a_long_prompt():
    rig = Rig()
    stream = rig.add([1], 50)
    rig.tick()
    rig.add([2] * 2000, 1)
    rig.finish()
    mixed = [step for step in rig.steps[1:] if step.num_prefill_tokens]
    assert len(mixed) >= 4
    assert all(step.rows[0][0].sequence is stream.sequence for step in mixed)


def test_after_two_crashes_the_suspects_run_one_at_a_time():
    rig = Rig()
    jobs = [rig.add([token] * 5, 40) for token in range(3)]
    for _ in range(2):
        rig.tick()
        assert len(rig.scheduler.running) == 3
        assert rig.crash() is None
    while rig.tick() and jobs[1].sequence.run is None:
        assert len(rig.scheduler.running) == 1
    assert not jobs[0].ended  # it has cleared itself, and made way
    assert rig.crash() is jobs[1]
    rig.finish()
    assert [job.ended for job in jobs] == [True, False, True]


def test_crashes_far_apart_are_not_held_against_a_request():
    rig = Rig()
    job = rig.add([1], 200)
    for _ in range(5):
        for _ in range(20):
            rig.tick()
        assert rig.crash() is None
    rig.finish()
    assert job.tokens == continuation([1], 200)
