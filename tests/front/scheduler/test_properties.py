"""Seeded storms of arrivals, cancellations and crashes, in pools that are far too small."""

import random

import pytest

from tests.front.scheduler.rig import Rig
from tests.support.fake_shard import FIRST_ID, continuation
from tgi_py.specs.caches import max_window_tokens

END = FIRST_ID


def cache_groups(rng, kinds, size, step_tokens, slots):
    """Window and state pools, from the least that a shard allocates to roomy ones."""
    windows = rng.sample([1, 5, 16, 17], rng.randint(1, 2)) if "window" in kinds else []
    return {
        "window_blocks": {
            window: max_window_tokens(window, step_tokens, size) // size + rng.choice([0, 3, 50])
            for window in windows
        },
        "states": slots + rng.choice([0, 2, 40]) if "state" in kinds else 0,
    }


def storm(seed, depth, kinds):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4, 16])
    slots, step_tokens = rng.randint(1, 8), rng.choice([3, 16, 64])
    rig = Rig(
        depth,
        block_size=size,
        blocks=-(-rng.choice([64, 96, 400]) // size),
        slots=slots,
        max_step_tokens=step_tokens,
        max_drafts=rng.choice([0, 3]),
        max_extra_steps=rng.choice([0, 5]),
        prefix_caching=rng.random() < 0.8,
        rope_fixed_until=rng.choice([None, 20]),
        **cache_groups(rng, kinds, size, step_tokens, slots),
    )
    prefixes = [[rng.randrange(9) for _ in range(32)] for _ in range(3)]
    jobs, cancelled = [], set()
    for _ in range(25):
        prompt = rng.choice(prefixes)[: rng.randint(1, 32)] + [7] * rng.randrange(4)
        options = {"scores": rng.random() < 0.2, "eos_token_ids": rng.choice([(), (END,)])}
        options["priority"] = rng.choice([-1, 0, 5]) if seed % 2 else 0
        jobs.append(rig.add(prompt, rng.randrange(29), rng.choice([-1, -1, 0]), **options))
        for _ in range(rng.randrange(6)):
            rig.tick()
        job, roll = rng.choice(jobs), rng.random()
        if roll < 0.15:
            rig.scheduler.remove(job.sequence)
            cancelled.add(job)
        elif roll < 0.2:
            cancelled.add(rig.crash())
    rig.finish()
    return rig, jobs, cancelled


def expected(sequence, rope_fixed_until):
    prompt = sequence.request.prompt
    rope_is_scaled = rope_fixed_until and len(prompt) > rope_fixed_until
    salt = sequence.adapter_slot + 1 + (len(prompt) if rope_is_scaled else 0)
    tokens = continuation(prompt, sequence.max_length - len(prompt), salt)
    return tokens[: tokens.index(END) + 1] if sequence.eos_token_ids and END in tokens else tokens


@pytest.mark.parametrize("kinds", ["full", "window", "state", "window and state"])
@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 200), marks=pytest.mark.slow)])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_every_request_gets_its_own_tokens_at_any_depth(depth, seeds, kinds):
    preempted = shared = 0
    for seed in seeds:
        rig, jobs, cancelled = storm(seed, depth, kinds)
        for job in jobs:
            sequence = job.sequence
            expected_tokens = expected(sequence, rig.worker.fake.rope_fixed_until)
            if job in cancelled:
                assert job.tokens == expected_tokens[: len(job.tokens)], seed
                continue
            assert job.ended and job.tokens == expected_tokens, seed
            if sequence.request.logprob_options.prompt_logprobs:
                positions = range(1, len(sequence.request.prompt))
                assert sequence.prompt_logprobs == [-at / 8 for at in positions], seed
        preempted += sum(step.preempted for step in rig.steps)
        shared += sum(sum(job.num_cached_tokens) for job in jobs)
    # The storms reach what they are meant to test.
    assert preempted > len(seeds) / 2 and shared > 10 * len(seeds)


@pytest.mark.parametrize("seed", range(5))
def test_a_request_that_needs_the_whole_pool_is_not_starved_by_small_ones(seed):
    rng = random.Random(seed)
    rig = Rig(block_size=4, blocks=16, slots=4, max_step_tokens=16)
    for _ in range(6):
        rig.add([rng.randrange(99)] * 5, 20)
    large = rig.add(list(range(40)), 24)
    for _ in range(200):
        rig.add([rng.randrange(99)] * 3, rng.randint(1, 9))
        rig.tick()
    assert large.ended and large.tokens == continuation(list(range(40)), 24)
