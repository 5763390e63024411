"""Every family through the real scheduler: no way of running a request may change its answer.

On the CPU back end that holds bit for bit, for tokens and logprobs alike.
"""

import pytest

from tests.models.compare import TOLERANCE, distance, prompt, start
from tests.models.rows.table import ROWS
from tests.support.overlap import as_a_gpu
from tests.support.runner import SchedulerLoop
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams
from tgi_py.specs import choose_dtypes, estimate_memory

QUICK_ROWS = {"gemma3", "qwen3_5", "mamba2"}  # windows; a hybrid; no attention
NEW_TOKENS = 40
# Mostly one token, and at times another: so some drafts are accepted, and some rejected.
SAMPLING = SamplingParams(temperature=1, seed=1, logit_bias=((40, 61.5), (41, 60.0)))
OPTIONS = LogprobOptions(top_n=3, raw_logprobs=True)
FLAGS = {"kernels": "auto", "device": "cpu", "speculate": 7}
PLAIN = {"prefix_caching": False, "max_drafts": 0, "max_extra_steps": 0}


def add(loop, ids):
    fields = {"sampling": SAMPLING, "logprob_options": OPTIONS}
    return loop.add(Request(prompt=ids, max_new_tokens=NEW_TOKENS, **fields))


def together(loop, prompts):
    outs = [add(loop, ids) for ids in prompts]
    loop.finish()
    return outs


def in_turn(loop, prompts):
    """Returns the answers, and the length of each prefix hit."""
    outs, hits = [], []
    for ids in prompts:
        before = loop.driver.num_cached_tokens
        outs += together(loop, [ids])
        hits.append(loop.driver.num_cached_tokens - before)
    return outs, hits


@pytest.mark.parametrize(
    "row", [row if row in QUICK_ROWS else pytest.param(row, marks=pytest.mark.slow) for row in ROWS]
)
def test_an_answer_is_the_same_alone_batched_chunked_cached_preempted_and_drafted(tiny, row):
    family, changes, _ = ROWS[row]
    folder, oracle = tiny(family, **changes)
    driver = start(folder, **FLAGS)
    assert driver.capabilities.block_size == 32
    dtypes = choose_dtypes(driver.load.settings, driver.load.stored_dtype)
    assert estimate_memory(driver.load.spec, dtypes).caches == (driver.model.cache_costs,)

    first = prompt(132)
    [answer], _ = in_turn(SchedulerLoop(driver, **PLAIN), [first])
    prompts = [
        first,
        first + answer.tokens + prompt(9),  # the next turn
        first[:-6] + prompt(20),  # the same, if the template drops the generation prompt
        first[:70] + prompt(30),  # a branch, twice
        first[:70] + prompt(5),
        first,
    ]
    expected, _ = in_turn(SchedulerLoop(driver, **PLAIN), prompts)
    assert distance(oracle, prompts[:2], expected[:2], prompt_logprobs=False) < TOLERANCE

    assert together(SchedulerLoop(driver, **PLAIN, max_step_tokens=13), prompts) == expected

    outs, hits = in_turn(SchedulerLoop(driver), prompts)  # with drafts and repeated steps
    assert outs == expected
    assert 0 < driver.num_accepted_drafts < driver.num_draft_tokens
    if not driver.capabilities.rope_fixed_until:  # else only prompts of one length share blocks
        assert hits == [0, 160, 96, 0 if driver.capabilities.states else 64, 64, 128]

    assert together(SchedulerLoop(driver, blocks=10), prompts[3:] + prompts[:3]) == (
        expected[3:] + expected[:3]
    )
    assert driver.num_preemptions or driver.capabilities.rope_fixed_until

    driver = start(folder, adjust=as_a_gpu, **FLAGS)
    loop = SchedulerLoop(driver, max_extra_steps=0)
    outs = [add(loop, ids) for ids in prompts]
    while len(outs[0].tokens) < NEW_TOKENS // 2:
        loop.step()
    loop.crash()
    loop.finish()
    assert outs == expected and driver.num_planned_ahead
