"""The routes that generate: each picks a dialect, and sends its answer whole or as a stream."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from aiohttp import web
from msgspec import Struct

from tgi_py.errors import RequestError
from tgi_py.front.api.answer import Answer
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.http import headers, sse
from tgi_py.front.api.http.messages import CALLS, caller_of, error_body, read, reply
from tgi_py.front.api.openai import chat, completions
from tgi_py.front.api.openai.types import ChatRequest, CompletionRequest
from tgi_py.front.api.tgi import generate as native
from tgi_py.front.api.tgi.types import CompatGenerateRequest, GenerateRequest


@dataclass(frozen=True, slots=True)
class _Begun:
    answer: Answer
    stream: bool
    openai: bool = False
    in_list: bool = False


class _Invocation(Struct):
    inputs: object = None
    messages: object = None
    prompt: object = None


def open_call(request: web.Request, name: str) -> AbstractContextManager[RequestContext]:
    traceparent = request.headers.get("traceparent", "")
    return request.app[CALLS].open(name, traceparent, caller_of(request).hub_token)


async def compat_generate(request: web.Request) -> web.StreamResponse:
    async def begin(call: RequestContext) -> _Begun:
        body = await read(request, CompatGenerateRequest)
        tag = call.engine.info.pipeline_tag
        full_text = call.settings.behaviour.root_returns_full_text and tag in (
            None,
            "text-generation",
        )
        answer = await native.start(call, body, bool(body.stream), full_text)
        return _Begun(answer, bool(body.stream), in_list=True)

    return await _respond(request, "compat_generate", begin)


async def generate(request: web.Request) -> web.StreamResponse:
    async def begin(call: RequestContext) -> _Begun:
        return _Begun(await native.start(call, await read(request, GenerateRequest), False), False)

    return await _respond(request, "generate", begin)


async def generate_stream(request: web.Request) -> web.StreamResponse:
    async def begin(call: RequestContext) -> _Begun:
        return _Begun(await native.start(call, await read(request, GenerateRequest), True), True)

    return await _respond(request, "generate_stream", begin)


async def chat_completions(request: web.Request) -> web.StreamResponse:
    async def begin(call: RequestContext) -> _Begun:
        body = await read(request, ChatRequest)
        return _Begun(await chat.start(call, body), bool(body.stream), openai=True)

    return await _respond(request, "chat_completions", begin)


async def text_completions(request: web.Request) -> web.StreamResponse:
    async def begin(call: RequestContext) -> _Begun:
        body = await read(request, CompletionRequest)
        return _Begun(await completions.start(call, body), bool(body.stream), openai=True)

    return await _respond(request, "completions", begin)


async def invocations(request: web.Request) -> web.StreamResponse:
    keys = await read(request, _Invocation)
    if keys.inputs is not None:
        return await compat_generate(request)
    if keys.messages is not None:
        return await chat_completions(request)
    if keys.prompt is not None:
        return await text_completions(request)
    raise invalid("body", "must have `inputs`, `messages` or `prompt`")


async def _respond(
    request: web.Request, name: str, begin: Callable[[RequestContext], Awaitable[_Begun]]
) -> web.StreamResponse:
    stream, ending = None, b""
    try:
        with open_call(request, name) as call:
            begun = await begin(call)
            if not begun.stream:
                whole = await begun.answer.whole()
                return reply([whole] if begun.in_list else whole, headers.at_end(call))
            stream = sse.EventStream(request, headers.at_start(call))
            try:
                await stream.send_all(begun.answer.events())
            except ConnectionError:  # the caller left, and aiohttp is about to cancel us
                raise asyncio.CancelledError from None
    except RequestError as error:
        if stream is None or not stream.prepared:
            raise
        ending = sse.frame(error_body(error, begun.openai))
    with suppress(ConnectionError):  # the caller left with the last event
        await stream.write_eof(ending + sse.DONE if begun.openai else ending)
    return stream
