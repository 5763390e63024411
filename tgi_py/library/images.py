"""The images that a library call gives as objects, which a JSON body cannot hold."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai.conversation import ImageObjects

# The type of a part, which is also the key of its image: OpenAI's, transformers' and vLLM's.
_IMAGE_TYPES = ("image_url", "image", "image_pil")


def extract_images(messages: Any) -> tuple[Any, ImageObjects]:
    """The messages with an empty URL for each image, and the images. Raises `InvalidRequest`.

    Whatever is not an image stays as it is, for the server's decoder to judge.
    """
    if not isinstance(messages, list | tuple):
        return messages, {}
    rewritten, images = list(messages), {}
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            continue
        parts = list(content)
        for position, part in enumerate(content):
            if (image := _image_of(part, f"messages[{index}].content[{position}]")) is not None:
                images[index, position] = image
                parts[position] = {"type": "image_url", "image_url": {"url": ""}}
        rewritten[index] = {**message, "content": parts}
    return rewritten, images


def _image_of(part: object, field: str) -> str | bytes | Image | None:
    if not isinstance(part, Mapping) or (kind := part.get("type")) not in _IMAGE_TYPES:
        return None
    image = part.get(kind, part.get("url"))
    if isinstance(image, Mapping):
        image = image.get("url")
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | bytes | Image):
        problem = f"must be a URL, a PIL image or a file's bytes. Given: a {type(image).__name__}"
        raise invalid(f"{field}.{kind}", problem)
    return None if kind == "image_url" and isinstance(image, str) else image
