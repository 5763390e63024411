"""Sampling, penalties and logprobs in a worker, against transformers."""

import math
from collections import Counter

import pytest
import torch
import transformers

from tests.support.runner import Driver
from tests.support.tiny import oracle_logprobs
from tgi_py.protocol.request import (
    FinishReason,
    Grammar,
    GrammarKind,
    LogprobOptions,
    SamplingParams,
)
from tgi_py.shard.request_state import seeded_uniform

PROMPT = [5, 80, 81, 80, 200, 7, 80]


def logits_after(oracle, ids):
    with torch.no_grad():
        return oracle(torch.tensor([ids])).logits[:, -1]


@pytest.mark.parametrize(
    ("sampling", "processors"),
    [
        ({"temperature": 0.6}, [("TemperatureLogitsWarper", 0.6)]),
        ({"temperature": 1, "top_k": 3}, [("TopKLogitsWarper", 3)]),
        ({"temperature": 1, "top_p": 0.5}, [("TopPLogitsWarper", 0.5)]),
        ({"temperature": 1, "typical_p": 0.4}, [("TypicalLogitsWarper", 0.4)]),
        ({"temperature": 1, "min_p": 0.3}, [("MinPLogitsWarper", 0.3)]),
        (
            {"temperature": 1, "top_p": 0.7, "min_p": 0.1, "typical_p": 0.8},
            [("TopPLogitsWarper", 0.7), ("MinPLogitsWarper", 0.1), ("TypicalLogitsWarper", 0.8)],
        ),
        (
            {"repetition_penalty": 1.7, "temperature": 1.4, "top_k": 40, "top_p": 0.8},
            [
                ("RepetitionPenaltyLogitsProcessor", 1.7),
                ("TemperatureLogitsWarper", 1.4),
                ("TopKLogitsWarper", 40),
                ("TopPLogitsWarper", 0.8),
            ],
        ),
    ],
)
def test_the_sampled_distribution_is_transformers(driver, oracle, sampling, processors):
    [out] = driver.generate(
        [PROMPT], 6, sampling=SamplingParams(**sampling), logprob_options=LogprobOptions(top_n=320)
    )
    for step, (token, logprob, top) in enumerate(
        zip(out.tokens, out.logprobs, out.top, strict=True)
    ):
        ids = PROMPT + out.tokens[:step]
        logits = logits_after(oracle, ids)
        for name, value in processors:
            logits = getattr(transformers, name)(value)(torch.tensor([ids]), logits)
        expected = dict(enumerate(logits[0].log_softmax(-1).tolist()))
        expected = {id_: value for id_, value in expected.items() if value > -math.inf}
        assert dict(top) == pytest.approx(expected, abs=1e-3)
        assert logprob == pytest.approx(expected[token], abs=1e-3)


@pytest.mark.parametrize("tgi", [True, False])
def test_additive_penalties_and_bias(driver, oracle, tgi):
    sampling = SamplingParams(
        frequency_penalty=1.5, presence_penalty=-0.7, tgi_penalties=tgi, logit_bias=((80, 9.0),)
    )
    [out] = driver.generate([PROMPT], 8, sampling=sampling)
    assert 80 in out.tokens
    for step, (token, logprob) in enumerate(zip(out.tokens, out.logprobs, strict=True)):
        ids = PROMPT + out.tokens[:step]
        logits = logits_after(oracle, ids)[0]
        logits[80] += 9
        for seen, count in Counter(ids if tgi else out.tokens[:step]).items():
            logits[seen] -= 1.5 * count / (len(ids) if tgi else 1) - 0.7
        assert token == logits.argmax()
        assert logprob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-3)


def test_seeds_draw_tokens_as_often_as_their_probabilities(driver, oracle):
    drawn = Counter()
    for first in range(0, 2400, 24):
        each = [
            {"sampling": SamplingParams(temperature=1, top_k=5, seed=first + i)} for i in range(24)
        ]
        drawn.update(out.tokens[0] for out in driver.generate([PROMPT] * 24, 1, each=each))
    logits, ids = logits_after(oracle, PROMPT)[0].topk(5)
    expected = dict(zip(ids.tolist(), (2400 * logits.softmax(-1)).tolist(), strict=True))
    assert set(drawn) == set(expected)
    chi_square = sum((drawn[id_] - count) ** 2 / count for id_, count in expected.items())
    assert chi_square < 18.5  # the 99.9th percentile, at 4 degrees of freedom


