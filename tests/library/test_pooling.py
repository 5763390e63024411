"""`embed`, `rerank` and `classify`, and the same routes in a batch file."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.support.server import Command
from tgi_py import LLM, AsyncLLM, InvalidRequest, RequestError

TEXTS = [f"Text {index}" for index in range(300)]  # more than one request holds


@pytest.fixture(scope="module")
def embedder(minilm):
    with LLM(minilm) as llm:
        yield llm


def test_embed_gives_an_array_in_order(embedder):
    vectors = embedder.embed(iter(TEXTS))
    assert (vectors.shape, vectors.dtype) == ((300, 384), np.float32)
    assert (embedder.embed(TEXTS[299]) == vectors[299:]).all()
    assert embedder.embed([101, 2000, 102], dimensions=8).shape == (1, 8)
    assert embedder.embed([]).shape == (0, 384)


def test_an_error_names_the_inputs_index_in_the_call(embedder):
    with pytest.raises(InvalidRequest, match=r"`input\[300\]` must have at most 256"):
        embedder.embed([*TEXTS, "word " * 300])
    with pytest.raises(InvalidRequest, match=r"`input\[300\]` .* holds a NaN"):
        embedder.embed([*TEXTS, float("nan")])  # a missing value in pandas
    with pytest.raises(InvalidRequest, match="try `normalize`"):
        embedder.embed("a", normalise=True)
    with pytest.raises(InvalidRequest, match="the library's `embed`"):
        embedder.generate("a")


@pytest.mark.slow
def test_a_vector_that_is_not_finite_names_its_input(minilm, tmp_path):
    folder = shutil.copytree(minilm, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    poison = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("poison")
    weights["embeddings.word_embeddings.weight"][poison] = np.nan
    (folder / "model.safetensors").unlink()  # the copy is read-only
    save_file(weights, folder / "model.safetensors")
    with LLM(folder) as llm, pytest.raises(RequestError, match=r"`input\[300\]`.* not finite"):
        llm.embed([*TEXTS, "poison", "Another text"])


async def test_rerank_and_classify(ms_marco):
    query, answer = "Why is the sky blue?", "The sky is blue because air scatters blue light."
    async with AsyncLLM(ms_marco) as llm:
        best, second = await llm.rerank(query, [*TEXTS, answer], top_n=2)
        [[prediction]] = await llm.classify([(query, answer)])
    assert best.index == 300 and best.relevance_score == prediction.score > second.relevance_score


def test_a_batch_file(embedder, minilm, tmp_path):
    lines = [
        {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS[0]}},
        {"custom_id": "b", "url": "/embed", "body": {"inputs": TEXTS[0]}},
        {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": TEXTS[0]}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    for _ in range(2):  # the second run reads the first one's answers
        with Command("batch", "--model-id", minilm, source, output) as command:
            assert command.wait() == 0
    first, second, third = map(json.loads, output.read_text().splitlines())
    expected = embedder.embed(TEXTS[0]).tolist()
    assert [first["response"]["body"]["data"][0]["embedding"]] == expected
    assert second["response"]["body"] == expected
    assert third["error"]["code"] == "unsupported"
