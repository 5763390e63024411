"""Puts a request's images into its prompt, or refuses them if the model takes none."""

import json
import logging
from dataclasses import replace

from tgi_py.errors import TemplateError
from tgi_py.front.chat.conversation import Conversation
from tgi_py.front.chat.format import Prompt
from tgi_py.front.chat.images import check_image_roles, images_in, without_images
from tgi_py.front.chat.plan import Start
from tgi_py.front.chat.quoting import BREAK, TokenBreaker
from tgi_py.front.media.inline import split_inline_images
from tgi_py.front.media.loader import ImageLoader
from tgi_py.front.media.processors.base import ImageProcessor, ModelFacts, UnusableConfig
from tgi_py.front.media.processors.registry import TEXT_ONLY, make_processor, processor_type
from tgi_py.front.media.spans import place_images
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.text.files import named_tokens, tokenizer_config
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.media import PromptImage
from tgi_py.specs.vision.processor import image_processor_config
from tgi_py.specs.vision.registry import has_tower
from tgi_py.system.offload import offload_if_large

log = logging.getLogger(__name__)


class PromptImages:
    """The steps from a request's images to `Request.images`. Each passes a text prompt through."""

    def __init__(self, model: ResolvedModel | None, tokenizer: Tokenizer) -> None:
        """Raises `Fault`."""
        self._tokenizer = tokenizer
        found = _find_processor(model, tokenizer) if model and model.task.generates else TEXT_ONLY
        self.processor = None if isinstance(found, str) else found
        self._refusal_reason = found if isinstance(found, str) else ""
        self._reads_inline = False
        if model and self.processor:
            self._loader = ImageLoader(self.processor, model.settings)
            self._breaker = TokenBreaker({self.processor.placeholder, self.processor.image_token})
            asked = model.settings.inline_images
            # Gemma 3 was served as text first, and its users' prompts may hold Markdown.
            self._reads_inline = model.model_type != "gemma3" if asked is None else asked

    def admit(self, conversation: Conversation) -> Conversation:
        """The conversation as the model can take it. Raises `InvalidRequest`."""
        if not images_in(conversation.messages):
            return conversation
        if not self.processor:
            return without_images(conversation, self._refusal_reason)
        check_image_roles(conversation.messages)
        return conversation

    async def find_inline(self, text: str, field: str, add_special_tokens: bool) -> Prompt | None:
        """The prompt of a plain text that has images in TGI's form. None for any other text."""
        if not (self.processor and self._reads_inline):
            return None
        texts, sources = split_inline_images(text, field, self._loader.max_images + 1)
        if not sources:
            return None
        join, quote = self.processor.join_plain_prompt, self._breaker.apply
        pieces = await offload_if_large(
            lambda: join(list(map(quote, texts))).split(BREAK), size=sum(map(len, texts))
        )
        adds_special_tokens = add_special_tokens and self.processor.adds_special_tokens
        return Prompt(pieces, Start.IN_TEXT, tuple(sources), (), adds_special_tokens)

    async def load(self, prompt: Prompt, max_tokens: int = 0, may_exceed: bool = True) -> Prompt:
        """The prompt with its images loaded, and their tokens in its text.

        The arguments are those of `ImageLoader.load`. The defaults suit a prompt that will only be
        counted. Raises `InvalidRequest`.
        """
        if not (self.processor and prompt.sources):
            return prompt
        text = BREAK.join(prompt.pieces)
        if (count := text.count(self.processor.placeholder)) != len(prompt.sources):
            raise TemplateError(
                f"the chat template writes {count} placeholders for {len(prompt.sources)} images"
            )
        images = await self._loader.load(prompt.sources, max_tokens, may_exceed)
        expand = self.processor.expand
        pieces = await offload_if_large(lambda: expand(text, images).split(BREAK), size=len(text))
        return replace(prompt, pieces=pieces, images=tuple(images))

    def place(
        self, ids: list[int], prompt: Prompt, max_tokens: int | None
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """A loaded prompt's `ids`, truncated to `max_tokens`, and where its images lie in them."""
        if not (self.processor and prompt.images):
            return self._tokenizer.truncate(ids, max_tokens) if max_tokens else ids, ()
        token_id = self.processor.image_token_id
        return place_images(ids, prompt.images, token_id, self._tokenizer, max_tokens or None)


def _find_processor(model: ResolvedModel, tokenizer: Tokenizer) -> ImageProcessor | str:
    """The model's processor, or why it takes no images."""
    settings, vision = model.settings, model.spec.vision if model.spec else None
    kind = processor_type(
        vision.family if vision else None, model.model_type, model.spec is not None
    )
    has_vision = model.spec is not None and has_tower(model.config, model.spec)
    if not settings.max_images and (has_vision or not isinstance(kind, str)):
        return "the server has --max-images 0"
    if isinstance(kind, str):
        return "this model is served for text alone: the log says why" if has_vision else kind
    tokens = named_tokens(tokenizer_config(model.files))
    facts = ModelFacts(image_processor_config(model.files), vision, tokenizer, tokens)
    try:
        return make_processor(kind, facts, json.loads(settings.image_processor_kwargs or "{}"))
    except UnusableConfig as error:
        log.warning("The model has a vision tower, but is served for text alone: %s", error)
        return f"this model is served for text alone: {error}"
