"""`allowed_token_ids`, `bad_words` and `min_tokens` in a worker, against transformers."""

import pytest
import torch

from tests.support.runner import Driver
from tgi_py.protocol.request import (
    FinishReason,
    Grammar,
    GrammarKind,
    LogprobOptions,
    SamplingParams,
)

PROMPT = [5, 80, 81, 80, 200, 7, 90]
END = 63  # the last bit of a mask's word
LIKED = ((40, 60.0), (41, 40.0), (END, 20.0))  # so that the output repeats, and drafts are made


def expected_tokens(oracle, num_tokens, bias=LIKED, **options):
    ids = oracle.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=num_tokens,
        do_sample=False,
        eos_token_id=END,
        pad_token_id=0,
        sequence_bias=[[[token], value] for token, value in bias],
        **options,
    )
    return ids[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module", params=["auto", pytest.param("reference", marks=pytest.mark.slow)])
def drafting(request, tiny_llama):
    return Driver(tiny_llama, device="cpu", dtype="float32", kernels=request.param, speculate=4)


def test_filters_hold_through_drafts_preemption_and_repeated_steps(drafting, oracle):
    bad_words = ((40,) * 27, (40, 41, 40, 40, 41), (7,))
    eager_to_end = ((END, 60.0), (40, 40.0))
    allowed = (31, 32, 41, 319)
    cases = [
        (
            SamplingParams(logit_bias=LIKED, bad_words=bad_words),
            expected_tokens(oracle, 90, bad_words_ids=list(map(list, bad_words))),
        ),
        (
            SamplingParams(logit_bias=eager_to_end, min_tokens=77),
            expected_tokens(oracle, 90, eager_to_end, min_new_tokens=77),
        ),
        (
            SamplingParams(logit_bias=LIKED, allowed_token_ids=allowed),
            expected_tokens(oracle, 90, prefix_allowed_tokens_fn=lambda *_: list(allowed)),
        ),
        (SamplingParams(logit_bias=LIKED), [40] * 90),
    ]
    assert cases[1][1] == [40] * 77 + [END]
    each = [{"sampling": sampling} for sampling, _ in cases]
    blocks = 200 // drafting.capabilities.block_size + 1
    for repeats in (0, 8):
        outs = drafting.generate(
            [PROMPT] * 4, 90, each=each, eos_token_ids=(END,), blocks=blocks, repeats=repeats
        )
        assert [out.tokens for out in outs] == [tokens for _, tokens in cases]
    assert drafting.num_preemptions
    for sampling, tokens in cases[:2]:  # alone, since a small batch drafts the most
        drafting.num_accepted_drafts = drafting.num_draft_tokens = 0
        [out] = drafting.generate([PROMPT], 90, sampling=sampling, eos_token_ids=(END,))
        assert out.tokens == tokens
        assert 0 < drafting.num_accepted_drafts < drafting.num_draft_tokens


def test_a_bad_word_that_starts_in_the_prompt_is_not_one(driver):
    sampling = SamplingParams(logit_bias=LIKED, bad_words=((PROMPT[-1], 40),))
    assert driver.generate([PROMPT], 1, sampling=sampling)[0].tokens == [40]


@pytest.mark.parametrize(("pattern", "is_long"), [("a+", True), ("a", False)])
def test_min_tokens_holds_a_grammar_open_only_while_it_can_go_on(driver, pattern, is_long):
    ends = driver.tokenizer.eos_token_ids
    [out] = driver.generate(
        [PROMPT],
        20,
        sampling=SamplingParams(logit_bias=((ends[0], 99.0),), min_tokens=6),
        grammar=Grammar(GrammarKind.REGEX, pattern),
        eos_token_ids=ends,
    )
    assert (out.finish, len(out.tokens)) == (FinishReason.EOS, 7 if is_long else 2)


@pytest.mark.parametrize("raw", [False, True])
def test_filters_that_allow_nothing_fail_their_own_request(driver, raw):
    sampling = SamplingParams(allowed_token_ids=(40,), bad_words=((40, 40),))
    each = [{"sampling": sampling, "logprob_options": LogprobOptions(raw_logprobs=raw)}, {}]
    stuck, other = driver.generate([PROMPT] * 2, 4, each=each)
    assert (stuck.tokens, "allow no next token" in stuck.error) == ([40], True)
    assert other == driver.generate([PROMPT], 4)[0]