def test_neighbouring_seeds_do_not_share_a_stream():
    draws = {
        seeded_uniform(seed, position) for seed in (0, 1, 2, 2**64 - 1) for position in range(50)
    }
    assert len(draws) == 200
    assert all(0 <= value < 1 for value in draws)


def test_raw_logprobs_are_the_models_own(driver, oracle):
    sampling = SamplingParams(temperature=0.3, top_k=2, repetition_penalty=2)
    options = LogprobOptions(top_n=4, raw_logprobs=True)
    [out] = driver.generate([PROMPT], 3, sampling=sampling, logprob_options=options)
    expected = oracle_logprobs(oracle, PROMPT + out.tokens)[len(PROMPT) - 1 :]
    for step, token in enumerate(out.tokens):
        assert out.logprobs[step] == pytest.approx(expected[step, token].item(), abs=1e-3)
        assert [id_ for id_, _ in out.top[step]] == expected[step].topk(4).indices.tolist()


@pytest.mark.parametrize("chunk", [None, 1, 33])
def test_a_prompt_is_scored_without_generating(driver, oracle, chunk):
    prompt = [(7 * i) % 300 + 4 for i in range(100)]
    options = LogprobOptions(prompt_logprobs=True, top_n=1)
    other, out = driver.generate([PROMPT, prompt], 0, chunk=chunk, logprob_options=options)
    expected = oracle_logprobs(oracle, prompt)[:-1]
    assert (out.tokens, out.finish) == ([], FinishReason.LENGTH)
    assert len(other.prompt_logprobs) == len(PROMPT) - 1
    assert out.prompt_logprobs == pytest.approx(expected[range(99), prompt[1:]].tolist(), abs=1e-3)
    assert [top[0][0] for top in out.prompt_top] == expected.argmax(-1).tolist()


def test_the_watermark_keeps_to_each_tokens_green_list(tiny_llama):
    driver = Driver(tiny_llama, device="cpu", watermark_delta=50.0, watermark_gamma=0.25)
    [out] = driver.generate([PROMPT], 12, sampling=SamplingParams(watermark=True))
    for previous, token in zip([PROMPT[-1], *out.tokens], out.tokens, strict=False):
        generator = torch.Generator().manual_seed(15485863 * previous)
        assert token in torch.randperm(320, generator=generator)[:80]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"temperature": 1, "top_k": 2**62},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "typical_p": 1e-300},
        {"temperature": 1, "min_p": 1e-300},
        {"repetition_penalty": 1e-300},
        {"temperature": 1e-300, "repetition_penalty": 1e300},
    ],
)
def test_extreme_values_still_give_tokens(driver, extreme):
    [out] = driver.generate([PROMPT], 4, sampling=SamplingParams(**extreme))
    assert (len(out.tokens), out.error) == (4, None)
    assert all(map(math.isfinite, out.logprobs))


@pytest.mark.parametrize("grammar", [None, Grammar(GrammarKind.REGEX, "[0-9]+")])
def test_logits_that_are_not_finite_fail_their_own_row_only(driver, grammar):
    """The error names the logits, and does not blame a grammar."""
    [alone] = driver.generate([PROMPT], 4)
    [digit] = driver.tokenizer.encode("7")
    each = [{"sampling": SamplingParams(logit_bias=((digit, math.nan),)), "grammar": grammar}, {}]
    bad, good = driver.generate([PROMPT, PROMPT], 4, each=each)
    assert "not finite" in bad.error
    assert bad.tokens == []
    assert good == alone


def test_an_eos_token_finishes_the_request(driver):
    [free] = driver.generate([PROMPT], 6)
    [ended] = driver.generate([PROMPT], 6, eos_token_ids=(free.tokens[2],))
    assert ended.tokens == free.tokens[: free.tokens.index(free.tokens[2]) + 1]
    assert (free.finish, ended.finish) == (FinishReason.LENGTH, FinishReason.EOS)
