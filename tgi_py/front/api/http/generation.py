"""The generation routes. Each picks a dialect, and sends its response as JSON or as a stream."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from aiohttp import web
from msgspec import Struct

from tgi_py.errors import RequestError
from tgi_py.front.api.answer import Answer
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.decoding import decode
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.http import headers, sse
from tgi_py.front.api.http.messages import (
    REQUEST_HANDLER,
    caller_of,
    error_body,
    large_json_response,
    read_body,
    read_json,
)
from tgi_py.front.api.openai import chat, completions
from tgi_py.front.api.openai import errors as openai_errors
from tgi_py.front.api.openai.request_types import ChatRequest, CompletionRequest
from tgi_py.front.api.tgi import generate as native
from tgi_py.front.api.tgi.types import CompatGenerateRequest, GenerateRequest

_NATIVE_FRAMING = sse.Framing(lambda error: [error_body(error)])
_OPENAI_FRAMING = sse.Framing(lambda error: [openai_errors.error_body(error)], terminator=sse.DONE)


@dataclass(frozen=True, slots=True)
class StartedRequest:
    """A submitted request, and how to send its response."""

    answer: Answer
    stream: bool
    framing: sse.Framing = _NATIVE_FRAMING
    wrap_in_list: bool = False


class _Invocation(Struct):
    """The keys that show which API a SageMaker `/invocations` body is meant for."""

    inputs: object = None
    messages: object = None
    prompt: object = None


def open_context(
    request: web.Request, route: str, generates: bool = True
) -> AbstractContextManager[RequestContext]:
    """Opens a request's context, with the trace parent and Hub token from its headers."""
    traceparent = request.headers.get("traceparent", "")
    hub_token = caller_of(request).hub_token
    return request.app[REQUEST_HANDLER].open(route, traceparent, hub_token, generates)


async def compat_generate(request: web.Request) -> web.StreamResponse:
    """`POST /`, which streams or not according to the body."""

    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, CompatGenerateRequest)
        is_decoder = context.engine.info.pipeline_tag in (None, "text-generation")
        full_text = context.settings.behaviour.root_returns_full_text and is_decoder
        answer = await native.start(context, body, bool(body.stream), full_text)
        return StartedRequest(answer, bool(body.stream), wrap_in_list=True)

    return await run_request(request, "compat_generate", start)


async def generate(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, GenerateRequest)
        return StartedRequest(await native.start(context, body, stream=False), stream=False)

    return await run_request(request, "generate", start)


async def generate_stream(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, GenerateRequest)
        return StartedRequest(await native.start(context, body, stream=True), stream=True)

    return await run_request(request, "generate_stream", start)


async def chat_completions(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, ChatRequest)
        return StartedRequest(await chat.start(context, body), bool(body.stream), _OPENAI_FRAMING)

    return await run_request(request, "chat_completions", start)


async def text_completions(request: web.Request) -> web.StreamResponse:
    async def start(context: RequestContext) -> StartedRequest:
        body = await read_json(request, CompletionRequest)
        answer = await completions.start(context, body)
        return StartedRequest(answer, bool(body.stream), _OPENAI_FRAMING)

    return await run_request(request, "completions", start)


async def invocations(request: web.Request) -> web.StreamResponse:
    """SageMaker's single route, which dispatches on the keys of the body."""
    keys = decode(await read_body(request), _Invocation)
    if keys.inputs is not None:
        return await compat_generate(request)
    if keys.messages is not None:
        return await chat_completions(request)
    if keys.prompt is not None:
        return await text_completions(request)
    raise invalid("body", "must have `inputs`, `messages` or `prompt`")


async def run_request(
    request: web.Request, route: str, start: Callable[[RequestContext], Awaitable[StartedRequest]]
) -> web.StreamResponse:
    """Runs a request. An error after the stream has begun is sent as its last event."""
    stream = None
    last_events: Sequence[object] = ()
    try:
        with open_context(request, route) as context:
            started = await start(context)
            if not started.stream:
                response = await started.answer.response()
                return await large_json_response(
                    [response] if started.wrap_in_list else response,
                    context.reply_size,
                    headers.final_headers(context),
                )
            stream = sse.EventStream(request, headers.initial_headers(context))
            try:
                await stream.send_all(started.answer.events(), started.framing)
            except ConnectionError:  # the client left, and aiohttp is about to cancel this task
                raise asyncio.CancelledError from None
    except RequestError as error:
        if stream is None or not stream.prepared:
            raise
        last_events = started.framing.error_events(error)
    framing = started.framing
    with suppress(ConnectionError):  # the client may disconnect right after the last event
        await stream.write_eof(b"".join(map(framing.frame, last_events)) + framing.terminator)
    return stream
