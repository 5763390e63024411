"""Models that sentence-transformers saved, against sentence-transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.models.test_shards import split  # noqa: F401
from tests.support.runner import Driver
from tests.support.tiny import load_oracle, make_tiny, oracle_logprobs
from tests.support.tiny_encoders import make_model, pool, prompts, run_oracle, with_modules

EXACT = {"kernels": "reference", "dtype": "float32"}
TEXTS = ["Hello", "The user asks the assistant a question, and the assistant answers it. " * 3]
PAIR_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{% endfor %}Answer:"


def saved(folder, family, mode, *after, include_prompt=True, **changes):
    base, _ = make_model(folder / "base", family, **changes)
    text_only = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    transformer = modules.Transformer(
        str(base),
        max_seq_length=90,
        modality_config=text_only,
        module_output_name="token_embeddings",
    )
    model = SentenceTransformer(
        modules=[transformer, modules.Pooling(64, mode, include_prompt), *after],
        prompts={"query": "a question: "},
        device="cpu",
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved", model


def assert_embeds_alike(driver, model, prompt="", **params):
    ids = [driver.tokenizer.encode(prompt + text) for text in TEXTS]
    vectors = torch.stack(pool(driver, ids, **params))
    if driver.load.spec.task.normalizes:
        vectors = torch.nn.functional.normalize(vectors)
    expected = model.encode(TEXTS, prompt=prompt, convert_to_tensor=True, batch_size=1)
    torch.testing.assert_close(vectors, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("mode", ["cls", "mean", "max", "lasttoken"])
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_each_pooling_with_the_prompt_left_out(tmp_path, family, mode):
    folder, model = saved(tmp_path, family, mode, include_prompt=False)
    driver = Driver(folder, **EXACT)
    task, prompt = driver.load.spec.task, "a question: "
    assert (task.kind, task.generates, task.pools_prompt) == ("embed", False, False)
    assert (task.max_length, task.prompts["query"]) == (90, prompt)
    assert_embeds_alike(driver, model, prompt, num_skipped=len(driver.tokenizer.encode(prompt)))


def test_dense_layers_as_embedding_gemma_has_them(tmp_path):
    torch.manual_seed(0)
    dense = [modules.Dense(64, 80), modules.LayerNorm(80), modules.Dense(80, 24, False, None)]
    folder, model = saved(
        tmp_path,
        "gemma3_text",
        "mean",
        *dense,
        modules.Normalize(),
        use_bidirectional_attention=True,
    )
    weights = folder / "2_Dense/model.safetensors"  # as early releases stored it
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    driver = Driver(folder, **EXACT)
    assert (driver.load.spec.task.dimensions, driver.load.spec.task.normalizes) == (24, True)
    assert_embeds_alike(driver, model)
    assert pool(driver, prompts(3), per_token=True)[0].shape == (3, 64)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_causal_embedder_in_chunks_and_from_the_prefix_cache(tmp_path, split, shards):  # noqa: F811
    split(shards)
    folder, oracle = make_model(tmp_path, "qwen3", tie_word_embeddings=True)
    driver = Driver(with_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True})), **EXACT)
    (text,), limits = prompts(100), {"max_step_tokens": 30}
    expected = run_oracle(oracle, text)
    results = pool(driver, [text] * 3, [{}, {"per_token": True}, {}], limits=limits)
    torch.testing.assert_close(results, [expected[-1], expected, expected[-1]], atol=5e-5, rtol=0)
    assert driver.num_cached_tokens == 96


@pytest.mark.parametrize("shards", [1, 2])
def test_a_reranker_that_answers_yes_or_no_and_can_still_generate(tmp_path, split, shards):  # noqa: F811
    from sentence_transformers.cross_encoder.modules import LogitScore

    base = make_tiny(tmp_path / "base", "qwen3", tie_word_embeddings=True)
    (base / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    transformer = modules.Transformer(str(base), transformer_task="text-generation")
    model = CrossEncoder(modules=[transformer, LogitScore(17, 40)], device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    split(shards)
    driver = Driver(tmp_path / "saved", **EXACT)
    task = driver.load.spec.task
    assert (task.kind, task.generates, task.pair_as_chat) == ("rerank", True, True)

    ids = [
        driver.tokenizer.encode(f"<|turn|>query: Who?<|turn|>document: {t}Answer:") for t in TEXTS
    ]
    expected = model.predict([("Who?", text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert torch.cat(pool(driver, ids)).tolist() == pytest.approx(expected, abs=1e-4)
    (out,) = driver.generate(ids[:1], 1)
    assert out.tokens == [oracle_logprobs(load_oracle(base), ids[0])[-1].argmax()]


def test_embedding_dim_makes_a_decoder_an_embedder_as_in_lorax(tmp_path):
    folder = make_tiny(tmp_path, "qwen2")
    oracle, linear, (text,) = load_oracle(folder).model, torch.nn.Linear(64, 16), prompts(20)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors | linear.state_dict(prefix="linear."), folder / "model.safetensors")
    (vector,) = pool(Driver(folder, embedding_dim=16, **EXACT), [text])
    torch.testing.assert_close(vector, linear(run_oracle(oracle, text).mean(0)))
