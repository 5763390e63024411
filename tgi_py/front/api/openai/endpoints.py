"""The OpenAI routes, for callers that have a request's JSON and no HTTP connection."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tgi_py.front.api.answer import Answer
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.decoding import decode_body
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.openai import chat, completions
from tgi_py.front.api.openai.conversation import ImageObjects, attach_images
from tgi_py.front.api.openai.request_types import ChatRequest, CompletionRequest


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One route: the type of its body, and the function that starts answering it."""

    name: str  # in logs and traces
    body_type: type[Struct]
    input_field: str  # of the body: the one that holds the prompt
    start: Callable[[RequestContext, Any], Awaitable[Answer]]

    @asynccontextmanager
    async def open(
        self, handler: RequestHandler, body: bytes, images: ImageObjects | None = None
    ) -> AsyncIterator[Answer]:
        """Submits a request. Leaving the block cancels it. Raises `RequestError`."""
        with handler.open(self.name, traceparent="", hub_token=None) as context:
            request: Any = decode_body(body, self.body_type)
            if images:
                attach_images(request, images)
            yield await self.start(context, request)

    async def complete(
        self, handler: RequestHandler, body: bytes, images: ImageObjects | None = None
    ) -> Any:
        """The reply that HTTP would give without streaming."""
        async with self.open(handler, body, images) as answer:
            return await answer.response()


COMPLETIONS = Endpoint("completions", CompletionRequest, "prompt", completions.start)
CHAT = Endpoint("chat_completions", ChatRequest, "messages", chat.start)
BY_PATH = {"/v1/completions": COMPLETIONS, "/v1/chat/completions": CHAT}
