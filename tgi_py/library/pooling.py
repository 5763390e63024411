"""The library's `embed`, `rerank` and `classify`: any number of inputs, in several requests."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tgi_py.errors import InvalidRequest, RequestError
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.pooling import endpoints
from tgi_py.front.api.pooling.types import EmbeddingList, RankedDocument, RerankResponse
from tgi_py.library import jobs
from tgi_py.library.progress import Advance
from tgi_py.library.requests import as_list, check_fields, to_json
from tgi_py.system.tasks import gather_or_cancel

T = TypeVar("T")

_INPUTS_PER_REQUEST = 256
_REQUESTS_AT_ONCE = 3  # so that one is tokenised while another runs


@dataclass(frozen=True, slots=True)
class PoolingCall(Generic[T]):
    """One call. `combine` makes its result from each request's reply and first index."""

    endpoint: endpoints.PoolingEndpoint
    inputs: list[Any]
    fields: Mapping[str, Any]
    combine: Callable[[RequestHandler, list[tuple[int, Any]]], T]

    def __post_init__(self) -> None:
        check_fields(self.fields, self.endpoint.body_type, self.endpoint.input_field)

    async def run(self, advance: Advance, handler: RequestHandler) -> T:
        """Raises `RequestError`, or the `Fault` that stopped the engine."""
        replies = {}

        async def worker(starts: Iterator[int]) -> None:
            for start in starts:
                inputs = self.inputs[start : start + _INPUTS_PER_REQUEST]
                try:
                    body = self._body(inputs)
                    replies[start] = await jobs.complete(handler, self.endpoint, body)
                except RequestError as error:
                    _count_from(start, error)
                    raise
                for _ in inputs:
                    advance(0)

        starts = iter(range(0, len(self.inputs), _INPUTS_PER_REQUEST))
        await gather_or_cancel(worker(starts) for _ in range(_REQUESTS_AT_ONCE))
        return self.combine(handler, sorted(replies.items()))

    def _body(self, inputs: list[Any]) -> bytes:
        """Raises `InvalidRequest`, which names an input such as a table's missing value."""
        field = self.endpoint.input_field
        try:
            return to_json({**self.fields, field: inputs})
        except InvalidRequest:
            for index, each in enumerate(inputs):
                to_json(each, f"{field}[{index}]")
            raise


def embed_call(texts: object, fields: Mapping[str, Any]) -> PoolingCall[NDArray[np.float32]]:
    """`texts` is one text or one list of token ids, or any number of them."""
    inputs = [texts] if isinstance(texts, str) else as_list(texts, "texts")
    if "encoding_format" in fields:
        raise invalid("encoding_format", "is not a field here: the result is an array")

    def combine(
        handler: RequestHandler, replies: list[tuple[int, EmbeddingList]]
    ) -> NDArray[np.float32]:
        engine = handler.engine
        width = fields.get("dimensions") or engine.settings.embedding_dim
        vectors = (b64decode(str(each.embedding)) for _, reply in replies for each in reply.data)
        values = np.frombuffer(bytearray().join(vectors), "<f4")
        return values.reshape(-1, width or engine.info.task.dimensions or 1)

    inputs = [inputs] if inputs and isinstance(inputs[0], Integral) else inputs
    return PoolingCall(
        endpoints.EMBEDDINGS, inputs, {**fields, "encoding_format": "base64"}, combine
    )


def rerank_call(
    query: str, documents: object, fields: Mapping[str, Any]
) -> PoolingCall[list[RankedDocument]]:
    def combine(
        _: RequestHandler, replies: list[tuple[int, RerankResponse]]
    ) -> list[RankedDocument]:
        ranked = [
            replace(each, index=start + each.index)
            for start, reply in replies
            for each in reply.results
        ]
        return sorted(ranked, key=lambda each: -each.relevance_score)[: fields.get("top_n") or None]

    inputs = as_list(documents, "documents")
    return PoolingCall(endpoints.RERANK, inputs, {**fields, "query": query}, combine)


def classify_call(texts: object, fields: Mapping[str, Any]) -> PoolingCall[list[Any]]:
    """`texts` is one text, or any number of texts and pairs."""

    def combine(_: RequestHandler, replies: list[tuple[int, list[Any]]]) -> list[Any]:
        return [result for _, reply in replies for result in reply]

    inputs = [texts] if isinstance(texts, str) else as_list(texts, "texts")
    return PoolingCall(endpoints.CLASSIFY_EACH, inputs, fields, combine)


def _count_from(start: int, error: RequestError) -> None:
    """Makes an error about one of a request's inputs name its index in the whole call."""
    if error.field and (item := re.match(r"(input|inputs|documents)\[(\d+)\]", error.field)):
        renamed = f"{item[1]}[{start + int(item[2])}]"
        error.field = error.field.replace(item[0], renamed, 1)
        error.message = error.message.replace(item[0], renamed, 1)
        error.args = (error.message,)
