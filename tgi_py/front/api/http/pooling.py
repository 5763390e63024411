"""The HTTP routes of embedders, rerankers and classifiers."""

import re
from functools import partial

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from msgspec import Struct

from tgi_py.front.api.decoding import decode
from tgi_py.front.api.http import headers
from tgi_py.front.api.http.generation import open_context
from tgi_py.front.api.http.messages import engine_of, large_json_response, read_body
from tgi_py.front.api.pooling import endpoints
from tgi_py.front.api.pooling.tasks import require_task
from tgi_py.front.api.pooling.types import ClassifierOptions, EmbeddingOptions
from tgi_py.front.api.tgi.types import GenerateParameters
from tgi_py.specs.pooling import TaskKind

_GENERATION_PARAMETERS = set(GenerateParameters.__struct_fields__).difference(
    EmbeddingOptions.__struct_fields__, ClassifierOptions.__struct_fields__
)
_HUB_CLIENT_FROM_1_0 = re.compile(r"\bhf_hub/[1-9]")


class _Keys(Struct):
    """The keys that show which API a body is meant for, where a route takes several."""

    input: object = None
    inputs: object = None
    documents: object = None
    texts: object = None
    messages: object = None
    stream: object = None
    parameters: object = None


def at(path: str) -> Handler:
    return partial(_respond, endpoint=endpoints.BY_PATH[path])


def unless_generating(generate: Handler) -> Handler:
    """A route that runs whatever the model does, as Hugging Face's clients and SageMaker expect."""

    async def handle(request: web.Request) -> web.StreamResponse:
        return await (generate if engine_of(request).info.task.generates else by_body)(request)

    return handle


async def by_body(request: web.Request) -> web.StreamResponse:
    """Picks the endpoint by the model's task and the body's keys."""
    task, keys = engine_of(request).info.task, decode(await read_body(request), _Keys)
    kind = task.kind
    if _asks_to_generate(request, keys, kind):
        require_task(task, TaskKind.GENERATE)
    if keys.documents is not None:
        endpoint = endpoints.RERANK
    elif keys.texts is not None or request.path == "/rerank":
        endpoint = endpoints.RERANK_TEXTS
    elif kind is not TaskKind.EMBED:
        is_per_token = kind is TaskKind.CLASSIFY_TOKENS
        endpoint = endpoints.CLASSIFY if is_per_token else endpoints.CLASSIFY_EACH
    elif keys.input is not None:
        endpoint = endpoints.EMBEDDINGS
    else:
        endpoint = endpoints.SIMILARITY if isinstance(keys.inputs, dict) else endpoints.EMBED_AS_TEI
    return await _respond(request, endpoint)


def _asks_to_generate(request: web.Request, keys: _Keys, kind: TaskKind) -> bool:
    if keys.messages or keys.stream:
        return True
    if not isinstance(keys.parameters, dict):
        return False
    if any(map(keys.parameters.get, _GENERATION_PARAMETERS)):
        return True
    # `InferenceClient.text_generation` with no options sends only an empty `parameters`. So do its
    # calls to a classifier, and older releases' `feature_extraction`.
    is_hub_client = _HUB_CLIENT_FROM_1_0.search(request.headers.get(hdrs.USER_AGENT, ""))
    return bool(is_hub_client) and kind is TaskKind.EMBED and isinstance(keys.inputs, str)


async def _respond(request: web.Request, endpoint: endpoints.PoolingEndpoint) -> web.Response:
    with open_context(request, endpoint.name, generates=False) as context:
        reply = await endpoint.respond(context, await read_body(request))
        num_values = sum(each.values.size for each in context.pooled)
        return await large_json_response(reply, num_values, headers.final_headers(context))
