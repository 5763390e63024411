"""Tokenizes prompts and renders chat templates, without blocking the event loop."""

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

_MAX_INLINE_CHARACTERS = 1024  # up to here, tokenizing costs less than a hop to a thread
HUGE_TEXT_CHARACTERS = 1 << 17
MAX_CONCURRENT_HUGE_TEXTS = 2

# A huge text takes seconds and hundreds of megabytes to tokenize. In the default thread pool a
# few of them would block every chat request, and memory would grow with the number of threads.
_huge_text_pool = ThreadPoolExecutor(MAX_CONCURRENT_HUGE_TEXTS, "tokenize")


class PromptEncoder:
    """The model's tokenizer and chat template, behind async methods that use threads if needed."""

    def __init__(self, files: Files) -> None:
        """Parsing the tokenizer is slow, so call this on a thread. Raises `Fault`."""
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
        """Like `encode`, but each token comes with its position in the text."""
        locate = partial(
            self.tokenizer.locate, add_special_tokens=add_special_tokens, in_bytes=in_bytes
        )
        return await _tokenize(locate, text)

    async def render(self, messages: Sequence[Message], **options: Any) -> str:
        """`ChatTemplate.render`, always on a thread: a template can be slow on any input."""
        return await asyncio.to_thread(self.template.render, messages, **options)


async def _tokenize(function: Callable[[str], T], text: str) -> T:
    with tracing.span("tokenize"):
        if len(text) <= _MAX_INLINE_CHARACTERS:
            return function(text)
        pool = _huge_text_pool if len(text) > HUGE_TEXT_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(pool, function, text)
