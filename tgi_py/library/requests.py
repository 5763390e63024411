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
from tgi_py.front.api.openai.endpoints import CHAT, COMPLETIONS, Endpoint
from tgi_py.front.api.openai.types import OutputMessage


@dataclass(frozen=True, slots=True)
class RequestBatch:
    """Requests to one endpoint that differ only in their prompt or their messages."""

    endpoint: Endpoint
    input_field: str
    inputs: list[Any]
    fields: Mapping[str, Any]

    def __post_init__(self) -> None:
        # The server ignores fields that it does not know. In Python code, one is a mistake.
        known = set(self.endpoint.body_type.__struct_fields__) - {self.input_field}
        for name in self.fields:
            if name == "stream":
                raise invalid(name, "is not a field here: call `stream()` to stream")
            if name not in known:
                hint = "".join(f": try `{near}`" for near in get_close_matches(name, known, 1))
                raise invalid(name, f"is not a field of this request{hint}")

    def body(self, index: int) -> bytes:
        """Raises `InvalidRequest`."""
        given = self.inputs[index]
        if isinstance(given, list | tuple) and given and isinstance(given[0], str | list | tuple):
            # The route would take it for several prompts, and `text` would show only the first.
            raise invalid(self.input_field, "holds several where one prompt or chat is expected")
        body = {**self.fields, self.input_field: given}
        try:
            return json.dumps(body, default=_plain, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"The request cannot be written as JSON: {error}") from None


def completion_requests(prompts: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`prompts` is one prompt, as text or token ids, or any number of them."""
    items = [prompts] if isinstance(prompts, str) else _items(prompts, "prompts")
    is_one_prompt = bool(items) and isinstance(items[0], Integral)
    return RequestBatch(COMPLETIONS, "prompt", [items] if is_one_prompt else items, fields)


def chat_requests(messages: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`messages` is one conversation, or any number of them."""
    items = _items(messages, "messages")
    return RequestBatch(CHAT, "messages", [items] if _is_conversation(items) else items, fields)


def stream_request(prompt: object, fields: Mapping[str, Any]) -> RequestBatch:
    """`prompt` is one prompt or one conversation."""
    items = prompt if isinstance(prompt, str) else _items(prompt, "prompt")
    if _is_conversation(items):
        return RequestBatch(CHAT, "messages", [items], fields)
    return RequestBatch(COMPLETIONS, "prompt", [items], fields)


def _is_conversation(items: str | list[Any]) -> bool:
    return bool(items) and isinstance(items[0], Mapping | OutputMessage)


def _items(value: Any, name: str) -> list[Any]:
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
