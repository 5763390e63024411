"""The embedding routes and their clients, on all-MiniLM-L6-v2, against sentence-transformers."""

import base64
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import TextGenerationError

from tests.support.server import serve

TEXTS = ["Why is the sky blue?", "猫 and naïve café [SEP] 🙂", " ", "Air scatters light. " * 30]
OPENAI = {"model": "text-embedding-3-small"}
LONG = " ".join(f"word{index}" for index in range(400))


@pytest.fixture(scope="module")
def oracle(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu")


def vectors(server, **body):
    reply = server.post("/v1/embeddings", body)
    assert reply.status == 200, reply.text
    return np.array([each["embedding"] for each in reply.json["data"]], np.float32)


def assert_same(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    lengths = np.linalg.norm(got, axis=-1), np.linalg.norm(expected, axis=-1)
    assert ((got * expected).sum(-1) / lengths[0] / lengths[1]).min() > 0.9999
    np.testing.assert_allclose(*lengths, rtol=1e-3)


def test_openais_sdk(embedder, oracle):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="-")
    reply = client.embeddings.create(model="any", input=TEXTS)  # it asks for base64
    assert_same([each.embedding for each in reply.data], oracle.encode(TEXTS))
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == sum(map(len, oracle.tokenizer(TEXTS).input_ids))
    short = client.embeddings.create(model="any", input=TEXTS[0], dimensions=64).data[0].embedding
    assert_same(short, oracle.encode(TEXTS[0], truncate_dim=64, normalize_embeddings=True))
    with pytest.raises(openai.UnprocessableEntityError, match="from 1 to 384"):
        client.embeddings.create(model="any", input="a", dimensions=385)


def test_a_vector_is_the_same_in_any_batch_and_encoding(embedder):
    together = vectors(embedder, input=TEXTS)
    for text, vector in zip(TEXTS, together, strict=True):
        reply = embedder.post("/v1/embeddings", {"input": text, "encoding_format": "base64"})
        assert base64.b64decode(reply.json["data"][0]["embedding"]) == vector.tobytes()


def test_token_ids_give_their_texts_vector(embedder, oracle):
    expected, ids = vectors(embedder, input=TEXTS[:2]), oracle.tokenizer(TEXTS[:2]).input_ids
    assert (vectors(embedder, input=ids) == expected).all()
    assert (vectors(embedder, input=ids[0]) == expected[:1]).all()
    assert (vectors(embedder, input=ids[0][1:-1], add_special_tokens=True) == expected[:1]).all()
    as_they_are = vectors(embedder, input=ids[0], add_special_tokens=False, **OPENAI)
    assert (as_they_are == expected[:1]).all()


@pytest.fixture
def langchain(embedder, tiktoken_cache, monkeypatch):
    from langchain_openai import OpenAIEmbeddings

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tiktoken_cache))
    return partial(OpenAIEmbeddings, base_url=f"{embedder.url}/v1", api_key="-")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "text-embedding-3-large"},
        {"model": "all-MiniLM-L6-v2", "check_embedding_ctx_length": False},
    ],
)
def test_langchain(embedder, langchain, options):
    client, expected = langchain(**options), vectors(embedder, input=TEXTS).tolist()
    assert client.embed_documents(TEXTS) == expected
    assert client.embed_query(TEXTS[0]) == expected[0]


def test_langchains_ids_under_another_name_are_refused_with_the_remedy(langchain):
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        langchain(model="all-MiniLM-L6-v2").embed_query(TEXTS[0])


def test_inference_client(embedder, oracle):
    client, expected = InferenceClient(embedder.url), oracle.encode(TEXTS)
    assert_same(client.feature_extraction(TEXTS), expected)
    assert_same(client.feature_extraction(LONG, truncate=True), oracle.encode([LONG]))
    cosines = client.sentence_similarity(TEXTS[0], TEXTS[1:])
    np.testing.assert_allclose(cosines, expected[1:] @ expected[0], atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"details": True}, {"do_sample": False}])
def test_inference_clients_text_generation_is_refused(embedder, options):
    with pytest.raises(TextGenerationError, match="use /v1/embeddings"):
        InferenceClient(embedder.url).text_generation("Once upon a time", **options)


def test_other_callers_may_send_empty_parameters(embedder):
    expected = embedder.post("/embed", {"inputs": "a"}).json
    assert embedder.post("/", {"inputs": "a", "parameters": {}}).json == expected


def test_tokenize_takes_teis_list(embedder, oracle):
    texts = ["Café au lait", "", "a [SEP]"]
    first, _, last = tokens = embedder.post("/tokenize", {"inputs": texts}).json
    assert [[each["id"] for each in text] for text in tokens] == oracle.tokenizer(texts).input_ids
    assert first[:2] == [
        {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None},
        {"id": 7668, "text": "Café", "special": False, "start": 0, "stop": 5},
    ]
    assert [each["special"] for each in last] == [True, False, False, True]
    bare = {"add_special_tokens": False}
    assert embedder.post("/tokenize", bare | {"inputs": texts}).json[0] == first[1:-1]
    alone = embedder.post("/tokenize", bare | {"inputs": texts[0]}).json
    assert [each["id"] for each in alone] == [each["id"] for each in first[1:-1]]


