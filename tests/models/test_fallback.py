"""Models of other families, through transformers."""

import math

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests.models.compare import TOLERANCE, distance, error_of, generate_scored, prompt, resaved
from tests.support.runner import Driver
from tgi_py.errors import Fault
from tgi_py.protocol.request import LogprobOptions
from tgi_py.specs import FAMILIES
from tgi_py.specs.caches import CacheCosts, PoolSizes

OWN_CODE = """
from transformers import OlmoConfig, OlmoForCausalLM

class HomeConfig(OlmoConfig):
    model_type = "homemade"

class HomeModel(OlmoForCausalLM):
    config_class = HomeConfig
"""
HOMEMADE = {
    "model_type": "homemade",
    "auto_map": {"AutoConfig": "home.HomeConfig", "AutoModelForCausalLM": "home.HomeModel"},
}


BAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16, "attn_layer_indices": [1]}


@pytest.mark.parametrize(("family", "changes"), [("olmo", {}), ("bamba", BAMBA)])
def test_a_causal_model_in_chunks_and_beside_another(tiny, family, changes):
    assert error_of(*tiny(family, **changes)) < TOLERANCE


def recorded(folder, oracle):
    """A driver, its oracle, and a list of each forward pass's tokens and rows of logits."""
    driver, passes = Driver(folder), []

    def record(module, arguments, keywords, output):
        passes.append((keywords["input_ids"].shape[1], output.logits.shape[1]))

    driver.model._module.register_forward_hook(record, with_kwargs=True)
    return driver, oracle, passes


@pytest.fixture
def recurrent(tiny, monkeypatch):
    monkeypatch.delitem(FAMILIES, "mamba")
    return recorded(*tiny("mamba"))


def test_each_token_runs_once_and_a_chunk_makes_one_row_of_logits(tiny):
    driver, _, passes = recorded(*tiny("olmo"))
    driver.generate([prompt(20)], 3, chunk=8)
    assert passes[:5] == [(8, 1), (8, 1), (4, 1), (1, 1), (1, 1)]


def test_a_recurrent_prefill_runs_once_and_makes_one_row_of_logits(recurrent):
    driver, oracle, passes = recurrent
    outs = driver.generate([prompt(50)], 3, chunk=8, logprob_options=LogprobOptions(top_n=5))
    assert passes[:3] == [(50, 1), (1, 1), (1, 1)]
    assert distance(oracle, [prompt(50)], outs, prompt_logprobs=False) < TOLERANCE

    passes.clear()  # and so does one that resumes after a preemption
    resumed = {"tokens": prompt(50) + outs[0].tokens[:2]}
    [rest] = driver.generate([prompt(50)], 3, chunk=17, each=[resumed])
    assert (passes[0], rest.tokens) == ((52, 1), outs[0].tokens[2:])


def test_a_recurrent_prompt_that_is_scored_runs_each_token_once(recurrent):
    driver, oracle, passes = recurrent
    assert distance(oracle, [prompt(30)], generate_scored(driver, [prompt(30)], 1)) < TOLERANCE
    assert sum(tokens for tokens, _ in passes) == 30


def test_a_config_whose_layers_differ(tiny, monkeypatch):
    pytest.importorskip("transformers", "5.27", reason="older configs do not say so")
    monkeypatch.delitem(FAMILIES, "gemma4_text", raising=False)
    sizes = {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    folder, oracle = tiny(
        "gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes
    )
    assert oracle.config.is_heterogeneous
    driver = Driver(folder)
    assert driver.model.cache_costs == CacheCosts(2 * 2 * (16 + 32) * 4)
    assert distance(oracle, [prompt(20)], generate_scored(driver, [prompt(20)])) < TOLERANCE


def test_it_says_what_it_cannot_do(tiny, caplog):
    can = Driver(tiny("olmo")[0]).capabilities
    assert (can.prefix_caching, can.max_drafts, can.adapter_slots) == (False, 0, 0)
    assert "through transformers: slower" in caplog.text


def test_caches_that_give_way_to_the_budget_are_rebuilt(tiny):
    driver = Driver(tiny("olmo")[0])
    prompts = [prompt(20), prompt(9)]
    roomy = driver.generate(prompts, 5)
    driver.model.allocate_cache(PoolSizes())
    assert [out.tokens for out in driver.generate(prompts, 5)] == [out.tokens for out in roomy]


def test_flan_t5_gives_the_tokens_and_logprobs_of_generate(flan_t5):
    driver, oracle = Driver(flan_t5), AutoModelForSeq2SeqLM.from_pretrained(flan_t5)
    texts = ["Translate to German: My house is small and old.", "What is the capital of France?"]
    prompts = [driver.tokenizer.encode(text) for text in texts]
    report = LogprobOptions(prompt_logprobs=True)
    outs = driver.generate(prompts, 8, chunk=5, eos_token_ids=(1,), logprob_options=report)
    for ids, out in zip(prompts, outs, strict=True):
        expected = oracle.generate(
            torch.tensor([ids]), max_new_tokens=8, output_scores=True, return_dict_in_generate=True
        )
        assert out.tokens == expected.sequences[0, 1:].tolist()
        logprobs = [float(scores.log_softmax(-1).max()) for scores in expected.scores]
        assert out.logprobs == pytest.approx(logprobs, abs=TOLERANCE)
        assert all(map(math.isnan, out.prompt_logprobs))

    # After a preemption, the encoder still reads the prompt alone.
    resumed = {"tokens": prompts[0] + outs[0].tokens[:3]}
    [rest] = driver.generate(prompts[:1], 8, chunk=4, each=[resumed], eos_token_ids=(1,))
    assert rest.tokens == outs[0].tokens[3:]


def test_a_repositorys_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    source, oracle = tiny("olmo")
    folder, ran = resaved(source, tmp_path / "model", HOMEMADE), tmp_path / "ran"
    (folder / "home.py").write_text(f"{OWN_CODE}\nopen({str(ran)!r}, 'w').close()\n")
    with pytest.raises(Fault, match="pass --trust-remote-code"):
        Driver(folder)
    assert not ran.exists()
    assert error_of(folder, oracle, trust_remote_code=True) < TOLERANCE
    assert ran.exists()


def test_it_never_serves_with_a_weight_unfilled(tiny, tmp_path):
    def without_one(tensors):
        del tensors["model.layers.1.mlp.up_proj.weight"]
        return tensors

    with pytest.raises(Fault, match=r"layers\.1\.mlp\.up_proj.*missing-tensors"):
        Driver(resaved(tiny("olmo")[0], tmp_path, tensors=without_one))


def test_a_model_that_transformers_does_not_know_is_named(tiny, tmp_path):
    with pytest.raises(Fault, match=r"nonesuch.*fallback-failed"):
        Driver(resaved(tiny("olmo")[0], tmp_path, {"model_type": "nonesuch"}))
