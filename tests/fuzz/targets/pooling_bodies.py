"""As `bodies`, for an embedder, a reranker and a token classifier: each gets every request."""

from tests.fuzz import requests
from tests.fuzz.server import FuzzedServer
from tests.support.snapshots import snapshot
from tgi_py.front.api.http import pooling_routes

_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "dslim/bert-base-NER",
)
_SERVERS = [FuzzedServer(lambda _, repo=repo: snapshot(repo)) for repo in _MODELS]
_RICH_EXAMPLES = {
    "/v1/embeddings": {"input": [[101, 7, 102]], "dimensions": 8, "encoding_format": "base64"},
    "/embed_all": {"inputs": ["a b c d"], "truncate_prompt_tokens": 4},
    "/v1/rerank": {"query": "a", "documents": [{"text": "b c"}], "max_tokens_per_doc": 1},
    "/predict": {"inputs": [["a", "b"], ["c"]], "parameters": {"top_k": 1}},
    "/classify": {"inputs": "é🙂 Ada", "parameters": {"ignore_labels": []}},
}


def seeds():
    examples = [(route.path, route.example) for route in pooling_routes.ROUTES if route.example]
    inputs = [requests.join(*each) for each in (*examples, *_RICH_EXAMPLES.items())]
    assert all(200 in check(each) for each in inputs)
    return inputs


mutate = requests.mutate


def check(data):
    return [server.check(*requests.split(data)) for server in _SERVERS]


def close():
    for server in _SERVERS:
        server.close()
