"""Converts between protobuf messages and the dialects' structs, which have the same field names."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from msgspec.structs import asdict

from tgi_py.front.api.decoding import convert, decode_object
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.grpc import public_pb2 as pb
from tgi_py.front.api.openai.conversation import attach_images
from tgi_py.front.api.openai.request_types import ChatRequest
from tgi_py.front.api.pooling.classify import Entities, Predictions
from tgi_py.front.api.pooling.types import Entity
from tgi_py.front.api.tgi.types import GenerateRequest

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def generate_request(message: pb.GenerateRequest, base_names: Container[str]) -> GenerateRequest:
    fields = _to_builtins(message)
    overrides = {"details": True, "adapter_id": _adapter_id(message.model, base_names)}
    fields["parameters"] = fields.get("parameters", {}) | overrides
    return convert(fields, GenerateRequest)


def chat_request(message: pb.ChatRequest, base_names: Container[str]) -> ChatRequest:
    fields = _to_builtins(message)
    for index, tool in enumerate(tools := fields.get("tools", [])):
        schema = tool.get("parameters", "{}")
        tool["parameters"] = decode_object(schema, f"tools[{index}].parameters")
    fields["tools"] = [{"function": tool} for tool in tools]
    images: dict[tuple[int, int], str | bytes] = {}
    for index, each in enumerate(fields.get("messages", [])):
        each.setdefault("content", "")  # protobuf cannot tell an empty string from none
        if parts := each.pop("parts", None):
            if each["content"]:
                raise invalid(f"messages[{index}].parts", "cannot be used together with `content`")
            each["content"] = []
        for position, part in enumerate(parts or ()):
            if (image := part.get("image", part.get("image_url"))) is None:
                each["content"].append({"type": "text", "text": part.get("text", "")})
            else:
                each["content"].append({"type": "image_url"})
                images[index, position] = image
    if kwargs := message.chat_template_kwargs:
        fields["chat_template_kwargs"] = decode_object(kwargs, "chat_template_kwargs")
    fields["adapter_id"] = _adapter_id(message.model, base_names)
    fields["stream_options"] = {"include_usage": True}
    request = convert(fields, ChatRequest)
    attach_images(request, images)
    return request


def pooling_request(
    message: pb.EmbedRequest | pb.RerankRequest | pb.ClassifyRequest,
    kind: type[T],
    base_names: Container[str],
) -> T:
    fields = _to_builtins(message)
    fields |= fields.pop("options", {})
    fields["adapter_id"] = _adapter_id(message.options.model, base_names)
    if isinstance(message, pb.ClassifyRequest):
        fields["inputs"] = [
            [each.text, each.text_pair] if each.HasField("text_pair") else each.text
            for each in message.inputs
        ]
    return convert(fields, kind)


def classify_response(results: list[Predictions] | list[Entities]) -> pb.ClassifyResponse:
    response = pb.ClassifyResponse()
    for found in results:
        result = response.results.add()
        for each in found:
            (result.entities if isinstance(each, Entity) else result.predictions).add(
                **asdict(each)
            )
    return response


def to_message(value: object, kind: type[M]) -> M:
    """A protobuf message of type `kind`, filled from the attributes of the same names."""
    return kind(**_pick_fields(value, kind.DESCRIPTOR))  # type: ignore[arg-type]


def _adapter_id(model: str, base_names: Container[str]) -> str:
    # TGI's HTTP clients put arbitrary names in `model`, but gRPC has no such legacy clients. So
    # here any name but the base model's is an adapter.
    return "" if model in base_names else model


def _to_builtins(value: Any) -> Any:
    """A message as dicts and lists, with only the fields that are set."""
    if isinstance(value, Message):
        return {field.name: _to_builtins(item) for field, item in value.ListFields()}
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    return [_to_builtins(item) for item in value]


def _pick_fields(value: Any, descriptor: Descriptor) -> Any:
    if isinstance(value, list):
        return [_pick_fields(item, descriptor) for item in value]
    return {
        field.name: _pick_fields(item, field.message_type) if field.message_type else item
        for field in descriptor.fields
        if (item := getattr(value, field.name, None)) is not None
    }
