"""The routes of OpenAI's Responses API."""

from aiohttp import web

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import NotFound
from tgi_py.front.api.http import sse
from tgi_py.front.api.http.generation import StartedRequest, run_request
from tgi_py.front.api.http.messages import engine_of, json_response, read_json
from tgi_py.front.api.responses import respond
from tgi_py.front.api.responses.errors import NOT_STORED
from tgi_py.front.api.responses.reply_types import DeletedResponse
from tgi_py.front.api.responses.request_types import ResponsesRequest
from tgi_py.front.api.responses.store import ResponseStore

STORE = web.AppKey("response_store", ResponseStore)


async def create(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, ResponsesRequest)
        answer = await respond.start(context, body, request.app[STORE])
        framing = sse.Framing(answer.error_events, sse.named_frame)
        return StartedRequest(answer, bool(body.stream), framing)

    return await run_request(request, "responses", start)


async def count_tokens(request: web.Request) -> web.Response:
    body = await read_json(request, ResponsesRequest)
    return json_response(await respond.count_tokens(engine_of(request), body, request.app[STORE]))


async def retrieve(request: web.Request) -> web.Response:
    if not (stored := request.app[STORE].get(request.match_info["id"])):
        raise NotFound(f"This id {NOT_STORED}")
    return web.Response(body=stored.response, content_type="application/json")


async def delete(request: web.Request) -> web.Response:
    if not request.app[STORE].delete(response_id := request.match_info["id"]):
        raise NotFound(f"This id {NOT_STORED}")
    return json_response(DeletedResponse(response_id))
