"""N-gram speculation: what is proposed, and that it changes no token."""

import random

import pytest

from tests.support.runner import Driver
from tgi_py.protocol.request import Grammar, GrammarKind, LogprobOptions, SamplingParams
from tgi_py.shard.speculation.ngram import PromptLookup, break_even_acceptance


def follow(proposer, tokens, start):
    for length in range(start, len(tokens) + 1):
        proposer.observe(tokens[:length])


def test_a_copy_is_drafted_from_its_source():
    proposer, source = PromptLookup(), list(range(100, 160))
    follow(proposer, source + source[:30], 60)
    assert proposer.propose(7, 0.3) == source[30:37]
    assert proposer.propose(2, 0.3) == source[30:32]


def test_drafts_stop_when_they_miss_and_return_when_they_would_be_accepted():
    proposer, rng = PromptLookup(), random.Random(0)
    noise = [rng.randrange(6) for _ in range(300)]
    follow(proposer, noise, 1)
    assert proposer.propose(7, 0.4) == []
    follow(proposer, noise + noise[100:140], 301)
    assert proposer.propose(3, 0.4) == noise[140:143]


def test_a_busier_step_asks_more_of_a_draft():
    assert (
        break_even_acceptance(1, ridge_tokens=8) < 0.5 < break_even_acceptance(16, ridge_tokens=8)
    )


# A bias towards a few tokens makes the random model repeat itself, though not always.
REPETITIVE = ((40, 14.0), (41, 13.0), (42, 12.0))


@pytest.mark.parametrize(
    "fields",
    [
        {
            "sampling": SamplingParams(logit_bias=REPETITIVE),
            "logprob_options": LogprobOptions(top_n=2),
        },
        {"sampling": SamplingParams(logit_bias=REPETITIVE, temperature=0.7, top_p=0.9, seed=5)},
        {"sampling": SamplingParams(logit_bias=REPETITIVE, frequency_penalty=0.05, watermark=True)},
        {"grammar": Grammar(GrammarKind.REGEX, "(abcdef[0-9]){9}")},
    ],
)
def test_speculation_changes_nothing_but_the_number_of_steps(tiny_llama, fields):
    plain, drafting = (Driver(tiny_llama, device="cpu", speculate=n) for n in (0, 7))
    prompts = [[5, 80, 81], [9] * 20]
    assert drafting.generate(prompts, 90, **fields) == plain.generate(prompts, 90, **fields)
    assert drafting.steps < plain.steps
    assert plain.num_draft_tokens == 0 < drafting.num_draft_tokens
