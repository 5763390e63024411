"""Text to token ids, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tgi_py.front.chat.template import ChatTemplate, Message
from tgi_py.front.text.files import Files
from tgi_py.front.text.tokenizer import Tokenizer, TokenSpan
from tgi_py.telemetry import tracing

T = TypeVar("T")

_INLINE_CHARACTERS = 1024  # up to here, tokenising costs less than a trip to a thread
HUGE_CHARACTERS = 1 << 17
HUGE_AT_ONCE = 2

# A huge text takes seconds and hundreds of megabytes. In the shared pool a few of them would hold
# up every chat, and memory would grow with the pool.
_huge_texts = ThreadPoolExecutor(HUGE_AT_ONCE, "tokenize")


class PromptEncoder:
    def __init__(self, files: Files) -> None:
        """Slow enough to want a thread. Raises `Fault`."""
        self.tokenizer = Tokenizer(files)
        self.template = ChatTemplate(files)

    async def encode(
        self, text: str, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        encode = partial(
            self.tokenizer.encode, add_special_tokens=add_special_tokens, truncate=truncate
        )
        return await _tokenize(encode, text)

    async def tokenize(
        self, text: str, add_special_tokens: bool = True, in_bytes: bool = True
    ) -> list[TokenSpan]:
        locate = partial(
            self.tokenizer.locate, add_special_tokens=add_special_tokens, in_bytes=in_bytes
        )
        return await _tokenize(locate, text)

    async def render(self, messages: Sequence[Message], **options: Any) -> str:
        """`ChatTemplate.render`, always on a thread: a template can be slow on any input."""
        return await asyncio.to_thread(self.template.render, messages, **options)


async def _tokenize(function: Callable[[str], T], text: str) -> T:
    with tracing.span("tokenize"):
        if len(text) <= _INLINE_CHARACTERS:
            return function(text)
        pool = _huge_texts if len(text) > HUGE_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(pool, function, text)
