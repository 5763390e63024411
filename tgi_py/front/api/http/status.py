"""The routes that describe the server: its health, its models and its metrics."""

import asyncio

from aiohttp import hdrs, web

from tgi_py.errors import Unavailable
from tgi_py.front.api.errors import NotFound
from tgi_py.front.api.http.generation import open_context
from tgi_py.front.api.http.messages import caller_of, engine_of, json_response
from tgi_py.front.api.openai import common
from tgi_py.front.api.openai.reply_types import ModelList
from tgi_py.front.api.tgi import describe, generate
from tgi_py.front.api.tgi.types import GenerateParameters, GenerateRequest
from tgi_py.telemetry.metrics import CONTENT_TYPE

STARTED = web.AppKey("started", asyncio.Event)


async def health(request: web.Request) -> web.Response:
    if not engine_of(request).healthy:
        raise Unavailable("unhealthy")
    return web.Response()


async def live(request: web.Request) -> web.Response:
    return web.Response()


async def startup(request: web.Request) -> web.Response:
    """The startup probe, which generates one token. An encoder has run in its warm-up.

    It needs no key, so it stops generating after its first success.
    """
    if engine_of(request).info.task.generates and not request.app[STARTED].is_set():
        probe = GenerateRequest("Ready?", GenerateParameters(max_new_tokens=1))
        with open_context(request, "startup") as context:
            await (await generate.start(context, probe, stream=False)).response()
        request.app[STARTED].set()
    return web.Response()


async def info(request: web.Request) -> web.Response:
    return json_response(describe.info(engine_of(request)))


async def models(request: web.Request) -> web.Response:
    return json_response(_models(request))


async def model(request: web.Request) -> web.Response:
    for listed in _models(request).data:
        if listed.id == request.match_info["id"]:
            return json_response(listed)
    raise NotFound("There is no such model: /v1/models lists them")


async def metrics(request: web.Request) -> web.Response:
    recorded = engine_of(request).metrics
    if request.headers.get(hdrs.ACCEPT) == "application/json":
        return json_response(recorded.as_json())
    return web.Response(body=recorded.render().encode(), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE})


def _models(request: web.Request) -> ModelList:
    return common.models(engine_of(request), with_adapters=caller_of(request).is_authorized)
