"""The routes of Anthropic's Messages API."""

from aiohttp import web

from tgi_py.front.api.anthropic import errors, messages
from tgi_py.front.api.anthropic.request_types import CountTokensRequest, MessagesRequest
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.http import sse
from tgi_py.front.api.http.generation import StartedRequest, run_request
from tgi_py.front.api.http.messages import engine_of, json_response, read_json

_FRAMING = sse.Framing(lambda error: [errors.error_body(error)], sse.named_frame)


async def create(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, MessagesRequest)
        return StartedRequest(await messages.start(context, body), bool(body.stream), _FRAMING)

    return await run_request(request, "messages", start)


async def count_tokens(request: web.Request) -> web.Response:
    body = await read_json(request, CountTokensRequest)
    return json_response(await messages.count_tokens(engine_of(request), body))
