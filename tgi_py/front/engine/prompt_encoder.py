"""Tokenizes prompts without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TypeVar

from tgi_py.front.chat.format import ChatFormat, Prompt
from tgi_py.front.chat.template import ChatTemplate, processor_template
from tgi_py.front.engine.prompt_images import PromptImages
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.text.files import Files
from tgi_py.front.text.tokenizer import Tokenizer, TokenSpan
from tgi_py.telemetry import tracing

T = TypeVar("T")

_MAX_INLINE_CHARACTERS = 1024  # up to here, tokenizing costs less than a hop to a thread
HUGE_TEXT_CHARACTERS = 1 << 17
MAX_CONCURRENT_HUGE_TEXTS = 2
_MAX_ADAPTER_FORMATS = 64  # of different templates: most adapters have their base's

# A huge text takes seconds and hundreds of megabytes to tokenize. In the default thread pool a
# few of them would block every chat request, and memory would grow with the number of threads.
_huge_text_pool = ThreadPoolExecutor(MAX_CONCURRENT_HUGE_TEXTS, "tokenize")


class PromptEncoder:
    """The model's tokenizer and chat format. The async methods use threads if needed."""

    def __init__(self, files: Files, model: ResolvedModel | None = None) -> None:
        """Parsing the tokenizer is slow, so call this on a thread. Raises `Fault`."""
        self.tokenizer = Tokenizer(files)
        self.template = ChatTemplate(files)
        self.images = PromptImages(model, self.tokenizer)
        make_format = partial(ChatFormat, tokenizer=self.tokenizer, processor=self.images.processor)
        self.chat_format = self._format_with_images = make_format(self.template)
        if self.images.processor and (template := processor_template(files)) != self.template:
            self._format_with_images = make_format(template)
        self._adapter_format = lru_cache(_MAX_ADAPTER_FORMATS)(make_format)

    def format_of(
        self, adapter_template: ChatTemplate | None, has_images: bool = False
    ) -> ChatFormat:
        """The chat format of an adapter, or of the base. Call this on a thread."""
        base = self._format_with_images if has_images else self.chat_format
        if adapter_template is None:
            return base
        template = adapter_template.on_top_of(self.template)
        return base if template == self.template else self._adapter_format(template)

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

    async def encode_chat(self, prompt: Prompt) -> list[int]:
        """The ids of a rendered chat, which has its special tokens already."""

        def encode(_: str) -> list[int]:
            first, *rest = prompt.pieces
            ids = self.tokenizer.encode(first, add_special_tokens=prompt.add_special_tokens)
            for piece in rest:
                ids += self.tokenizer.encode_continuation(piece)
            return ids

        return await _tokenize(encode, prompt.text)

    async def tokenize_chat(self, prompt: Prompt, in_bytes: bool) -> list[TokenSpan]:
        """Like `encode_chat`, but each token comes with its position in the prompt's text."""
        spans: list[TokenSpan] = []
        offset = 0
        for index, piece in enumerate(prompt.pieces):
            anchor = "\n" if index else ""  # as in `encode_continuation`
            shift = offset - len(anchor)
            located = await self.tokenize(
                anchor + piece, prompt.add_special_tokens and not index, in_bytes
            )
            spans += (
                [
                    s._replace(start=s.start + shift, stop=s.stop + shift)
                    for s in located
                    if s.stop > 1
                ]
                if index
                else located
            )
            offset += len(piece.encode() if in_bytes else piece)
        return spans


async def _tokenize(function: Callable[[str], T], text: str) -> T:
    with tracing.span("tokenize"):
        if len(text) <= _MAX_INLINE_CHARACTERS:
            return function(text)
        pool = _huge_text_pool if len(text) > HUGE_TEXT_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(pool, function, text)
