"""Maps a Responses request, with the stored items that it refers to, to a `Conversation`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tgi_py.front.api import limits, notices
from tgi_py.front.api.errors import NotFound, TooLarge, invalid, required
from tgi_py.front.api.history import History, unpack_reasoning, unreadable_part
from tgi_py.front.api.responses.errors import NOT_STORED, PreviousResponseNotFound
from tgi_py.front.api.responses.request_types import (
    InputItem,
    InputPart,
    ResponsesRequest,
    ResponsesToolChoice,
)
from tgi_py.front.api.responses.store import ResponseStore
from tgi_py.front.api.responses.tools import Toolbox, custom_arguments, qualified_name
from tgi_py.front.chat.content import Part
from tgi_py.front.chat.conversation import Call, Conversation, FieldNames, ReasoningOptions, Role
from tgi_py.front.media.source import ImageSource

FIELD_NAMES = FieldNames(
    messages="input", max_tokens="max_output_tokens", output_format="text.format"
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_TOOL_LISTS = ("additional_tools", "tool_search_output")
_OPENAI_CIPHERTEXT = "gAAAAA"  # the start of every Fernet token
_UNSUPPORTED_FIELDS = {
    "background": "responses are made while the caller waits",
    "conversation": "use `previous_response_id`, or send the history in `input`",
    "prompt": "there are no stored prompts; use `instructions`",
}


@dataclass(frozen=True, slots=True)
class ResolvedInput:
    """What a request asks of the model."""

    conversation: Conversation
    toolbox: Toolbox
    items: list[bytes]  # the whole input as JSON, for the store


def resolve(body: ResponsesRequest, store: ResponseStore, payload_limit: int) -> ResolvedInput:
    """Raises `RequestError`."""
    for field, reason in _UNSUPPORTED_FIELDS.items():
        if getattr(body, field):
            raise invalid(field, f"is not supported: {reason}")
    earlier = _earlier_items(body.previous_response_id, store)
    encoded = earlier + _own_items(body, store)
    # Stored items count towards the limits as if they had been sent again.
    if len(encoded) > limits.MAX_MESSAGES:
        raise invalid("input", f"must have at most {limits.MAX_MESSAGES} items, with stored ones")
    if sum(map(len, encoded)) > payload_limit:
        problem = f"With its stored items, `input` exceeds {payload_limit} bytes (--payload-limit)"
        raise TooLarge(problem, field="input")
    items = [msgspec.json.decode(item, type=InputItem) for item in encoded]

    history = History()
    if body.instructions:
        history.add_text("system", [body.instructions])
    answered = {item.call_id for item in items if item.type in _RESULTS}
    for index, item in enumerate(items, -len(earlier)):
        is_cut_call = item.type in _CALLS and item.status == "incomplete"
        if not is_cut_call or item.call_id in answered:
            _add_item(history, item, f"input[{index}]")
    if not (messages := history.messages()):
        raise invalid("input", "is required, and must have a message")

    added = (tool for item in items if item.type in _TOOL_LISTS for tool in item.tools or ())
    toolbox = Toolbox(body.tools or (), added)
    choice = body.tool_choice or "auto"
    tool_choice, allowed_tools = toolbox.choose(choice)
    forces_one_call = isinstance(choice, ResponsesToolChoice) and choice.type != "allowed_tools"
    conversation = Conversation(
        messages=messages,
        tools=toolbox.specs,
        tool_choice=tool_choice,
        allowed_tools=allowed_tools,
        parallel_calls=body.parallel_tool_calls is not False and not forces_one_call,
        reasoning=ReasoningOptions(effort=body.reasoning.effort if body.reasoning else None),
        template_kwargs=body.chat_template_kwargs or {},
        add_generation_prompt=True,  # this API never continues the assistant's message
        continue_final_message=False,
        field_names=FIELD_NAMES,
    )
    return ResolvedInput(conversation, toolbox, encoded)


def _earlier_items(response_id: str | None, store: ResponseStore) -> list[bytes]:
    if not response_id:
        return []
    if stored := store.get(response_id):
        return [*stored.input, *stored.output.values()]
    raise invalid("previous_response_id", NOT_STORED, PreviousResponseNotFound)


def _own_items(body: ResponsesRequest, store: ResponseStore) -> list[bytes]:
    """The request's items as JSON, with each reference replaced by the stored item."""
    if isinstance(body.input, str):
        return [msgspec.json.encode(InputItem(role="user", content=body.input))]
    encoded = []
    for index, item in enumerate(body.input or ()):
        if not (item.type == "item_reference" or (item.id and not item.type and not item.role)):
            encoded.append(msgspec.json.encode(item))
        elif stored := store.get_item(item.id or ""):
            encoded.append(stored)
        else:
            raise NotFound(f"`input[{index}].id` {NOT_STORED}", field=f"input[{index}].id")
    return encoded


