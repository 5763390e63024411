"""SmolLM2-135M-Instruct answers a sampled chat over HTTP, on the code that an H100 would run."""

from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from tests.support import compiled_shard
from tests.support.runner import Driver
from tests.support.server import serve
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.protocol.request import LogprobOptions

PATIENCE = 3600  # seconds
ALTERNATIVES = 4
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Define photosynthesis."},
    ],
    "temperature": 0.8,
    "top_p": 0.95,
    "seed": 1,
    "max_tokens": 4,
    "logprobs": True,
    "top_logprobs": ALTERNATIVES,
}
KERNELS = {
    *("_read_tokens", "_angles", "_gather", "_norm", "_rope_store", "_attend", "_merge"),
    *("_activate", "_sample", "_write_tokens"),
}


def reference(folder, dtype, quantize):
    ops = ReferenceOps("cpu", dtype)
    with patch("tgi_py.models.load.choose_ops", return_value=(ops, "")):
        return Driver(folder, quantize=quantize, max_batch_total_tokens=2048, max_total_tokens=64)


def logprobs_of(driver, prompt, answer, scored):
    """Of the ids `scored[i]` at each place i of the answer."""
    texts = [[*prompt, *answer[:place], token] for place, ids in enumerate(scored) for token in ids]
    outs = driver.generate(texts, 1, logprob_options=LogprobOptions(prompt_logprobs=True))
    return torch.tensor([out.prompt_logprobs[-1] for out in outs])


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize("quantize", [None, "int4"], ids=["bf16", "int4"])
def test_a_sampled_chat_has_the_references_logprobs(smollm, tmp_path, quantize):
    flags = ("--max-total-tokens", 64, "--max-batch-size", 4, "--shard-timeout", PATIENCE)
    flags += ("--quantize", quantize) if quantize else ()
    env = {compiled_shard.VARIABLE: tmp_path / "kernels"}
    with serve(smollm, *flags, module=compiled_shard.MODULE, env=env, patience=PATIENCE) as server:
        prompt = [t["id"] for t in server.post("/chat_tokenize", CHAT).json["tokenize_response"]]
        reply = server.post("/v1/chat/completions", CHAT)
        assert reply.status == 200, reply.text
    launched = set((tmp_path / "kernels").read_text().split())
    assert launched >= KERNELS | ({"_multiply", "_sum_parts"} if quantize else set())

    exact = reference(smollm, torch.float32, quantize)
    id_of = {exact.tokenizer.token_bytes(i): i for i in range(exact.capabilities.vocab_size)}
    [choice] = reply.json["choices"]
    places = [[token, *token["top_logprobs"]] for token in choice["logprobs"]["content"]]
    scored = [[id_of[bytes(token["bytes"])] for token in place] for place in places]
    answer = [ids[0] for ids in scored]
    assert len(answer) == CHAT["max_tokens"]
    assert max(answer) > 8192, "the sampler reads 8,192 logits at a time"

    ours = torch.tensor([token["logprob"] for place in places for token in place])
    expected = logprobs_of(exact, prompt, answer, scored)
    rounded = logprobs_of(reference(smollm, torch.bfloat16, quantize), prompt, answer, scored)
    # The yardstick is what bf16 costs plain torch on these very tokens. The kernels round at other
    # places, so their errors are another sample of about that size.
    errors, explained = (ours - expected).abs(), (rounded - expected).abs()
    drawn = errors[:: 1 + ALTERNATIVES]
    print(
        f"{choice['message']['content']!r} {answer}: the drawn tokens are off by at most "
        f"{drawn.max():.4f}, and all by {errors.mean():.4f} on average; torch in bf16 is off by at "
        f"most {explained.max():.4f}, and by {explained.mean():.4f} on average"
    )
    assert drawn.max() <= explained.max() < 0.5
    assert errors.mean() <= 2 * explained.mean() and errors.max() <= 2 * explained.max()
