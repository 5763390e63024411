"""The table of the routes of embedders, rerankers and classifiers."""

from tgi_py.front.api.http import pooling
from tgi_py.front.api.http.route import Route
from tgi_py.front.api.pooling import types

_QUERY = "Why is the sky blue?"
_TEXTS = ["Air scatters blue light more than red.", "Cats purr when they are content."]
_SENTENCE = "Ada Lovelace lived in London."

ROUTES = [
    Route(
        "POST /v1/embeddings",
        pooling.at("/v1/embeddings"),
        "OpenAI: embed texts or token ids",
        request_type=types.EmbeddingsRequest,
        response_type=types.EmbeddingList,
        example={"input": _TEXTS},
    ),
    Route(
        "POST /embed",
        pooling.at("/embed"),
        "TEI and LoRAX: embed texts. `--mode lorax` gives LoRAX's reply",
        request_type=types.EmbedRequest,
        response_type=(list[types.Vector], types.LoraxEmbeddings),
        example={"inputs": _QUERY},
    ),
    Route(
        "POST /embed_all",
        pooling.at("/embed_all"),
        "TEI: each token's hidden state",
        request_type=types.EmbedRequest,
        response_type=list[list[types.Vector]],
        example={"inputs": _QUERY},
    ),
    Route(
        "POST /similarity",
        pooling.at("/similarity"),
        "TEI: the cosine of each text's embedding with the first one's",
        request_type=types.SimilarityRequest,
        response_type=list[float],
        example={"inputs": {"source_sentence": _QUERY, "sentences": _TEXTS}},
    ),
    Route(
        "POST /v1/rerank",
        pooling.at("/v1/rerank"),
        "Cohere: rank documents against a query. It is also at `/v2/rerank`",
        request_type=types.RerankDocumentsRequest,
        response_type=types.RerankResponse,
        example={"query": _QUERY, "documents": _TEXTS},
    ),
    Route("POST /v2/rerank", pooling.at("/v2/rerank")),
    Route(
        "POST /rerank",
        pooling.by_body,
        "TEI: rank `texts` against a query. With `documents`, it acts as `/v1/rerank`",
        request_type=(types.RerankRequest, types.RerankDocumentsRequest),
        response_type=(list[types.Rank], types.RerankResponse),
        example={"query": _QUERY, "texts": _TEXTS},
    ),
    Route(
        "POST /predict",
        pooling.at("/predict"),
        "TEI: classify a text, a pair, or a list of either",
        request_type=types.ClassifyRequest,
        response_type=(list[types.Prediction], list[list[types.Prediction]]),
        example={"inputs": "What a lovely sky!"},
    ),
    Route(
        "POST /classify",
        pooling.at("/classify"),
        "LoRAX: find the entities in a text",
        request_type=types.ClassifyRequest,
        response_type=(list[types.Entity], list[list[types.Entity]]),
        example={"inputs": _SENTENCE},
    ),
    Route(
        "POST /classify_batch",
        pooling.at("/classify_batch"),
        "LoRAX: find the entities in each of several texts",
        request_type=types.ClassifyRequest,
        response_type=(list[list[types.Entity]], list[types.Entity]),
        example={"inputs": [_SENTENCE, _QUERY]},
    ),
]
