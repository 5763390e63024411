"""Turns a library call's arguments into request bodies.

A body is written as JSON and read by the server's own decoder, so both accept the same requests.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import msgspec

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai.conversation import ImageObjects
from tgi_py.front.api.openai.endpoints import CHAT, COMPLETIONS, Endpoint
from tgi_py.front.api.openai.reply_types import OutputMessage
from tgi_py.library.images import extract_images

# Other libraries' names for fields, where the nearest spelling would be another field.
_OTHER_NAMES = {"max_new_tokens": "max_tokens", "num_return_sequences": "n"}
# The OpenAI routes accept these and do nothing with them.
_WITHOUT_EFFECT = {"user", "metadata", "store"}


@dataclass(frozen=True, slots=True)
class RequestBatch:
    """Requests to one endpoint that differ only in their prompt or their messages."""

    endpoint: Endpoint
    inputs: list[Any]
    fields: Mapping[str, Any]
    stream: bool = False

    def __post_init__(self) -> None:
        check_fields(self.fields, self.endpoint.body_type, self.endpoint.input_field)

    def body(self, index: int) -> tuple[bytes, ImageObjects]:
        """The JSON, and the images that go beside it. Raises `InvalidRequest`."""
        given = self.inputs[index]
        if isinstance(given, list | tuple) and given and isinstance(given[0], str | list | tuple):
            # The route would take it for several prompts, and `text` would show only the first.
            problem = "holds several where one prompt or chat is expected"
            raise invalid(self.endpoint.input_field, problem)
        given, images = extract_images(given) if self.endpoint is CHAT else (given, {})
        return to_json(
            {**self.fields, self.endpoint.input_field: given, "stream": self.stream}
        ), images


def check_fields(fields: Iterable[str], body_type: type[msgspec.Struct], input_field: str) -> None:
    """The server ignores fields that it does not know. In Python code, one is a mistake."""
    known = set(body_type.__struct_fields__) - {input_field}
    for name in fields:
        if name == "stream":
            raise invalid(name, "is not a field here: call `stream()` to stream")
        if name not in known | _WITHOUT_EFFECT:
            meant = get_close_matches(_OTHER_NAMES.get(name, name), known, 1, 0.8)
            hint = "".join(f": try `{near}`" for near in meant)
            raise invalid(name, f"is not a field of this request{hint}")


def to_json(value: object, field: str | None = None) -> bytes:
    """A whole request, or its part `field`. Raises `InvalidRequest`."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        reason = "it holds a NaN or an infinity" if "Out of range float" in str(error) else error
        subject = f"`{field}`" if field else "The request"
        raise InvalidRequest(
            f"{subject} cannot be written as JSON: {reason}", field=field
        ) from None


def completion_requests(prompts: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`prompts` is one prompt, as text or token ids, or any number of them."""
    items = [prompts] if isinstance(prompts, str) else as_list(prompts, "prompts")
    if _is_conversation(items) or (items and _is_conversation(items[0])):
        raise invalid("prompts", "holds chat messages: call `chat()` for those")
    is_one_prompt = bool(items) and isinstance(items[0], Integral)
    return RequestBatch(COMPLETIONS, [items] if is_one_prompt else items, fields)


def chat_requests(messages: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`messages` is one conversation, or any number of them."""
    items = [messages] if isinstance(messages, str) else as_list(messages, "messages")
    if items and isinstance(items[0], str):
        raise invalid("messages", 'holds text where {"role": "user", "content": text} is expected')
    return RequestBatch(CHAT, [items] if _is_conversation(items) else items, fields)


def stream_request(prompt: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`prompt` is one prompt or one conversation."""
    items = prompt if isinstance(prompt, str) else as_list(prompt, "prompt")
    return RequestBatch(
        CHAT if _is_conversation(items) else COMPLETIONS, [items], fields, stream=True
    )


def _is_conversation(items: object) -> bool:
    first = items[0] if isinstance(items, list | tuple) and items else None
    return isinstance(first, Mapping | OutputMessage)


def as_list(value: Any, name: str) -> list[Any]:
    if hasattr(value, "tolist"):  # numpy, torch and pandas
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, f"must be a list. Given: a {type(value).__name__}")
    return list(value)


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):  # a reply's message, sent back in the next turn
        return msgspec.to_builtins(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}; use dicts, lists, strings and numbers")
