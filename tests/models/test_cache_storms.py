"""Seeded storms on the real CPU kernels, in pools that are far too small.

Requests share prefixes, continue each other, are cancelled and outlive crashes. Each must get, bit
for bit, the answer that it gets alone with no cache.
"""

import random

import pytest
from msgspec.structs import replace

from tests.models.compare import prompt, start
from tests.models.rows.table import ROWS
from tests.support.adapters import choose, load_adapters, make_adapter
from tests.support.overlap import as_a_gpu
from tests.support.runner import SchedulerLoop
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams
from tgi_py.protocol.step import NO_ADAPTER
from tgi_py.specs.caches import max_window_tokens

pytestmark = pytest.mark.slow

# Hybrids, no attention, windows, shared KV, and a latent cache.
MODELS = ["qwen3_5", "nemotron_h", "lfm2", "mamba", "mamba2", "gemma3", "gemma4", "deepseek_v3"]
SLOTS, MAX_LENGTH = 4, 256
# Mostly one token, so drafts are both accepted and rejected. The high temperature keeps a model's
# own liking for repeats from making it the only one.
BIAS, TEMPERATURE = ((40, 615.0), (41, 600.0)), 10
# For each storm: the blocks, window blocks and states beyond the least that a shard allocates.
SPARE = [(0, 20, 20), (2, 0, 3), (30, 3, 0), (0, 6, 3)]


def small_pools(rng, capabilities, spare):
    spare_blocks, spare_window_blocks, spare_states = spare
    size, step_tokens = capabilities.block_size, rng.choice([9, 33, 64])
    return {
        "max_step_tokens": step_tokens,
        "blocks": MAX_LENGTH // size + spare_blocks,
        "window_blocks": {
            window: max_window_tokens(window, step_tokens, size) // size + spare_window_blocks
            for window in capabilities.window_blocks
        },
        "states": capabilities.states and SLOTS + spare_states,
    }


def random_request(rng, texts):
    text = rng.choice(texts)
    kept = rng.choice([len(text), len(text) - 3, rng.randint(1, len(text))])
    return Request(
        prompt=(text[: max(kept, 1)] + prompt(rng.choice([0, 1, 7, 30])))[: MAX_LENGTH - 70],
        max_new_tokens=rng.choice([1, 10, 40, 70]),
        sampling=SamplingParams(temperature=TEMPERATURE, seed=rng.randrange(3), logit_bias=BIAS),
        logprob_options=LogprobOptions(
            top_n=2, raw_logprobs=True, prompt_logprobs=rng.random() < 0.15
        ),
    )


def storm(driver, seed, adapter_slot):
    """Returns each request with its options and its answer, and the answers that were cut off."""
    rng = random.Random(seed)
    loop = SchedulerLoop(driver, **small_pools(rng, driver.capabilities, SPARE[seed % 4]))
    jobs, dropped = [], []
    for index in range(10):
        if index == 5:  # these outgrow the smaller pools together
            for length in range(28, 28 + SLOTS):
                request = replace(jobs[-1][0], prompt=prompt(length), max_new_tokens=70)
                jobs.append((request, {}, loop.add(request)))
        texts = [prompt(97), *(request.prompt + out.tokens for request, _, out in jobs)]
        request = random_request(rng, texts)
        options = {
            "adapter_slot": rng.choice([NO_ADAPTER, NO_ADAPTER, adapter_slot]),
            "eos_token_ids": rng.choice([(), (), (41,)]),
        }
        for _ in range(rng.choice([1, 1, 2])):  # as `n` does
            jobs.append((request, options, loop.add(request, **options)))
        for _ in range(rng.choice([0, 3, 10, 40])):
            loop.step()
        if (roll := rng.random()) < 0.2:
            dropped.append(jobs[-1][2])
            loop.cancel(dropped[-1])
        elif roll < 0.3:
            dropped.append(loop.crash())
    loop.finish()
    return jobs, dropped


@pytest.mark.parametrize("adjust", [None, as_a_gpu], ids=["repeated steps", "steps in flight"])
@pytest.mark.parametrize("row", MODELS)
def test_every_request_gets_the_answer_that_it_gets_alone(tiny, tmp_path, row, adjust):
    family, changes, _ = ROWS[row]
    folder, model = tiny(family, **changes)
    flags = {"kernels": "auto", "device": "cpu", "dtype": "bfloat16", "speculate": 7}
    flags |= {"max_batch_size": SLOTS, "allow_adapters_from": (str(tmp_path),)}
    driver = start(folder, adjust=adjust, **flags)
    targets = ["in_proj"] if "mamba" in row else ["in_proj_qkv", "in_proj", "o_proj"]
    make_adapter(tmp_path, model, target_modules=targets)
    [adapter_slot] = load_adapters(driver, [choose(tmp_path)])

    for seed in range(4):
        jobs, dropped = storm(driver, seed + (100 if adjust else 0), adapter_slot)
        for request, options, out in jobs:
            loop = SchedulerLoop(driver, prefix_caching=False, max_drafts=0, max_extra_steps=0)
            alone = loop.add(request, **options)
            loop.finish()
            if any(out is other for other in dropped):
                assert out.top == alone.top[: len(out.top)], seed
            else:
                assert out == alone and out.finish, seed
    assert driver.num_cached_tokens > 500 and driver.num_preemptions
    assert 0 < driver.num_accepted_drafts < driver.num_draft_tokens
