"""The TextGeneration service of proto/public.proto."""

import asyncio
from contextlib import AbstractContextManager, aclosing
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from grpclib.server import Stream

from tgi_py.front.api import limits
from tgi_py.front.api.answer import Answer
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import Malformed, TooSlow
from tgi_py.front.api.grpc import public_pb2 as pb
from tgi_py.front.api.grpc.mapping import (
    chat_request,
    classify_response,
    generate_request,
    pooling_request,
    to_message,
)
from tgi_py.front.api.grpc.public_grpc import TextGenerationBase
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.keys import Caller
from tgi_py.front.api.openai import chat
from tgi_py.front.api.pooling import classify, embed, rerank
from tgi_py.front.api.pooling import types as pooling
from tgi_py.front.api.tgi import describe, generate
from tgi_py.system.offload import offload

M = TypeVar("M", bound=Message)


class TextGeneration(TextGenerationBase):
    """The RPC handlers. They use the same dialect code as the HTTP routes."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._engine = handler.engine
        self._names = handler.engine.info.model_names

    async def Generate(self, stream: Stream[pb.GenerateRequest, pb.GenerateResponse]) -> None:
        with self._open(stream, "generate") as context:
            body = generate_request(await _receive(stream), self._names)
            answer = await generate.start(context, body, stream=False)
            await _send_response(stream, context, answer, pb.GenerateResponse)

    async def GenerateStream(
        self, stream: Stream[pb.GenerateRequest, pb.GenerateStreamResponse]
    ) -> None:
        with self._open(stream, "generate_stream") as context:
            body = generate_request(await _receive(stream), self._names)
            answer = await generate.start(context, body, stream=True)
            await _send_events(stream, answer, pb.GenerateStreamResponse)

    async def Chat(self, stream: Stream[pb.ChatRequest, pb.ChatResponse]) -> None:
        with self._open(stream, "chat_completions") as context:
            answer = await chat.start(context, chat_request(await _receive(stream), self._names))
            await _send_response(stream, context, answer, pb.ChatResponse)

    async def ChatStream(self, stream: Stream[pb.ChatRequest, pb.ChatStreamResponse]) -> None:
        with self._open(stream, "chat_completions") as context:
            answer = await chat.start(context, chat_request(await _receive(stream), self._names))
            await _send_events(stream, answer, pb.ChatStreamResponse)

    async def Embed(self, stream: Stream[pb.EmbedRequest, pb.EmbedResponse]) -> None:
        with self._open(stream, "embeddings", generates=False) as context:
            body = pooling_request(await _receive(stream), pooling.EmbeddingsRequest, self._names)
            reply = await embed.embeddings(context, body)
            size = sum(each.values.size for each in context.pooled) // 16
            await _send(
                stream, await offload(lambda: to_message(reply, pb.EmbedResponse), size=size)
            )

    async def Rerank(self, stream: Stream[pb.RerankRequest, pb.RerankResponse]) -> None:
        with self._open(stream, "rerank", generates=False) as context:
            body = pooling_request(
                await _receive(stream), pooling.RerankDocumentsRequest, self._names
            )
            await _send(
                stream, to_message(await rerank.rerank_documents(context, body), pb.RerankResponse)
            )

    async def Classify(self, stream: Stream[pb.ClassifyRequest, pb.ClassifyResponse]) -> None:
        with self._open(stream, "classify", generates=False) as context:
            body = pooling_request(await _receive(stream), pooling.ClassifyRequest, self._names)
            results = await classify.classify_each(context, body)
            size = sum(map(len, results))
            await _send(stream, await offload(lambda: classify_response(results), size=size))

    async def Tokenize(self, stream: Stream[pb.TokenizeRequest, pb.TokenizeResponse]) -> None:
        self._authenticate(stream)
        tokenized = await describe.tokenize(self._engine, (await _receive(stream)).inputs)
        tokens = (to_message(token, pb.TokenizeResponse.Token) for token in tokenized)
        reply = await offload(lambda: pb.TokenizeResponse(tokens=tokens), size=8 * len(tokenized))
        await _send(stream, reply)

    async def Info(self, stream: Stream[pb.InfoRequest, pb.InfoResponse]) -> None:
        await _receive(stream)
        await _send(stream, to_message(describe.info(self._engine), pb.InfoResponse))

    def _authenticate(self, stream: Stream[Any, Any]) -> Caller:
        caller = Caller(self._engine.settings, _metadata(stream, "authorization"))
        caller.require_key()
        return caller

    def _open(
        self, stream: Stream[Any, Any], route: str, generates: bool = True
    ) -> AbstractContextManager[RequestContext]:
        hub_token = self._authenticate(stream).hub_token
        return self._handler.open(route, _metadata(stream, "traceparent"), hub_token, generates)


def _metadata(stream: Stream[Any, Any], key: str) -> str:
    return str(stream.metadata.get(key, "")) if stream.metadata else ""


async def _receive(stream: Stream[M, Any]) -> M:
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            message = await stream.recv_message()
    except TimeoutError:
        raise TooSlow(f"The request must arrive within {limits.BODY_SECONDS} s") from None
    except NotImplementedError:
        raise Malformed("The request must not be compressed") from None
    except (DecodeError, AssertionError):  # grpclib asserts on a truncated message
        message = None
    if message is None:
        raise Malformed("The call did not bring a valid request")
    return message


async def _send(stream: Stream[Any, M], message: M) -> None:
    # HTTP/2's flow control hides a stalled reader from TCP_USER_TIMEOUT, so time it here.
    try:
        async with asyncio.timeout(limits.STALLED_READER_SECONDS):
            await stream.send_message(message)
    except TimeoutError:
        raise TooSlow(f"The caller read nothing for {limits.STALLED_READER_SECONDS} s") from None


async def _send_response(
    stream: Stream[Any, M], context: RequestContext, answer: Answer, kind: type[M]
) -> None:
    response = await answer.response()
    await _send(stream, await context.build_reply(lambda: to_message(response, kind)))


async def _send_events(stream: Stream[Any, M], answer: Answer, kind: type[M]) -> None:
    async with aclosing(answer.events()) as batches:
        async for events in batches:
            for event in events:
                await _send(stream, to_message(event, kind))