def test_teis_routes(embedder, oracle):
    reply = embedder.post("/embed", {"inputs": TEXTS[0]})
    assert_same(reply.json, oracle.encode(TEXTS[:1]))
    assert reply.headers["x-prompt-tokens"] == "8"
    tokens = oracle.encode(TEXTS[0], output_value="token_embeddings").numpy()
    assert_same(embedder.post("/embed_all", {"inputs": TEXTS[0]}).json, [tokens])
    raw = embedder.post("/embed", {"inputs": TEXTS[0], "normalize": False}).json
    assert_same(raw, [tokens.mean(0)])


def test_a_long_text_is_refused_or_cut_as_the_request_says(embedder, oracle):
    reply = embedder.post("/v1/embeddings", {"input": ["a", LONG]})
    assert reply.status == 422 and "`input[1]` must have at most 256 tokens" in reply.text
    assert_same(vectors(embedder, input=LONG, truncate=True), oracle.encode([LONG]))
    first, *inner, last = oracle.tokenizer(LONG).input_ids
    left = vectors(embedder, input=LONG, truncate=True, truncation_direction="Left")
    assert (left == vectors(embedder, input=[first, *inner[-254:], last])).all()
    ten = vectors(embedder, input=LONG, truncate_prompt_tokens=10)
    assert (ten == vectors(embedder, input=[first, *inner[:8], last])).all()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "`input` cannot be empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "`input[1]` cannot be empty"),
        ("/v1/embeddings", {"input": ["a", 5]}, "mixes token ids"),
        ("/v1/embeddings", {"input": [101, 99_999, 102]}, "token id 99999"),
        ("/v1/embeddings", OPENAI | {"input": [101, 2000, 102]}, "read as OpenAI's"),
        ("/v1/embeddings", OPENAI | {"input": [[5], [200_000]]}, "`input[1]` has a token id"),
        ("/v1/embeddings", OPENAI | {"input": [[5], []]}, "`input[1]` cannot be empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048 items"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "must leave room"),
        ("/embed", {"inputs": "a", "prompt_name": "nope"}, "`prompt_name` must be"),
        ("/embed_all", {"inputs": [LONG] * 100, "truncate": True}, "values, over"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "at least 1"),
        ("/generate", {"inputs": "a"}, "use /v1/embeddings"),
        ("/", {"inputs": "a", "parameters": {"max_new_tokens": 5}}, "use /v1/embeddings"),
        ("/", {"inputs": "a", "parameters": {"temperature": 0.5}}, "use /v1/embeddings"),
        ("/tokenize", {"inputs": []}, "`inputs` cannot be empty"),
        ("/tokenize", {"inputs": ["a"] * 2049}, "at most 2048 items"),
        ("/", {"inputs": "a", "stream": True}, "use /v1/embeddings"),
        ("/invocations", {"messages": [{"role": "user", "content": "a"}]}, "use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": []}, "use /v1/embeddings"),
        ("/rerank", {"query": "a", "texts": ["b"]}, "/similarity"),
        ("/predict", {"inputs": "a"}, "use /v1/embeddings"),
        ("/classify", {"inputs": "a"}, "use /v1/embeddings"),
    ],
)
def test_refusals_name_the_cause(embedder, path, body, words):
    reply = embedder.post(path, body)
    assert reply.status == 422 and words in reply.json["error"]


def test_probes_and_sagemaker(embedder):
    assert embedder.get("/startup").status == 200
    expected = embedder.post("/embed", {"inputs": "a"}).json
    assert embedder.post("/invocations", {"inputs": "a"}).json == expected
    assert embedder.post("/invocations", {"input": "a"}).json["data"][0]["embedding"] == expected[0]


@pytest.mark.slow
def test_prompts_flags_and_loraxs_reply(minilm, langchain, tiktoken_cache, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(minilm, tmp_path / "model")
    prompts = {
        "prompts": {"query": "Find: ", "passage": "Text: "},
        "default_prompt_name": "passage",
    }
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    pooling = folder / "1_Pooling" / "config.json"
    pooling.write_text(json.dumps(json.loads(pooling.read_text()) | {"include_prompt": False}))
    oracle = SentenceTransformer(str(folder), device="cpu", truncate_dim=32)
    flags = "--mode", "lorax", "--embedding-dim", 32, "--auto-truncate", "--openai-token-ids"
    with serve(folder, *flags, env={"TIKTOKEN_CACHE_DIR": tiktoken_cache}) as server:
        reply = server.post("/embed", {"inputs": LONG, "parameters": None, "stream": False})
        assert_same(reply.json["embeddings"], oracle.encode(LONG, normalize_embeddings=True))
        expected = oracle.encode(TEXTS[:2], prompt_name="query", normalize_embeddings=True)
        assert_same(vectors(server, input=TEXTS[:2], prompt_name="query"), expected)
        assert server.post("/embed", {"inputs": LONG, "truncate": False}).status == 422
        client = langchain(base_url=f"{server.url}/v1", model=str(folder))
        assert_same(client.embed_query(LONG), oracle.encode(LONG, normalize_embeddings=True))


@pytest.mark.slow
def test_the_manuals_examples_run(capsys):
    page = (Path(__file__).parents[4] / "docs" / "embeddings.md").read_text()
    for model, path, body in re.findall(
        r"serve (\S+)\n\ncurl \S+:3000(\S+).*?-d '(.*?)'", page, re.S
    ):
        with serve(model) as server:
            assert server.post(path, json.loads(body)).status == 200
        print(path)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    *paths, cosines = capsys.readouterr().out.splitlines()
    assert paths == ["/v1/embeddings", "/v1/rerank"]
    related, unrelated = map(float, cosines.strip("[]").split())
    assert related > unrelated + 0.3
