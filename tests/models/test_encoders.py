"""Encoders, and decoders as classifiers, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.test_shards import split  # noqa: F401
from tests.support.runner import Driver
from tests.support.tiny_encoders import (
    ENCODERS,
    SEQUENCE,
    TOKEN,
    make_model,
    pool,
    prompts,
    run_oracle,
    write_json,
)
from tgi_py.specs.families import encoders

EXACT = {"kernels": "reference", "dtype": "float32"}
TEXTS = prompts(1, 9, 150, 4)
MODERN = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}


def assert_matches(results, oracle, texts=TEXTS, tolerance=5e-5):
    for ids, result in zip(texts, results, strict=True):
        torch.testing.assert_close(result, run_oracle(oracle, ids), atol=tolerance, rtol=0)


def test_every_encoder_family_is_tested():
    assert ENCODERS.keys() == encoders.ENCODERS.keys()


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForMaskedLM"])
@pytest.mark.parametrize("family", ENCODERS)
def test_hidden_states_and_their_mean(tmp_path, family, auto_class, caplog):
    folder, oracle = make_model(tmp_path, family, auto_class)
    driver = Driver(folder, **EXACT)
    assert "mean pooling" in caplog.text and "skipped" not in caplog.text
    states = pool(driver, TEXTS, per_token=True)
    assert_matches(states, oracle.base_model)
    torch.testing.assert_close(pool(driver, TEXTS), [each.mean(0) for each in states])
    assert driver.steps == 2, "each call's inputs share one step"


@pytest.mark.parametrize("auto_class", [SEQUENCE, TOKEN])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ENCODERS),
        ("modernbert", MODERN | {"classifier_pooling": "mean"}),
        *((family, {}) for family in ("qwen3", "gpt2")),
    ],
)
def test_classifiers(tmp_path, family, changes, auto_class):
    folder, oracle = make_model(tmp_path, family, auto_class, num_labels=3, **changes)
    driver = Driver(folder, **EXACT)
    assert driver.load.spec.task.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert_matches(pool(driver, TEXTS), oracle)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),
        ("opt", {"word_embed_proj_dim": 32}),
        pytest.param(
            "qwen3_next", {"num_hidden_layers": 4, "num_experts": 12}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_decoder_scores_its_last_token_that_is_not_padding(tmp_path, family, changes):
    folder, oracle = make_model(tmp_path, family, SEQUENCE, num_labels=1, **changes)
    driver, (text,) = Driver(folder, **EXACT), prompts(70)
    texts = [text, text + [0] * 40, text + [0] * 40, [0, 0], text[:50] + text]
    assert driver.load.spec.task.kind == "rerank"
    assert_matches(pool(driver, texts, limits={"max_step_tokens": 24}), oracle, texts, 2e-4)
    assert driver.num_cached_tokens, "a causal model has a prefix cache"


def test_token_types(tmp_path):
    folder, oracle = make_model(tmp_path, "bert", SEQUENCE)
    driver, (text,), types = (
        Driver(folder, max_batch_size=1, **EXACT),
        prompts(9),
        [0] * 4 + [1] * 5,
    )
    pair, single = pool(driver, [text, text], [{"token_types": tuple(types)}, {}])
    torch.testing.assert_close(pair, run_oracle(oracle, text, token_type_ids=types))
    torch.testing.assert_close(single, run_oracle(oracle, text))  # in the slot that the pair left


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_positions_pass_over_a_pad_token_and_reach_the_last_row(tmp_path, family):
    folder, oracle = make_model(tmp_path, family)
    driver, texts = Driver(folder, **EXACT), [[5, 1, 6, 1, 1, 7], *prompts(198)]
    assert driver.capabilities.max_length == 198
    assert_matches(pool(driver, texts, per_token=True), oracle, texts)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3_text", {"use_bidirectional_attention": True}), ("llama", {"is_causal": False})],
)
def test_a_decoder_that_attends_both_ways(tmp_path, family, changes):
    folder, oracle = make_model(tmp_path, family, **changes)
    assert_matches(pool(Driver(folder, **EXACT), TEXTS, per_token=True), oracle)


def test_the_spellings_of_early_uploads(tmp_path):
    folder, oracle = make_model(tmp_path / "bert", "bert", SEQUENCE)
    tensors = load_file(folder / "model.safetensors")
    for new, old in (("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")):
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    assert_matches(pool(Driver(folder, **EXACT), TEXTS), oracle)

    thetas = {"global_rope_theta": 500.0, "local_rope_theta": 30.0, "global_attn_every_n_layers": 2}
    folder, oracle = make_model(tmp_path / "modern", "modernbert", TOKEN, **thetas)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    write_json(folder / "config.json", config | thetas)
    assert_matches(pool(Driver(folder, **EXACT), TEXTS), oracle)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "qwen3"])
def test_the_cpu_kernels_give_the_same_bits_in_any_batch(tmp_path, family):
    folder, oracle = make_model(tmp_path, family, SEQUENCE, num_labels=5)
    driver, texts = Driver(folder, device="cpu", threads=2), prompts(1, 33, 7, 190, 64, 2)
    together = pool(driver, texts)
    assert_matches(together, oracle, texts, 3e-3)
    alone = Driver(folder, device="cpu", threads=1)
    for others in (pool(driver, texts[::-1])[::-1], [pool(alone, [ids])[0] for ids in texts]):
        assert all(map(torch.equal, together, others))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_the_triton_kernels(tmp_path, family):
    pytest.importorskip("triton")
    folder, oracle = make_model(tmp_path, family, SEQUENCE, num_labels=5)
    texts = prompts(1, 40, 9)
    assert_matches(pool(Driver(folder, kernels="triton"), texts), oracle, texts, 2e-2)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_three_uneven_shards(tmp_path, family, split):  # noqa: F811
    folder, oracle = make_model(tmp_path, family, TOKEN)
    split(3)
    assert_matches(pool(Driver(folder, **EXACT), TEXTS), oracle)


@pytest.mark.parametrize(("scheme", "cosine"), [("int8", 0.999), ("fp8", 0.99), ("int4", 0.95)])
def test_quantised_at_load(tmp_path, scheme, cosine):
    folder, oracle = make_model(tmp_path, "bert")
    whole, quantised = (Driver(folder, **EXACT, quantize=each) for each in (None, scheme))
    assert quantised.model.weight_bytes < 0.6 * whole.model.weight_bytes
    for ids, vector in zip(TEXTS, pool(quantised, TEXTS), strict=True):
        assert cosine < torch.cosine_similarity(vector, run_oracle(oracle, ids).mean(0), 0) < 1


def test_a_prompt_is_never_cut_and_a_step_keeps_its_budget(tmp_path):
    folder, oracle = make_model(tmp_path, "bert", TOKEN)
    driver, texts = (
        Driver(folder, max_batch_prefill_tokens=50, **EXACT),
        prompts(30, 20, 30, 21, 50),
    )
    assert driver.capabilities.max_length == driver.capabilities.max_step_tokens == 50
    assert_matches(pool(driver, texts), oracle, texts)
    assert driver.steps == 4
