"""Protobuf messages to and from the dialects' structs, whose field names they share."""

from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from tgi_py.front.api.decoding import convert, decode_object
from tgi_py.front.api.grpc import public_pb2 as pb
from tgi_py.front.api.openai.types import ChatRequest
from tgi_py.front.api.tgi.types import GenerateRequest

M = TypeVar("M", bound=Message)


def generate_request(message: pb.GenerateRequest, base_model: str) -> GenerateRequest:
    fields = _plain(message)
    ours = {"details": True, "adapter_id": _adapter(message.model, base_model)}
    fields["parameters"] = fields.get("parameters", {}) | ours
    return convert(fields, GenerateRequest)


def chat_request(message: pb.ChatRequest, base_model: str) -> ChatRequest:
    fields = _plain(message)
    for index, tool in enumerate(tools := fields.get("tools", [])):
        schema = tool.get("parameters", "{}")
        tool["parameters"] = decode_object(schema, f"tools[{index}].parameters")
    fields["tools"] = [{"function": tool} for tool in tools]
    fields["adapter_id"] = _adapter(message.model, base_model)
    fields["stream_options"] = {"include_usage": True}
    return convert(fields, ChatRequest)


def to_message(value: object, kind: type[M]) -> M:
    """Copies the attributes that `kind` has fields for."""
    return kind(**_chosen(value, kind.DESCRIPTOR))  # type: ignore[arg-type]


def _adapter(model: str, base_model: str) -> str:
    # No old client sends a made-up name here, so an unknown one is never taken for the base.
    return "" if model == base_model else model


def _plain(value: Any) -> Any:
    """The fields that are set, as JSON would hold them."""
    if isinstance(value, Message):
        return {field.name: _plain(item) for field, item in value.ListFields()}
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    return [_plain(item) for item in value]


def _chosen(value: Any, descriptor: Descriptor) -> Any:
    if isinstance(value, list):
        return [_chosen(item, descriptor) for item in value]
    return {
        field.name: _chosen(item, field.message_type) if field.message_type else item
        for field in descriptor.fields
        if (item := getattr(value, field.name, None)) is not None
    }
