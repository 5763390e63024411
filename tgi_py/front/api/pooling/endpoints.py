"""The pooling routes, apart from any transport: each one's body, and the function that answers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.decoding import decode_body
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.pooling import classify, embed, rerank, types


@dataclass(frozen=True, slots=True)
class PoolingEndpoint:
    """One route."""

    name: str  # in logs and traces
    body_type: type[Struct]
    input_field: str  # of the body: the one that holds the texts
    answer: Callable[[RequestContext, Any], Awaitable[Any]]

    async def respond(self, context: RequestContext, body: bytes) -> Any:
        """The reply to a JSON body. Raises `RequestError`."""
        return await self.answer(context, decode_body(body, self.body_type))

    async def complete(self, handler: RequestHandler, body: bytes) -> Any:
        """`respond`, for a caller that has no connection."""
        with handler.open(self.name, traceparent="", hub_token=None, generates=False) as context:
            return await self.respond(context, body)


EMBEDDINGS = PoolingEndpoint("embeddings", types.EmbeddingsRequest, "input", embed.embeddings)
EMBED = PoolingEndpoint("embed", types.EmbedRequest, "inputs", embed.embed)
EMBED_AS_TEI = PoolingEndpoint("embed", types.EmbedRequest, "inputs", embed.embed_as_tei)
EMBED_ALL = PoolingEndpoint("embed_all", types.EmbedRequest, "inputs", embed.embed_all)
SIMILARITY = PoolingEndpoint("similarity", types.SimilarityRequest, "inputs", embed.similarity)
RERANK_TEXTS = PoolingEndpoint("rerank", types.RerankRequest, "texts", rerank.rerank_texts)
RERANK = PoolingEndpoint(
    "rerank", types.RerankDocumentsRequest, "documents", rerank.rerank_documents
)
PREDICT = PoolingEndpoint("predict", types.ClassifyRequest, "inputs", classify.predict)
CLASSIFY = PoolingEndpoint("classify", types.ClassifyRequest, "inputs", classify.classify_tokens)
CLASSIFY_EACH = PoolingEndpoint("classify", types.ClassifyRequest, "inputs", classify.classify_each)

BY_PATH = {
    "/v1/embeddings": EMBEDDINGS,
    "/embed": EMBED,
    "/embed_all": EMBED_ALL,
    "/similarity": SIMILARITY,
    "/v1/rerank": RERANK,
    "/v2/rerank": RERANK,
    "/rerank": RERANK_TEXTS,
    "/predict": PREDICT,
    "/classify": CLASSIFY,
    "/classify_batch": CLASSIFY,
}
