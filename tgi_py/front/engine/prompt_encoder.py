"""Tokenizes prompts without blocking the event loop, and refuses far too long ones early."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeVar

from tgi_py.errors import InvalidRequest
from tgi_py.front.chat.format import ChatFormat, Prompt
from tgi_py.front.chat.template import ChatTemplate, processor_template
from tgi_py.front.engine.prompt_images import PromptImages
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.text.files import Files
from tgi_py.front.text.tokenizer import Tokenizer, TokenSpan
from tgi_py.system.offload import LARGE_SIZE, checkpoint, offload_if_large
from tgi_py.telemetry import tracing

T = TypeVar("T")

# Of one text, unless the context is longer. The tokenizer takes hundreds of bytes for each.
MAX_TOKENS = 1 << 20
_PIECE_CHARACTERS = 1 << 15
_MAX_TOKENS_PER_CUT = 128  # that cutting a text in two can add
_MAX_ADAPTER_FORMATS = 64  # of different templates: most adapters have their base's


class TooManyTokens(InvalidRequest):
    """A text was over its limit before all of it was tokenized. The words are TGI's."""

    def __init__(self, limit: int, at_least: int) -> None:
        super().__init__(
            f"`inputs` must have less than {limit} tokens. Given: {at_least} or more",
            field="inputs",
        )
        self.limit, self.at_least = limit, at_least


class PromptEncoder:
    """The model's tokenizer and chat format. The async methods use threads if needed."""

    def __init__(self, files: Files, model: ResolvedModel | None = None) -> None:
        """Parsing the tokenizer is slow, so call this on a thread. Raises `Fault`."""
        self.tokenizer = Tokenizer(files)
        self.max_tokens = MAX_TOKENS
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
        self,
        text: str,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        max_tokens: int | None = None,
    ) -> list[int]:
        """`max_tokens` only saves work: a text that is over it may raise `TooManyTokens`."""
        encode = partial(
            self.tokenizer.encode, text, add_special_tokens=add_special_tokens, truncate=truncate
        )
        return await self._run(encode, text, max_tokens)

    async def tokenize(
        self, text: str, add_special_tokens: bool = True, in_bytes: bool = True
    ) -> list[TokenSpan]:
        """Like `encode`, but each token comes with its position in the text."""
        locate = partial(
            self.tokenizer.locate, text, add_special_tokens=add_special_tokens, in_bytes=in_bytes
        )
        return await self._run(locate, text)

    async def encode_chat(self, prompt: Prompt, max_tokens: int | None = None) -> list[int]:
        """The ids of a rendered chat, which has its special tokens already."""

        def encode() -> list[int]:
            first, *rest = prompt.pieces
            ids = self.tokenizer.encode(first, add_special_tokens=prompt.add_special_tokens)
            for piece in rest:
                checkpoint()
                ids += self.tokenizer.encode_continuation(piece)
            return ids

        return await self._run(encode, prompt.text, max_tokens)

    async def tokenize_chat(self, prompt: Prompt, in_bytes: bool) -> list[TokenSpan]:
        """Like `encode_chat`, but each token comes with its position in the prompt's text."""

        def tokenize() -> list[TokenSpan]:
            locate, (piece, *rest) = self.tokenizer.locate, prompt.pieces
            spans = locate(piece, add_special_tokens=prompt.add_special_tokens, in_bytes=in_bytes)
            shift = -1  # for the newline before each later piece, as in `encode_continuation`
            for next_piece in rest:
                checkpoint()
                shift += len(piece.encode() if in_bytes else piece)
                piece = next_piece
                spans += [
                    TokenSpan(span.id, span.text, span.start + shift, span.stop + shift)
                    for span in locate("\n" + piece, add_special_tokens=False, in_bytes=in_bytes)
                    if span.stop > 1
                ]
            return spans

        return await self._run(tokenize, prompt.text)

    async def _run(self, function: Callable[[], T], text: str, max_tokens: int | None = None) -> T:
        def run() -> T:
            self.check_length(text, max_tokens or self.max_tokens)
            return function()

        with tracing.span("tokenize"):
            return await offload_if_large(run, size=len(text))

    def check_length(self, text: str, limit: int) -> None:
        """Refuses a large text with far too many tokens. Call this on a thread.

        It counts a piece at a time, which takes little memory and can stop at any piece.
        """
        if len(text) <= LARGE_SIZE:
            return
        at_least, max_per_character = 0, 1 if text.isascii() else 4
        for start in range(0, len(text), _PIECE_CHARACTERS):
            checkpoint()
            if at_least + max_per_character * (len(text) - start) <= limit:
                return
            piece = text[start : start + _PIECE_CHARACTERS]
            at_least += len(self.tokenizer.encode(piece, add_special_tokens=False))
            at_least -= _MAX_TOKENS_PER_CUT
            if at_least > limit:
                raise TooManyTokens(limit, at_least)
