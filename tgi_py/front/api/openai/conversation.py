"""Maps the body of a chat completion to the chat layer's `Conversation`."""

import json
from collections.abc import Mapping
from typing import Literal

from msgspec import UNSET

from tgi_py.front.api import notices
from tgi_py.front.api.errors import ToolError, invalid
from tgi_py.front.api.openai import request_types as types
from tgi_py.front.api.openai import structured_outputs
from tgi_py.front.chat.content import Part
from tgi_py.front.chat.conversation import (
    Call,
    ChatMessage,
    Conversation,
    FieldNames,
    ReasoningOptions,
    ToolSpec,
)
from tgi_py.front.chat.probes import THINKING_SWITCHES
from tgi_py.front.media.source import ImageContent, ImageSource
from tgi_py.settings import Settings

# `function` is OpenAI's old name for a tool's result, and `ipython` is Llama's.
_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}

_ToolChoice = tuple[Literal["auto", "none", "required"], tuple[str, ...] | None]
# Images that came beside a body, from gRPC or the library, by the indices of message and part.
ImageObjects = Mapping[tuple[int, int], ImageContent]


class _AttachedImage(types.ImageUrl, kw_only=True):
    """Stands in a part for one of `ImageObjects`."""

    content: ImageContent


def attach_images(body: types.ChatRequest, images: ImageObjects) -> None:
    """Gives each of the images to its part, which is of type `image_url`."""
    for (index, position), image in images.items():
        parts = body.messages[index].content
        assert isinstance(parts, list)
        parts[position].image_url = _AttachedImage("", content=image)


def to_conversation(body: types.ChatRequest, settings: Settings) -> Conversation:
    """Raises `InvalidRequest`."""
    if body.functions and body.tools:
        raise invalid("functions", "cannot be used together with `tools`", ToolError)
    functions = body.functions or [tool.function for tool in body.tools or ()]
    messages = tuple(_message(message, index) for index, message in enumerate(body.messages))
    choice = body.function_call if body.functions else body.tool_choice
    mode, allowed = _tool_choice(choice)
    is_one_call = body.functions or (allowed and not getattr(choice, "allowed_tools", None))
    kwargs = body.chat_template_kwargs or {}
    asks_for_reasoning = (
        body.reasoning_effort
        or body.thinking_token_budget is not None
        or body.include_reasoning is not None
        or not kwargs.keys().isdisjoint((*THINKING_SWITCHES, "reasoning_effort"))
        or any(message.reasoning for message in messages)
    )
    always = settings.behaviour.always_separates_reasoning
    return Conversation(
        messages=messages,
        tools=tuple(
            ToolSpec(
                each.name,
                each.description or "",
                each.parameters or each.arguments,
                bool(each.strict),
            )
            for each in functions
        ),
        tool_choice=mode,
        allowed_tools=allowed,
        parallel_calls=not is_one_call and body.parallel_tool_calls is not False,
        tool_prompt=body.tool_prompt,
        reasoning=ReasoningOptions(
            effort=body.reasoning_effort,
            budget=body.thinking_token_budget,
            set_apart=bool(always or functions or asks_for_reasoning),
        ),
        template_kwargs=kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        field_names=FieldNames(
            max_tokens="max_completion_tokens" if body.max_completion_tokens else "max_tokens",
            output_format=structured_outputs.grammar_field(body),
        ),
    )


def _tool_choice(choice: str | types.ToolChoice | types.FunctionName | None) -> _ToolChoice:
    match choice:
        case None | "auto":
            return "auto", None
        case "none" | "required":
            return choice, None
        case str(name) | types.FunctionName(name) | types.ToolChoice(types.FunctionName(name)):
            return "required", (name,)
        case types.ToolChoice(allowed_tools=types.AllowedTools(mode, tools)):
            return mode, tuple(tool.function.name for tool in tools)
    raise invalid("tool_choice.function", "is required")


def _message(message: types.Message, index: int) -> ChatMessage:
    role, field = _ROLES.get(message.role, message.role), f"messages[{index}].content"
    past_calls = message.tool_calls or []
    if message.function_call:
        past_calls = [types.PastToolCall(message.function_call)]
    calls = tuple(map(_call, past_calls))
    given = (message.reasoning_content, message.reasoning)
    reasoning = next((text for text in given if text and isinstance(text, str)), "")
    content = message.content or message.refusal or ""
    # Clients write null for an empty reply, result or system prompt. No key at all is a typo.
    is_missing = message.content is UNSET or (message.content is None and role == "user")
    if is_missing and not (content or calls or reasoning):
        raise invalid(field, "is required in a message that has no `tool_calls`")
    return ChatMessage(
        role,
        content if isinstance(content, str) else _parts(content, field),
        reasoning,
        calls,
        "0" if message.role == "function" else message.tool_call_id or "",
        message.name or "",
    )


def _parts(parts: list[types.ContentPart], field: str) -> tuple[Part, ...]:
    return tuple(_part(part, field, index) for index, part in enumerate(parts))


def _part(part: types.ContentPart, field: str, index: int) -> Part:
    if part.type not in ("text", "refusal", "image_url"):
        raise invalid(field, "may have only parts of type `text` and `image_url`")
    value = getattr(part, part.type)
    if value is None:
        raise invalid(f"{field}[{index}].{part.type}", "is required")
    if part.type != "image_url":
        return str(value)
    if isinstance(value, types.ImageUrl):
        notices.image_detail(value.detail)
        value = value.content if isinstance(value, _AttachedImage) else value.url
    return ImageSource(value, f"{field}[{index}]")


def _call(call: types.PastToolCall) -> Call:
    value = call.function.arguments or {}
    arguments = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return Call(str(call.id or 0), call.function.name, arguments)
