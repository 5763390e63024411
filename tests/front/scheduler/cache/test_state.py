"""Prefix hits on a recurrent model. The fake shard fails on any state that is not the right one."""

import pytest
from msgspec.structs import replace

from tests.front.scheduler.rig import Rig, share_of_turns_hit
from tests.support.fake_shard import continuation

PROMPT = list(range(100))  # in blocks of 16


@pytest.fixture(params=[1, 2, 3], ids="depth {}".format)
def rig(request):
    return Rig(request.param, states=40, slots=8, max_drafts=3)


def hit(rig, prompt):
    job = rig.run(prompt, 1)
    assert job.tokens == continuation(prompt, 1)
    return job.num_cached_tokens[0]


def test_the_same_prompt_hits_at_its_last_boundary(rig):
    assert [hit(rig, PROMPT) for _ in range(2)] == [0, 96]


def test_a_turn_that_drops_the_generation_prompt_hits_before_it(rig):
    rig.run(PROMPT, 30)
    assert hit(rig, [*PROMPT[:-5], *[7] * 40]) == 80


@pytest.mark.parametrize("num_answered", [12, 13, 14, 45, 60])
def test_a_turn_that_keeps_the_answer_hits_at_its_end(rig, num_answered):
    history = PROMPT + rig.run(PROMPT, num_answered).tokens
    assert hit(rig, [*history, 1, 2]) == (len(history) - 1) // 16 * 16


@pytest.mark.parametrize("surplus", [0, 12])
def test_an_answer_that_a_stop_string_cut_is_hit_despite_the_rows_that_ran_on(rig, surplus):
    job = rig.add(PROMPT, 500)
    while len(job.tokens) < 50:
        rig.tick()
    rig.scheduler.remove(job.sequence)
    rig.finish()
    history = PROMPT + job.tokens[: 50 - surplus]
    assert hit(rig, [*history, 1, 2]) == len(history) // 16 * 16


def test_a_branch_is_hit_once_it_has_been_seen(rig):
    assert [hit(rig, [*PROMPT[:50], *[own] * 50]) for own in (1, 2, 3)] == [0, 0, 48]


def test_tokens_that_lacked_only_a_snapshot_are_counted(rig):
    for own in (1, 2, 3):
        hit(rig, [*PROMPT[:50], *[own] * 50])
    assert [step.num_recomputed_tokens for step in rig.steps if step.admitted] == [0, 48, 0]


def test_a_chats_snapshot_does_not_age_while_its_answer_is_written():
    assert share_of_turns_hit(Rig(states=32, slots=24), num_chats=8) > 0.9


def test_another_question_about_a_long_document_hits_at_once(rig):
    document = list(range(2000))
    assert [hit(rig, [*document, *[own] * 48]) for own in (1, 2, 3)] == [0, 1792, 2000]


def test_requests_that_arrive_together_compute_their_prefix_once(rig):
    jobs = [rig.add([*PROMPT[:64], *[own] * 30], 4) for own in range(8)]
    rig.finish()
    assert [job.num_cached_tokens for job in jobs] == [[0]] + [[64]] * 7


def test_prompts_that_stop_for_a_snapshot_still_share_their_steps(rig):
    for own in range(8):
        rig.add([own] * 44, 1)
    rig.finish()
    assert [step.num_prefill_tokens for step in rig.steps if step.rows] == [8 * 32, 8 * 12]


def test_a_prompt_that_was_cancelled_half_way_resumes_there():
    rig, prompt = Rig(states=8, slots=2), list(range(3000))
    job = rig.add(prompt, 1)
    rig.tick()
    rig.scheduler.remove(job.sequence)
    assert hit(rig, prompt) == 1024


def test_a_preempted_request_resumes_from_its_answer():
    rig = Rig(states=40, slots=2, blocks=13)
    rig.add([1] * 10, 105)
    second = rig.add([2] * 10, 150)
    rig.finish()
    assert second.num_cached_tokens == [0, 80]
    assert second.tokens == continuation([2] * 10, 150)


@pytest.mark.parametrize(("states", "max_cached_states"), [(4, None), (100, 3)])
def test_snapshots_keep_to_their_budget_and_the_least_recently_used_goes(states, max_cached_states):
    rig = Rig(states=states, slots=1)
    rig.scheduler.reset(replace(rig.worker.capabilities, max_cached_states=max_cached_states))
    order = [1, 2, 3, 1, 4, 1, 2]
    assert [hit(rig, [own] * 30) for own in order] == [0, 0, 0, 16, 0, 16, 0]
    assert max(order.state for step in rig.steps for order in step.plan.snapshots) <= 4


def test_a_long_answer_evicts_no_other_chats_snapshot():
    rig = Rig(states=10, slots=1)
    for own in range(5):
        hit(rig, [own] * 30)
    rig.run([9], 1000)
    assert [hit(rig, [own] * 30) for own in range(5)] == [16] * 5


@pytest.mark.parametrize("options", [{"prefix_caching": False}, {"scores": True}])
def test_no_prompt_is_split_for_a_snapshot_that_nothing_would_hit(options):
    rig = Rig(states=8, slots=2, prefix_caching=options.get("prefix_caching", True))
    rig.run(PROMPT, 1, scores=options.get("scores", False))
    assert [(s.num_prefill_tokens, s.plan.snapshots) for s in rig.steps if s.rows] == [(100, [])]
