"""How a shard's memory is divided among full, window and state pools."""

import logging

import pytest

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.shard.pools import PoolPlanner
from tgi_py.specs.caches import CacheCosts

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MODELS = {
    "plain": CacheCosts(128 * KIB),
    "gemma 3": CacheCosts(80 * KIB, {1024: 416 * KIB}),
    "two windows": CacheCosts(8 * KIB, {128: 8 * KIB, 8192: 24 * KIB}),
    "windows only": CacheCosts(0, {4096: 128 * KIB}),
    "hybrid": CacheCosts(32 * KIB, state_bytes=48 * MIB),
    "no attention": CacheCosts(0, state_bytes=48 * MIB),
}


def planner(model, **flags):
    sizes = {"block_size": 64, "max_length": 131_072, "num_slots": 128, "max_step_tokens": 2048}
    return PoolPlanner(costs=MODELS[model], settings=Settings(**flags), **sizes)


def used_bytes(model, pools):
    costs = MODELS[model]
    windows = sum(pools.window_blocks[w] * cost for w, cost in costs.window_token_bytes.items())
    return 64 * (pools.blocks * costs.token_bytes + windows) + pools.states * costs.state_bytes


@pytest.mark.parametrize("gib", [0.2, 1, 5])
@pytest.mark.parametrize("model", MODELS)
def test_scarce_memory_is_used_and_holds_the_longest_sequence_that_is_promised(model, gib):
    plan, budget = planner(model), int(gib * GIB)
    pools = plan.plan(budget)
    plan.check(pools)
    assert budget - 64 * MIB < used_bytes(model, pools) <= budget
    assert plan.sequence_bytes(min(pools.blocks * 64, plan.max_length)) <= budget
    for window, blocks in pools.window_blocks.items():
        assert blocks >= min(pools.blocks, (window + 2048) // 64 + 2)


@pytest.mark.parametrize("model", MODELS)
def test_a_required_length_fits_exactly_when_one_such_sequence_does(model):
    plan = planner(model, max_total_tokens=32_768)
    needed = plan.sequence_bytes(32_768)
    plan.check(plan.plan(needed))
    with pytest.raises(Fault, match=f"needs 32,768 \\({needed // MIB:,} MiB.*kv-cache-too-small"):
        plan.check(plan.plan(needed - 1))


def test_windows_let_gemma_3_hold_more_and_longer_sequences():
    assert planner("gemma 3").plan(20 * GIB).blocks > 2 * (20 * GIB // (496 * KIB * 64))
    pools = planner("gemma 3", max_total_tokens=1024).plan(20 * GIB)  # no window is outgrown
    assert pools.blocks == pytest.approx(pools.window_blocks[1024], abs=6)


def test_states_bound_the_slots_and_leave_room_for_snapshots(caplog):
    plan = planner("hybrid", max_batch_size=128)
    pools = plan.plan(4 * GIB)
    assert (pools.states, plan.usable_slots(pools)) == (43, 32)
    with caplog.at_level(logging.INFO):
        plan.check(pools)
    assert "--max-batch-size 128 is lowered to 32" in caplog.text
    assert "43 recurrent states of 48.0 MiB" in caplog.text


@pytest.mark.parametrize(("prefix_caching", "states"), [(True, 256), (False, 128)])
def test_ample_memory_gives_every_slot_a_state(prefix_caching, states):
    plan = planner("hybrid", prefix_caching=prefix_caching)
    pools = plan.plan(60 * GIB)
    assert (pools.states, plan.usable_slots(pools)) == (states, 128)


@pytest.mark.parametrize(("states", "slots"), [(1, 1), (2, 1), (3, 2), (8, 6), (300, 128)])
def test_the_flag_sets_the_states_and_any_two_leave_one_for_a_snapshot(caplog, states, slots):
    plan = planner("hybrid", state_cache_size=states)
    pools = plan.plan(16 * GIB)
    plan.check(pools)
    assert (pools.states, plan.usable_slots(pools)) == (states, slots)
    assert 16 * GIB - 64 * MIB < used_bytes("hybrid", pools) <= 16 * GIB
    assert ("no room for a snapshot" in caplog.text) == (states == 1)


@pytest.mark.parametrize("model", ["hybrid", "no attention"])
def test_more_states_than_fit_are_refused_with_the_flag(model):
    plan = planner(model, state_cache_size=100)
    with pytest.raises(Fault, match=r"4,800 MiB of recurrent state.*--state-cache-size"):
        plan.check(plan.plan(4 * GIB))


def test_the_flag_gets_a_notice_on_a_model_without_states(caplog):
    plan = planner("plain", state_cache_size=100)
    plan.check(plan.plan(GIB))
    assert "--state-cache-size has no effect" in caplog.text


@pytest.mark.parametrize("model", ["hybrid", "no attention"])
@pytest.mark.parametrize(("asked", "states"), [(None, 5), (40, 40)])
def test_the_memory_wanted_for_a_long_context_has_room_for_snapshots(model, asked, states):
    plan = planner(model, max_total_tokens=131_072, state_cache_size=asked)
    pools = plan.plan(plan.wanted_bytes(131_072))
    plan.check(pools)
    assert pools.states == states
