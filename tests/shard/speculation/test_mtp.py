"""The MTP heads of Qwen3.5, Qwen3-Next, DeepSeek-V3 and GLM."""

from functools import partial

import pytest
import torch

from tests.models.compare import TOLERANCE
from tests.models.vision.prompts import image_prompt, text
from tests.shard.speculation.drafting import PLAIN, assert_exact, drafting, worst_logit_error
from tests.shard.speculation.heads import CYCLE, HIDDEN, MTP_ROWS, Mtp, edit, noise
from tests.support.loading import prepare_load
from tests.support.overlap import as_a_gpu
from tests.support.runner import SchedulerLoop
from tests.support.tiny import load_oracle
from tests.support.tiny_vision import make_tiny_vision, random_pixels
from tgi_py.front.startup import memory_check
from tgi_py.protocol.request import LogprobOptions, SamplingParams


def rows(*quick):
    marked = (
        row if row in quick else pytest.param(row, marks=pytest.mark.slow) for row in MTP_ROWS
    )
    return pytest.mark.parametrize("row", list(marked))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return Mtp(tmp_path_factory.mktemp("counter"), "qwen3_5", counts=True).folder


@rows("qwen3_5", "deepseek_v3")
def test_logits_match_plain_torch(tmp_path, row):
    mtp = Mtp(tmp_path, row)
    expected = partial(mtp.logits, load_oracle(mtp.folder))
    assert worst_logit_error(drafting(mtp.folder), expected) < TOLERANCE


@rows("qwen3_5", "glm4_moe")
def test_a_head_that_is_right_is_accepted(tmp_path, row):
    driver = drafting(Mtp(tmp_path, row, counts=True, strength=2).folder)
    outs = driver.generate([CYCLE[:3], CYCLE[9:20]], 41)
    assert [out.tokens for out in outs] == [CYCLE[3:44], CYCLE[20:61]]
    assert driver.num_accepted_drafts == driver.num_draft_tokens > 60


@pytest.mark.parametrize("adjust", [None, as_a_gpu], ids=["in turn", "overlapped"])
def test_drafts_change_no_answer(counter, adjust):
    assert_exact(drafting(counter, adjust=adjust, with_ngrams=True), (CYCLE * 2)[:70])


def test_beside_a_vision_tower(tmp_path):
    """Qwen3.5 as it is published: the head lies outside the text model's prefix."""

    def add_head(tensors):
        inside = {name.partition("layers.1.")[2]: name for name in tensors if "language_" in name}
        head = {f"mtp.layers.0.{own}": tensors[name] for own, name in inside.items() if own}
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            head[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN)
        return tensors | head | {"mtp.fc.weight": noise(HIDDEN, 2 * HIDDEN, seed=0) / 10}

    driver = drafting(edit(make_tiny_vision(tmp_path, "qwen3_5")[0], add_head))
    prompt = image_prompt(driver.model.vision, text(2), random_pixels("qwen3_5", 0), text(3))
    sampling, outs = SamplingParams(logit_bias=((9, 100.0),)), []
    for limits in ({}, PLAIN):
        loop = SchedulerLoop(driver, **limits)
        outs.append(loop.add(prompt.request(16, sampling=sampling)))
        loop.finish()
    assert outs[0] == outs[1] and driver.num_accepted_drafts


def test_a_prompt_that_is_only_scored_has_no_next_token_to_read(counter):
    driver = drafting(counter, kernels="reference")
    driver.worker.proposer._model_runner.inputs.history.fill_(2**30)
    options = LogprobOptions(prompt_logprobs=True)
    [out] = driver.generate([CYCLE[:5]], 0, logprob_options=options)
    assert (out.error, len(out.prompt_logprobs)) == (None, 4)


def test_it_is_on_unless_a_flag_or_a_draft_model_says_otherwise(counter):
    def has_mtp(**flags):
        return prepare_load(counter, **{"speculate": None} | flags)[0].spec.mtp is not None

    assert has_mtp()
    assert not (has_mtp(mtp=False) or has_mtp(speculate=0) or has_mtp(draft_model=str(counter)))


def test_an_incomplete_head_is_left_out(tmp_path, caplog):
    folder = Mtp(tmp_path, "qwen3_5").folder
    edit(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "mtp.norm.weight"})
    assert prepare_load(folder, speculate=None)[0].spec.mtp is None
    assert "The MTP head is not used: mtp.norm.weight is missing" in caplog.text


def test_a_head_that_does_not_fit_is_left_out(counter, monkeypatch, caplog):
    estimates, estimate = [], memory_check.MemoryCheck.estimate

    def recorded(check):
        estimates.append(estimate(check))
        return estimates[-1]

    monkeypatch.setattr(memory_check.MemoryCheck, "estimate", recorded)
    prepare_load(counter, speculate=None, device="cpu")
    monkeypatch.setattr(memory_check, "available_memory", lambda: estimates[0].needed - 1)
    assert prepare_load(counter, speculate=None, device="cpu")[0].spec.mtp is None
    assert "The MTP head is not used: it needs" in caplog.text