def _add_item(history: History, item: InputItem, field: str) -> None:
    kind = item.type or "message"
    if kind == "message":
        if item.role not in _ROLES:
            problem = f"must be one of {', '.join(_ROLES)}. Given: {item.role!r}"
            raise invalid(f"{field}.role", problem)
        if item.content is None:
            raise invalid(f"{field}.content", "is required")
        history.add_text(_ROLES[item.role], _parts(item.content, f"{field}.content"))
    elif kind == "agent_message":
        history.add_text("user", _agent_message_texts(item.content or "", f"{field}.content"))
    elif kind == "reasoning":
        text = "\n".join(_texts(item.content or (), f"{field}.content"))
        summary = "\n".join(_texts(item.summary or (), f"{field}.summary"))
        history.add_reasoning(text or unpack_reasoning(item.encrypted_content) or summary)
    elif kind in _CALLS:
        name = qualified_name(required(item.name, f"{field}.name"), item.namespace)
        history.add_call(Call(required(item.call_id, f"{field}.call_id"), name, _arguments(item)))
    elif kind in _RESULTS:
        call_id = required(item.call_id, f"{field}.call_id")
        history.add_result(call_id, _result_parts(item, f"{field}.output"))
    elif kind not in _TOOL_LISTS and not _is_of_hosted_tool(kind):
        raise invalid(f"{field}.type", f"is {kind!r}, which this server cannot read")


def _is_of_hosted_tool(item_type: str) -> bool:
    """Such items are in a history that began with another provider. They are left out."""
    return item_type.endswith(("_call", "_call_output")) or item_type.startswith("mcp_")


def _arguments(call: InputItem) -> str:
    if call.type == "custom_tool_call":
        return custom_arguments(call.input or "")
    arguments = call.arguments or {}
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _texts(content: str | Sequence[InputPart], field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(part, f"{field}[{index}]") for index, part in enumerate(content)]


def _parts(content: str | Sequence[InputPart], field: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [
        (_image if part.type == "input_image" else _text)(part, f"{field}[{index}]")
        for index, part in enumerate(content)
    ]


def _text(part: InputPart, field: str) -> str:
    if part.type not in _TEXT_PARTS:
        raise invalid(f"{field}.type", f"is {part.type!r}, which is not supported here")
    return part.text or part.refusal or ""


def _image(part: InputPart, field: str, substitute: str = "") -> ImageSource:
    if not part.image_url:
        raise invalid(f"{field}.image_url", "is required: this server has no files for `file_id`")
    notices.image_detail(part.detail)
    return ImageSource(part.image_url, field, substitute=substitute)


def _agent_message_texts(content: str | Sequence[InputPart], field: str) -> list[str]:
    """A message between Codex's agents, whose `encrypted_content` only OpenAI encrypts."""
    if isinstance(content, str):
        return [content]
    if any((part.encrypted_content or "").startswith(_OPENAI_CIPHERTEXT) for part in content):
        raise invalid(field, "was encrypted by OpenAI, so this server cannot read it")
    return [part.text or part.encrypted_content or "" for part in content]


def _result_parts(result: InputItem, field: str) -> list[Part]:
    if isinstance(result.output, dict):
        return [json.dumps(result.output, ensure_ascii=False)]
    if not isinstance(result.output, list):
        return [result.output or ""]
    parts: list[Part] = []
    for index, part in enumerate(result.output):
        note = unreadable_part(part.type or "unknown")
        if part.type == "input_image" and part.image_url:
            parts.append(_image(part, f"{field}[{index}]", note))
        else:
            parts.append(note if part.text is None else part.text)
    return parts
