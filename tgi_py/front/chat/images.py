"""Fits the images of a conversation to what its model and its template can take."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec.structs import replace

from tgi_py.front.chat.content import Part, images_of, parts_of
from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.media.source import ImageSource

_MOVED = "[An image, which the next message shows.]"
_INTRODUCTION = "The function returned this:"


def images_in(messages: Iterable[ChatMessage]) -> list[ImageSource]:
    return [image for message in messages for image in images_of(message.content)]


def without_images(conversation: Conversation, reason: str) -> Conversation:
    """The conversation for a model that cannot see. Raises `InvalidRequest`."""

    def text_of(part: Part) -> str:
        if isinstance(part, ImageSource) and not part.substitute:
            raise part.refusal(f"is an image, but {reason}")
        return part if isinstance(part, str) else part.substitute

    messages = (
        replace(each, content="\n".join(map(text_of, each.content)))
        if images_of(each.content)
        else each
        for each in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))


def check_image_roles(messages: Iterable[ChatMessage]) -> None:
    """Templates refuse an image in any other role, or drop it."""
    for message in messages:
        if message.role not in ("user", "tool") and (images := images_of(message.content)):
            raise images[0].refusal("is an image, which only a user or a tool may send")


def with_markers(message: ChatMessage, marker: str) -> ChatMessage:
    """The message with its images written as text, for a template that knows only text."""
    if not images_of(message.content):
        return message
    runs = groupby(parts_of(message.content), lambda part: isinstance(part, str))
    texts = (
        "\n".join(map(str, run)) if is_text else marker * len(list(run)) for is_text, run in runs
    )
    return replace(message, content="".join(texts))


def with_results_images_moved(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    """Puts the images of each run of tool results in a user's message after it."""
    moved: list[Part] = []
    for message in messages:
        if message.role == "tool":
            if images := images_of(message.content):
                moved += images
                texts = (part if isinstance(part, str) else _MOVED for part in message.content)
                message = replace(message, content="\n".join(texts))
        elif moved:
            shown, moved = (_INTRODUCTION, *moved), []
            if message.role == "user":  # many templates insist that roles alternate
                message = replace(message, content=(*shown, *parts_of(message.content)))
            else:
                yield ChatMessage("user", shown)
        yield message
    if moved:
        yield ChatMessage("user", (_INTRODUCTION, *moved))
