"""Draft models. A model that drafts for itself is always right, unless its caches are wrong."""

import itertools
import math

import pytest
import torch

from tests.models.compare import prompt, resaved
from tests.models.rows.table import ROWS
from tests.shard.speculation.drafting import (
    FLAGS,
    PLAIN,
    SAMPLED,
    assert_exact,
    chat,
    count_passes,
    drafting,
    run,
)
from tests.support.overlap import as_a_gpu
from tests.support.runner import Driver, SchedulerLoop
from tests.support.tiny import VOCAB_SIZE, make_tiny
from tgi_py.protocol.request import SamplingParams
from tgi_py.shard.speculation.draft_runner import Draft

TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def noisy_copy(source, folder):
    """A model that agrees with `source` on about half of its tokens."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(tensors):
        return {
            name: tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=generator))
            for name, tensor in tensors.items()
        }

    return str(resaved(source, folder, tensors=add_noise))


def resized(source, folder, vocab_size):
    """The same model, with its tables cut, or padded by copies of their first rows."""

    def resize(tensors):
        return tensors | {name: tensors[name].repeat(2, 1)[:vocab_size] for name in TABLES}

    return str(resaved(source, folder, {"vocab_size": vocab_size}, tensors=resize))


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    return str(make_tiny(tmp_path_factory.mktemp("other"), seed=1))


slow = pytest.mark.slow


@pytest.mark.parametrize(
    "row",
    ["gemma3", "qwen3_5", *(pytest.param(row, marks=slow) for row in ("mamba2", "deepseek_v3"))],
)
def test_its_caches_survive_hits_preemption_and_rejected_drafts(tmp_path, row):
    family, changes, _ = ROWS[row]
    folder = make_tiny(tmp_path / "model", family, **changes)
    driver = drafting(folder, draft_model=str(folder))
    assert chat(driver) == chat(driver, **PLAIN)
    assert driver.num_accepted_drafts == driver.num_draft_tokens > 50

    driver.num_accepted_drafts = driver.num_draft_tokens = 0
    driver.worker.proposer._draft = checked_and_spoilt(driver, folder)
    run(SchedulerLoop(driver), [prompt(9)], 40)
    assert 0 < driver.num_accepted_drafts < driver.num_draft_tokens


def checked_and_spoilt(driver, folder):
    """Each draft must be what the model gives for the whole text. Every third is then changed."""
    fresh, draft = Driver(folder, **FLAGS | {"speculate": 0}), driver.worker.proposer._draft
    counter = itertools.count(1)

    def checked(so_far):
        drafts = draft(so_far)
        for request, (token, confidence) in drafts.items():
            [out] = fresh.generate([request.tokens + so_far[request]], 1)
            assert out.tokens == [token]
            assert math.log(confidence) == pytest.approx(out.logprobs[0], abs=1e-4)
            # Full confidence makes the chains long, so that wrong tokens enter its caches.
            drafts[request] = Draft(token ^ (next(counter) % 3 == 0), 1.0)
        return drafts

    return checked


@pytest.mark.parametrize("adjust", [None, as_a_gpu], ids=["in turn", "overlapped"])
def test_drafts_change_no_answer(tiny_llama, tmp_path, adjust):
    flags = {"draft_model": noisy_copy(tiny_llama, tmp_path), "adjust": adjust}
    assert_exact(drafting(tiny_llama, with_ngrams=True, **flags))


def test_a_quantised_draft_model_is_the_default_on_a_cpu(tiny_llama):
    driver = drafting(tiny_llama, draft_model=str(tiny_llama), dtype=None)
    assert driver.load.draft_spec.scheme.name == "int8" and not driver.load.spec.scheme
    assert chat(driver) == chat(driver, **PLAIN)
    assert driver.num_accepted_drafts > driver.num_draft_tokens / 2


def test_a_prefix_hit_serves_the_draft_model_only_where_it_ran(tiny_llama):
    driver = drafting(tiny_llama, draft_model=str(tiny_llama))
    runner, starts = driver.worker.proposer._runner, []
    run_pass = runner.run
    runner.run = lambda rows: starts.extend(row.start for row in rows.values()) or run_pass(rows)
    loop, ids = SchedulerLoop(driver), prompt(100)

    run(loop, [ids], 1)  # too short to draft for
    assert not starts
    for expected in (0, 96):
        run(loop, [ids], 24)
        assert starts[0] == expected
        starts.clear()
    assert driver.num_cached_tokens == 2 * 96
    assert driver.num_accepted_drafts == driver.num_draft_tokens


def test_a_long_prompt_is_caught_up_with_over_several_steps(tiny_llama):
    driver = drafting(tiny_llama, draft_model=str(tiny_llama), max_batch_prefill_tokens=64)
    driver.generate([prompt(400)], 60)
    assert driver.num_accepted_drafts == driver.num_draft_tokens > 30


def test_a_useless_draft_model_backs_off_and_is_still_probed(tiny_llama, other_llama):
    driver = drafting(tiny_llama, draft_model=other_llama)
    passes = count_passes(driver)
    driver.generate([prompt(9)], 200, sampling=SAMPLED)
    passes.clear()
    driver.num_draft_tokens = 0
    driver.generate([prompt(10)], 400, sampling=SAMPLED)
    # A pass costs a twentieth of a step, and verifying a draft about a fiftieth.
    assert 0 < len(passes) / 20 + driver.num_draft_tokens / 50 < 0.03 * 400


def test_it_starts_again_once_its_drafts_are_good(tiny_llama):
    driver = drafting(tiny_llama, draft_model=str(tiny_llama))
    acceptance = driver.worker.proposer._acceptance
    for confidence in (0.1, 0.2, 0.4, 0.6, 0.8, 1.0) * 200:
        acceptance.update(confidence, accepted=False)
    driver.generate([prompt(9)], 200, sampling=SAMPLED)
    assert driver.num_accepted_drafts > 100


def test_nothing_is_drafted_where_it_cannot_pay(tiny_llama):
    crowded = drafting(tiny_llama, draft_model=str(tiny_llama), max_batch_prefill_tokens=512)
    passes = count_passes(crowded)
    crowded.generate([prompt(5 + i) for i in range(16)], 12)
    assert not passes

    as_large = Driver(tiny_llama, draft_model=str(tiny_llama), **FLAGS)
    passes = count_passes(as_large)
    as_large.generate([prompt(5)], 40)
    assert not passes


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 20, VOCAB_SIZE + 64])
def test_tables_of_another_size(tiny_llama, tmp_path, vocab_size):
    """Tokens that the draft model lacks come up, and so do tokens that only it has."""
    driver = drafting(tiny_llama, draft_model=resized(tiny_llama, tmp_path, vocab_size))
    sampling = SamplingParams(temperature=0.5, seed=1, logit_bias=((VOCAB_SIZE - 1, 1.0),))
    prompts = [[5, 6, 7], [8, 9], [VOCAB_SIZE - 1, 9]]
    expected = run(SchedulerLoop(driver, **PLAIN), prompts, 60, sampling=sampling)
    assert run(SchedulerLoop(driver), prompts, 60, sampling=sampling) == expected
    assert driver.num_accepted_drafts


def test_it_stops_at_its_own_last_position(tiny_llama, tmp_path):
    folder = make_tiny(tmp_path, "gpt2", max_position_embeddings=24)
    driver = drafting(tiny_llama, draft_model=str(folder), kernels="reference")
    passes = count_passes(driver)
    [out] = driver.generate([prompt(9)], 30)
    assert passes and len(out.tokens) == 30
