"""A message's content: one text, or parts that are texts and images."""

from collections.abc import Iterable

from tgi_py.front.media.source import ImageSource

Part = str | ImageSource
Content = str | tuple[Part, ...]


def parts_of(content: Content) -> tuple[Part, ...]:
    return (content,) if isinstance(content, str) else content


def images_of(content: Content) -> list[ImageSource]:
    return [part for part in parts_of(content) if isinstance(part, ImageSource)]


def joined(content: Content) -> str:
    """The content's text alone."""
    if isinstance(content, str):
        return content
    return "\n".join(part for part in content if isinstance(part, str))


def concatenate(separator: str, contents: Iterable[Content]) -> Content:
    """The contents as one. That is a text, unless it has images."""
    parts: list[Part] = []
    for index, content in enumerate(contents):
        added = list(content) if images_of(content) else [joined(content)]
        if parts and isinstance(last := parts[-1], str):
            parts[-1] = last + separator + (str(added.pop(0)) if isinstance(added[0], str) else "")
        elif index and isinstance(added[0], str):
            added[0] = separator + added[0]
        parts += added
    whole = tuple(filter(None, parts))
    return whole if images_of(whole) else joined(whole)
