"""Windowed layers free their old blocks. The fake shard fails on a read of one that was reused."""

import pytest
from msgspec.structs import replace

from tests.front.scheduler.rig import Rig, share_of_turns_hit
from tests.support.fake_shard import continuation
from tests.support.random_llama import llama
from tgi_py.settings import Settings
from tgi_py.specs import choose_dtypes, estimate_memory, spec_from_config
from tgi_py.specs.caches import max_window_tokens

PROMPT = list(range(400))  # in blocks of 16
# Gemma 3's sizes: layers, and the window of five in each six.
GEMMA_3 = {
    "270M": (18, 512),
    "1B": (26, 512),
    "4B": (34, 1024),
    "12B": (48, 1024),
    "27B": (62, 1024),
}


def small_rig(spare_blocks=0):
    blocks = max_window_tokens(40, 32, 16) // 16 + spare_blocks
    return Rig(window_blocks={40: blocks}, max_step_tokens=32, max_drafts=3)


def blocks_touched(rig, window):
    plans = (step.plan for step in rig.steps)
    return len({cell[2] for plan in plans for cell in plan.new_window_blocks.get(window, ())})


def test_a_sequence_far_longer_than_the_pool_runs_and_its_next_turn_hits():
    rig = small_rig()
    answer = rig.run(PROMPT, 300).tokens
    assert answer == continuation(PROMPT, 300)
    assert rig.run([*PROMPT, *answer, 1]).num_cached_tokens == [688]
    assert not any(step.preempted for step in rig.steps)


def test_a_prompts_end_outlives_the_blocks_that_a_long_answer_frees():
    rig = small_rig(spare_blocks=4)
    rig.run(PROMPT, 300)
    assert rig.run([*PROMPT[:-5], *[7] * 20]).num_cached_tokens == [384]


def test_a_chats_window_does_not_age_while_its_answer_is_written():
    assert share_of_turns_hit(Rig(window_blocks={64: 128}, slots=24), num_chats=11) > 0.9


def test_a_hit_needs_the_window_before_it_and_a_branch_then_keeps_that():
    rig = small_rig(spare_blocks=12)
    jobs = [rig.run([*PROMPT[:100], *[own] * 600]) for own in (1, 2, 3)]
    assert [job.num_cached_tokens for job in jobs] == [[0], [0], [96]]


def test_a_pool_with_room_is_hit_at_any_boundary():
    rig = small_rig(spare_blocks=100)
    rig.run(PROMPT)
    assert [rig.run([*PROMPT[:n], 999]).num_cached_tokens for n in (20, 200)] == [[16], [192]]


def test_a_full_window_pool_preempts_and_all_finish():
    rig = small_rig(spare_blocks=2)
    jobs = [rig.add([own] * 5, 100) for own in range(4)]
    rig.finish()
    assert any(step.preempted for step in rig.steps)
    assert [job.tokens for job in jobs] == [continuation([own] * 5, 100) for own in range(4)]


@pytest.mark.parametrize(
    "size",
    [size if size == "12B" else pytest.param(size, marks=pytest.mark.slow) for size in GEMMA_3],
)
def test_at_32k_tokens_gemma_3_has_touched_under_a_quarter_of_the_kv(size):
    """With a CPU shard's sizes. What the prefix cache keeps counts too."""
    (layers, window), length = GEMMA_3[size], 32_768
    config = llama(256, 512, layers, 4, 2, 512, max_position_embeddings=length)
    config |= {"model_type": "gemma3_text", "sliding_window": window}
    spec = spec_from_config(config, Settings())
    memory = estimate_memory(spec, choose_dtypes(Settings(), "bfloat16"))
    rig = Rig(block_size=32, max_length=length, window_blocks={window: 4096})
    rig.worker.fake.audits = False  # they are quadratic; the window's reads are checked anyway
    rig.scheduler.reset(replace(rig.worker.capabilities, max_cached_blocks=length // 32))
    rig.run(list(range(length - 68)), 68)

    [costs], [token_bytes] = memory.caches, memory.kv_per_token
    window_bytes = blocks_touched(rig, window) * 32 * costs.window_token_bytes[window]
    assert length * costs.token_bytes + window_bytes <= length * token_bytes / 4
