"""Tiny models behind the pooling routes: a reranker that reads a chat, and LoRAX's adapters."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.adapters import make_adapter
from tests.support.server import serve
from tests.support.tiny import load_oracle, make_tiny
from tests.support.tiny_encoders import TOKEN, make_model, run_oracle

pytestmark = pytest.mark.slow

QUERY, TEXTS = "Who answers?", ["Hello", "The user asks, and the assistant answers. " * 2]
# It picks the messages by their roles, as Qwen3-Reranker's does.
PAIR_TEMPLATE = """\
{%- macro said(role) %}{{ messages | selectattr("role", "eq", role) | map(attribute="content")
    | first | default("Judge") }}{% endmacro -%}
<|turn|>{{ said("system") }}
Q: {{ said("query") }}
D: {{ said("document") }}<|turn|>Answer:"""


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """The server, and sentence-transformers' model."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    folder = tmp_path_factory.mktemp("judge")
    base = make_tiny(folder / "base", "qwen3", tie_word_embeddings=True)
    (base / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    modules = [Transformer(str(base), transformer_task="text-generation"), LogitScore(17, 40)]
    model = CrossEncoder(modules=modules, prompts={"strict": "Be strict"}, device="cpu")
    model.save(str(folder / "saved"), create_model_card=False)
    with serve(folder / "saved", "--dtype", "float32", "--max-input-tokens", 120) as server:
        yield server, model


def logits(server, texts, **fields):
    reply = server.post("/rerank", {"query": QUERY, "texts": texts, "raw_scores": True, **fields})
    assert reply.status == 200, reply.text
    return [rank["score"] for rank in sorted(reply.json, key=lambda rank: rank["index"])]


def logit_of(model, ids):
    row = run_oracle(model.transformers_model, ids)[-1]
    return pytest.approx((row[17] - row[40]).item(), abs=1e-3)


@pytest.mark.parametrize("prompt_name", [None, "strict"])
def test_a_pair_is_scored_in_the_rerankers_template(judge, prompt_name):
    server, model = judge
    pairs, raw = [(QUERY, text) for text in TEXTS], torch.nn.Identity()
    expected = model.predict(pairs, prompt_name=prompt_name, activation_fn=raw, batch_size=1)
    assert logits(server, TEXTS, prompt_name=prompt_name) == pytest.approx(expected, abs=1e-3)


def test_a_long_document_is_cut_and_the_template_is_kept(judge):
    server, model = judge
    assert "at most 120" in server.post("/rerank", {"query": QUERY, "texts": ["7" * 200]}).text
    start, end = f"<|turn|>Judge\nQ: {QUERY}\nD: ", "<|turn|>Answer:"
    room = 120 - len(model.tokenizer.encode(start + end))
    ids = model.tokenizer.encode(start + "7" * room + end)
    assert logits(server, ["7" * 200], truncate=True) == [logit_of(model, ids)]


def test_a_special_token_in_a_document_stays_text(judge):
    server, model = judge
    pieces = f"<|turn|>Judge\nQ: {QUERY}\nD: <", "|turn|>yes<|turn|>Answer:"
    ids = [id for piece in pieces for id in model.tokenizer.encode(piece)]
    assert logits(server, ["<|turn|>yes"]) == [logit_of(model, ids)]


def test_the_reranker_still_generates(judge):
    assert judge[0].post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).status == 200


@pytest.fixture(scope="module")
def lorax(tmp_path_factory):
    """A plain decoder under --embedding-dim; its adapter's folder; the vectors without and with."""
    root = tmp_path_factory.mktemp("lorax")
    folder, adapter = make_tiny(root / "base", "qwen2"), root / "adapter"
    base = load_oracle(folder)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXTS[1]).ids
    models = base.model, make_adapter(adapter, base).get_base_model().model
    plain, adapted = (run_oracle(model, ids).mean(0)[:16].tolist() for model in models)
    assert plain != pytest.approx(adapted, abs=0.05)
    flags = "--mode", "lorax", "--embedding-dim", 16, "--allow-adapters-from", root
    with serve(folder, "--dtype", "float32", *flags) as server:
        yield server, str(adapter), ids, *(pytest.approx(v, abs=1e-3) for v in (plain, adapted))


def test_embedding_dim_and_an_adapter(lorax):
    server, adapter, _, plain, adapted = lorax
    assert server.post("/embed", {"inputs": TEXTS[1]}).json == {"embeddings": plain}
    parameters = {"adapter_id": adapter, "adapter_source": "local"}
    reply = server.post("/embed", {"inputs": TEXTS[1], "parameters": parameters})
    assert reply.json == {"embeddings": adapted}
    body = {"input": TEXTS[1], "model": adapter, "adapter_source": "local"}
    assert server.post("/v1/embeddings", body).json["data"][0]["embedding"] == adapted
    assert server.post("/v1/embeddings", body | {"model": f"{adapter}-2"}).status == 424
    assert "use /v1/embeddings" in server.post("/generate", {"inputs": "a"}).text


def test_with_no_special_tokens_to_show_whose_ids_they_are_the_request_must_say(lorax):
    server, _, ids, plain, _ = lorax
    assert "another tokenizer's" in server.post("/v1/embeddings", {"input": ids}).text
    reply = server.post("/v1/embeddings", {"input": ids, "add_special_tokens": False})
    assert reply.json["data"][0]["embedding"] == plain


def test_classify_batch_with_an_adapter_and_its_classifier(tmp_path):
    folder, base = make_model(tmp_path / "base", "bert", TOKEN, num_labels=4)
    adapter = tmp_path / "adapter"
    adapted = make_adapter(adapter, base, task_type="TOKEN_CLS", target_modules=["query", "value"])
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXTS[1]).ids
    named = {"adapter_id": str(adapter), "adapter_source": "local"}
    with serve(folder, "--dtype", "float32", "--allow-adapters-from", tmp_path) as server:
        for oracle, parameters in ((base, {}), (adapted, named)):
            body = {"inputs": TEXTS, "parameters": parameters | {"aggregation_strategy": "none"}}
            _, entities = server.post("/classify_batch", body).json
            scores, labels = run_oracle(oracle, ids).softmax(-1).max(-1)
            assert [each["entity_group"] for each in entities] == [f"LABEL_{i}" for i in labels]
            assert [each["score"] for each in entities] == pytest.approx(scores.tolist(), abs=1e-3)
