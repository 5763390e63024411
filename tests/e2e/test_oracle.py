"""Real weights on the default back end, against transformers in fp32."""

import pytest
import torch

from tests.e2e.prompts import varied_prompts
from tests.support.runner import Driver
from tests.support.tiny import load_oracle, oracle_logprobs
from tgi_py.protocol.request import LogprobOptions

NEW_TOKENS = 12
TOLERANCE = 0.05


@pytest.mark.parametrize(
    ("model", "max_tokens"),
    [
        ("smollm", 511),
        ("gpt2", 257),
        pytest.param("smollm", 2000, marks=pytest.mark.slow),
        pytest.param("gpt2", 1000, marks=pytest.mark.slow),
    ],
)
def test_logprobs_and_greedy_tokens(request, model, max_tokens):
    folder = request.getfixturevalue(model)
    driver, oracle = Driver(folder, device="cpu"), load_oracle(folder)
    prompts = varied_prompts(driver.tokenizer.encode, max_tokens)
    assert (len(prompts), max(map(len, prompts))) == (20, max_tokens)

    outs = driver.generate(
        prompts, NEW_TOKENS, logprob_options=LogprobOptions(prompt_logprobs=True, top_n=1)
    )
    worst = 0.0
    for prompt, out in zip(prompts, outs, strict=True):
        ids = prompt + out.tokens
        expected = oracle_logprobs(oracle, ids)[:-1]
        ours = torch.tensor(out.prompt_logprobs + out.logprobs)
        worst = max(worst, (ours - expected[range(len(ours)), ids[1:]]).abs().max().item())

        greedy = torch.tensor([top[0][0] for top in out.prompt_top] + out.tokens)
        best, likeliest = expected.topk(2)
        clear = best[:, 0] - best[:, 1] > TOLERANCE
        assert torch.equal(greedy[clear], likeliest[clear, 0])
    print(f"largest difference in a logprob: {worst:.4f}")
    assert worst < TOLERANCE
