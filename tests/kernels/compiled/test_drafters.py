"""Each kind of drafter as an H100 would run it: compiled code, in graphs, on the CUDA stand-in."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from tests.models.compare import distance, prompt
from tests.shard.speculation.drafting import drafting
from tests.shard.speculation.heads import Mtp, random_medusa, write_medusa
from tests.support.cuda import FakeCuda
from tests.support.ptx import install
from tests.support.tiny import load_oracle, make_tiny
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import CudaRuntime
from tgi_py.protocol.request import LogprobOptions
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.speculation.acceptance import Acceptance

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda"),
]

TOLERANCE = 0.05  # of a logit, in fp16
SIZES = {"max_batch_size": 2, "max_batch_prefill_tokens": 16, "max_batch_total_tokens": 1024}


# Each gives a model, its flags, and in plain torch the drafter's logits after (tokens, drafts).


def draft_model(folder):
    """The model drafts for itself, so that drafts are accepted."""
    oracle = load_oracle(make_tiny(folder, num_hidden_layers=1))

    def logits(tokens, drafts):
        return oracle(torch.tensor([tokens + drafts])).logits[0, -1]

    return folder, {"draft_model": str(folder)}, logits


def medusa(folder):
    model, tensors = make_tiny(folder / "model", num_hidden_layers=1), random_medusa(False)
    oracle = load_oracle(model)

    def logits(tokens, drafts):
        x = oracle.model(torch.tensor([tokens[:-1]])).last_hidden_state[0, -1]
        weight, bias = (tensors[f"{len(drafts)}.0.linear.{name}"] for name in ("weight", "bias"))
        return oracle.lm_head(x + F.silu(F.linear(x, weight, bias)))

    return model, {"draft_model": write_medusa(folder / "heads", model, tensors)}, logits


def mtp(folder):
    head = Mtp(folder, "qwen3_5")
    return head.folder, {}, partial(head.logits, load_oracle(head.folder))


def record_passes(proposer):
    """Returns a list that gets (tokens, drafts, logits) for each of the drafter's outputs."""
    draft, passes = proposer._draft, []

    def recorded(so_far):
        drafted = draft(so_far)
        rows = zip(drafted, proposer._model_runner.logits.cpu(), strict=False)
        passes.extend((list(each.tokens), list(so_far[each]), logits) for each, logits in rows)
        return drafted

    proposer._draft = recorded
    return passes


@pytest.mark.parametrize("make", [draft_model, medusa, mtp])
def test_its_logits_are_right_and_nothing_compiles_after_the_warm_up(tmp_path, make):
    folder, flags, expected_logits = make(tmp_path)
    device, prompts = install(90), [prompt(2), prompt(21)]  # the second comes in two chunks
    always_drafts = patch.multiple(Acceptance, update=lambda *_, **__: None, of=lambda *_: 1.0)
    with FakeCuda() as cuda, always_drafts:
        ops = TritonOps(CudaRuntime(cuda.device, 1.0), torch.float16, torch.float16, (2,))
        driver = drafting(folder, ops=ops, speculate=2, **SIZES | flags)
        cuda.context.synchronize()
        warm, captures, replays = set(device.launched), cuda.captures, cuda.replays
        passes = record_passes(driver.worker.proposer)
        with patch.object(ModelRunner, "_forward", side_effect=AssertionError("an eager step")):
            outs = driver.generate(prompts, 7, logprob_options=LogprobOptions(top_n=2))

    assert not {kernel.name for kernel in set(device.launched) - warm}
    assert cuda.captures == captures and cuda.replays - replays > driver.steps
    assert distance(load_oracle(folder), prompts, outs, prompt_logprobs=False) < TOLERANCE
    assert {(tokens[0], len(drafts)) for tokens, drafts, _ in passes} == {
        (ids[0], depth) for ids in prompts for depth in (0, 1)
    }
    with torch.no_grad():
        for tokens, drafts, logits in passes:
            expected = expected_logits(tokens, drafts)
            torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
    assert driver.num_draft_tokens and (driver.num_accepted_drafts or make is not draft_model)
