"""The reranking routes, on ms-marco-MiniLM-L6-v2, against transformers."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

QUERY = "Why is the sky blue?"
TEXTS = ["Cats purr.", "The sky is blue because air scatters blue light.", "The sea is blue."]


@pytest.fixture(scope="module")
def logits(ms_marco):
    tokenizer = AutoTokenizer.from_pretrained(ms_marco)
    model = AutoModelForSequenceClassification.from_pretrained(ms_marco)

    @torch.no_grad()
    def logits(query, texts):
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        return model(**tokenizer([query] * len(texts), texts, **options)).logits[:, 0]

    return logits


def test_teis_route(reranker, logits):
    expected = logits(QUERY, TEXTS)
    ranks = reranker.post("/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True}).json
    assert [rank["index"] for rank in ranks] == [1, 2, 0]
    for rank in ranks:
        assert rank["score"] == pytest.approx(expected[rank["index"]].sigmoid().item(), abs=1e-3)
        assert rank["text"] == TEXTS[rank["index"]]
    raw = reranker.post("/rerank", {"query": QUERY, "texts": TEXTS, "raw_scores": True}).json
    assert raw[0] == {"index": 1, "score": pytest.approx(expected[1].item(), abs=0.01)}


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/"])
def test_coheres_route(reranker, path):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    results = reranker.post(path, body).json["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (1, TEXTS[1]),
        (2, TEXTS[2]),
    ]
    assert 1 > results[0]["relevance_score"] > 0.9 > results[1]["relevance_score"]


def test_a_long_pair_is_refused_or_cut_as_transformers_cuts_it(reranker, logits):
    body = {"query": QUERY * 60, "texts": [TEXTS[1] * 70], "raw_scores": True}
    assert "`texts[0]` must have at most 512" in reranker.post("/rerank", body).text
    [rank] = reranker.post("/rerank", body | {"truncate": True}).json
    assert rank["score"] == pytest.approx(logits(body["query"], body["texts"]).item(), abs=0.01)


def test_max_tokens_per_doc(reranker):
    def score(text, **fields):
        reply = reranker.post("/v1/rerank", {"query": QUERY, "documents": [text], **fields})
        return reply.json["results"][0]["relevance_score"]

    assert score(TEXTS[1] * 100, max_tokens_per_doc=4) == score("The sky is blue")


def test_only_a_documents_text_is_ranked(reranker):
    body = {"query": QUERY, "documents": [{"text": "a", "title": "b"}]}
    assert reranker.post("/v1/rerank", body | {"rank_fields": ["text"]}).status == 200
    reply = reranker.post("/v1/rerank", body | {"rank_fields": ["title"]})
    assert reply.status == 422 and "`rank_fields`" in reply.text


def test_predict_takes_a_pair_or_a_batch(reranker, logits):
    expected = logits(QUERY, TEXTS[:1]).sigmoid().item()
    one = reranker.post("/predict", {"inputs": [QUERY, TEXTS[0]]}).json
    assert one == [{"label": "LABEL_0", "score": pytest.approx(expected, abs=1e-3)}]
    assert reranker.post("/predict", {"inputs": [[QUERY, TEXTS[0]], ["a"]]}).json[0] == one
    assert "a text or a pair" in reranker.post("/predict", {"inputs": TEXTS}).text


def test_other_routes_name_this_one(reranker, faked):
    assert "use /v1/rerank" in reranker.post("/embed", {"inputs": "a"}).text
    reply = faked.post("/v1/rerank", {"query": "a", "documents": ["b"]})
    assert (reply.status, reply.json["error_type"]) == (422, "unsupported")
    assert "/v1/chat/completions" in reply.text
