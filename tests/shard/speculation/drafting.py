"""What the tests of every drafter share: a priced driver, and a workload that tries everything."""

from unittest import mock

import torch

from tests.models.compare import prompt
from tests.support.runner import Driver, SchedulerLoop
from tgi_py.models.traffic import WeightTraffic
from tgi_py.protocol.request import Grammar, GrammarKind, LogprobOptions, Request, SamplingParams
from tgi_py.shard.speculation.acceptance import Acceptance
from tgi_py.shard.speculation.cost import PassCost, Roofline

FLAGS = {"device": "cpu", "dtype": "float32", "threads": 1, "speculate": 5}
FLAGS |= {"max_batch_size": 24, "max_batch_prefill_tokens": 128, "max_batch_total_tokens": 2048}
PLAIN = {"prefix_caching": False, "max_drafts": 0, "max_extra_steps": 0}
SAMPLED = SamplingParams(temperature=0.8, top_p=0.95, seed=3)
RAW = LogprobOptions(top_n=2, raw_logprobs=True)


class FixedCost(PassCost):
    def fit(self, num_tokens, seconds):
        """It learns nothing from step times, which depend on the machine's load."""


def drafting(folder, *, with_ngrams=False, **flags):
    """A driver that prices its passes as those of a 1.7B model and a drafter of a twentieth of it.

    At their real size, both would cost only the fixed overhead of a pass, and nothing would pay.
    """
    driver = Driver(folder, **FLAGS | flags)
    proposer, roofline = driver.worker.proposer, Roofline.of(driver.model.ops.runtime.policy)
    proposer._target_cost = FixedCost(WeightTraffic(3_400_000_000, 24), roofline)
    proposer._pass_cost = PassCost(WeightTraffic(150_000_000, 30), roofline)
    if not with_ngrams:
        driver.worker._executor._speculator._proposers = [proposer]
    return driver


def count_passes(driver):
    """Returns a list that gets the number of rows in each of the drafter's passes."""
    proposer, passes = driver.worker.proposer, []
    draft = proposer._draft

    def counted(drafts):
        passes.append(len(drafts))
        return draft(drafts)

    proposer._draft = counted
    return passes


def run(loop, prompts, new_tokens=24, **fields):
    outs = [
        loop.add(Request(prompt=ids, max_new_tokens=new_tokens, logprob_options=RAW, **fields))
        for ids in prompts
    ]
    loop.finish()
    return outs


def chat(driver, first=None, **limits):
    """Turns that hit the prefix cache, and then a batch that outgrows a pool of 9 blocks."""
    first = first or prompt(70)
    loop = SchedulerLoop(driver, **limits)
    outs = run(loop, [first], 30, sampling=SAMPLED)
    outs += run(loop, [first + outs[0].tokens + first[:3]])
    outs += run(loop, [first[:64] + first[:1], first[:40]], sampling=SAMPLED)
    loop = SchedulerLoop(driver, **{"blocks": 9, "max_step_tokens": 40} | limits)
    return outs + run(loop, [first[i : i + 58] for i in range(3)], 44, sampling=SAMPLED)


def constrained(driver, first=None, **limits):
    """Requests whose logits are changed or masked, and one that ends on a token."""
    loop, prompts = SchedulerLoop(driver, **limits), [first or prompt(9)]
    penalized = SamplingParams(
        temperature=1, seed=2, repetition_penalty=1.3, logit_bias=((40, 4.0),), watermark=True
    )
    outs = run(loop, prompts, sampling=penalized)
    outs += run(loop, prompts, grammar=Grammar(GrammarKind.REGEX, "[^e]{12}e[0-9]{4}"))
    outs += run(loop, prompts)
    outs += run(loop, prompts, sampling=SamplingParams(bad_words=(tuple(outs[-1].tokens[4:6]),)))
    request = Request(prompt=prompts[0], max_new_tokens=24)
    outs.append(loop.add(request, eos_token_ids=(outs[2].tokens[9],)))
    loop.finish()
    return outs


def assert_exact(driver, first=None):
    """On the CPU's kernels, drafts change no bit of any answer, and some are rejected."""
    assert chat(driver, first) == chat(driver, first, **PLAIN)
    assert driver.num_cached_tokens and driver.num_preemptions
    assert constrained(driver, first) == constrained(driver, first, **PLAIN)
    assert 0 < driver.num_accepted_drafts < driver.num_draft_tokens


def worst_logit_error(driver, expected_logits):
    """Has every position drafted, and compares each pass with `expected_logits(tokens, drafts)`.

    The prompts are chunked and batched, and the last one hits the first one's blocks.
    """
    proposer, errors, depths = driver.worker.proposer, [], set()
    draft = proposer._draft

    def compared(so_far):
        drafts = draft(so_far)
        for logits, (request, own) in zip(
            proposer._model_runner.logits, so_far.items(), strict=False
        ):
            with torch.no_grad():
                errors.append((logits - expected_logits(request.tokens, own)).abs().max().item())
            depths.add(len(own))
        return drafts

    proposer._draft = compared
    always = {"update": lambda *_, **__: None, "of": lambda *_: 1.0}
    with mock.patch.multiple(Acceptance, **always):
        loop = SchedulerLoop(driver, max_step_tokens=24, max_drafts=3, max_extra_steps=0)
        run(loop, [prompt(75), prompt(1)], 6)
        run(loop, [prompt(75)], 5)
    assert depths >= {0, 1, 2} and driver.num_cached_tokens
    assert all(error >= 0 for error in errors), "a logit is NaN"
    return max(errors)
