"""Maps a request of the Messages API to a `Conversation`."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from tgi_py.front.api.anthropic.errors import ThreadUnsupported
from tgi_py.front.api.anthropic.request_types import (
    AnthropicToolChoice,
    CountTokensRequest,
    DocumentSource,
    InputBlock,
    InputMessage,
    PlainBlock,
    ResultBlock,
)
from tgi_py.front.api.errors import ToolError, invalid, required
from tgi_py.front.api.history import History, unpack_reasoning, unreadable_part
from tgi_py.front.api.notices import skipped_tool
from tgi_py.front.chat.content import Part
from tgi_py.front.chat.conversation import (
    Call,
    Conversation,
    FieldNames,
    ReasoningOptions,
    ToolSpec,
)
from tgi_py.front.media.source import ImageSource

FIELD_NAMES = FieldNames(output_format="output_config.format")

# Claude Code begins its system prompt with this line, which differs in each request. Left in, it
# would keep the whole prompt from ever hitting the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


def to_conversation(body: CountTokensRequest) -> Conversation:
    """Raises `RequestError`."""
    if body.thread:
        problem = "is not supported: send the whole history in `messages`"
        raise invalid("thread", problem, ThreadUnsupported)
    history = History()
    if system := _system_texts(body.system or ""):
        history.add_text("system", system)
    for index, message in enumerate(body.messages):
        _add_message(history, message, f"messages[{index}].content")
    if not (messages := history.messages()):
        raise invalid("messages", "must have some content")

    tools = _tools(body)
    choice = body.tool_choice or AnthropicToolChoice("auto")
    forced = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
    if forced and all(tool.name != forced for tool in tools):
        problem = f"names {forced!r}, which is not among the `tools` that have an `input_schema`"
        raise invalid("tool_choice", problem, ToolError)
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=_TOOL_CHOICES[choice.type],
        allowed_tools=(forced,) if forced else None,
        parallel_calls=not (forced or choice.disable_parallel_tool_use),
        reasoning=_reasoning(body),
        template_kwargs=body.chat_template_kwargs or {},
        field_names=FIELD_NAMES,
    )


def _reasoning(body: CountTokensRequest) -> ReasoningOptions:
    """In this API thinking is off unless it is asked for: callers read `content[0].text`."""
    if body.thinking is None or body.thinking.type == "disabled":
        return ReasoningOptions(enabled=False)
    effort = body.output_config.effort if body.output_config else None
    return ReasoningOptions(enabled=True, effort=effort, budget=body.thinking.budget_tokens)


def _tools(body: CountTokensRequest) -> tuple[ToolSpec, ...]:
    specs = []
    for index, tool in enumerate(body.tools or ()):
        if tool.type == "function":  # OpenAI's form, which would be mistaken for a hosted tool
            raise invalid(f"tools[{index}]", "must have `name` and `input_schema`, and no `type`")
        if tool.type not in (None, "custom"):
            skipped_tool(tool.type)
            continue
        name = required(tool.name, f"tools[{index}].name")
        if tool.input_schema is None:
            raise invalid(f"tools[{index}].input_schema", "is required")
        specs.append(ToolSpec(name, tool.description or "", tool.input_schema, bool(tool.strict)))
    return tuple(specs)


def _system_texts(system: str | Sequence[PlainBlock]) -> list[str]:
    blocks = [PlainBlock("text", system)] if isinstance(system, str) else system
    texts = (_require_text(block, f"system[{index}]") for index, block in enumerate(blocks))
    return [kept for text in texts if (kept := _BILLING_LINE.sub("", text))]


def _add_message(history: History, message: InputMessage, field: str) -> None:
    if isinstance(message.content, str):
        history.add_text(message.role, [message.content])
        return
    blocks = [
        (block, f"{field}[{index}]")
        for index, block in enumerate(message.content)
        if not _is_from_anthropic_only(block.type)
    ]
    for is_text, run in groupby(blocks, lambda pair: pair[0].type not in _ROLE_OF_BLOCK):
        if is_text:
            history.add_text(message.role, [_part(*pair) for pair in run])
            continue
        for block, block_field in run:
            if message.role != (role := _ROLE_OF_BLOCK[block.type]):
                raise invalid(block_field, f"is a `{block.type}`, which needs the role `{role}`")
            _add_block(history, block, block_field)


def _is_from_anthropic_only(block_type: str) -> bool:
    """Hosted tools' blocks and sealed thinking, from a history that began there, are left out."""
    return block_type == "redacted_thinking" or block_type.endswith(("_tool_use", "_tool_result"))


def _add_block(history: History, block: InputBlock, field: str) -> None:
    if block.type == "thinking":
        history.add_reasoning(block.thinking or unpack_reasoning(block.signature))
    elif block.type == "tool_use":
        call_id, name = required(block.id, f"{field}.id"), required(block.name, f"{field}.name")
        history.add_call(Call(call_id, name, json.dumps(block.input or {}, ensure_ascii=False)))
    else:
        if isinstance(block.content, dict):
            raise invalid(f"{field}.content", "must be a string or a list of blocks")
        parts = _result_parts(block.content or "", f"{field}.content")
        if block.is_error:
            first, *rest = parts
            parts = [f"Error: {first}", *rest] if isinstance(first, str) else ["Error:", *parts]
        call_id = required(block.tool_use_id, f"{field}.tool_use_id")
        history.add_result(call_id, parts)


def _part(block: InputBlock, field: str) -> Part:
    if block.type != "image":
        return _require_text(block, field)
    if (url := _image_url(block)) is None:
        raise invalid(f"{field}.source", "must be of type `base64`, with `data`, or of type `url`")
    return ImageSource(url, field)


def _result_parts(content: str | Sequence[ResultBlock], field: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [
        ImageSource(url, f"{field}[{index}]", substitute=unreadable_part(block.type))
        if (url := _image_url(block))
        else _join([block])
        for index, block in enumerate(content)
    ]


def _image_url(block: ResultBlock) -> str | None:
    match block:
        case ResultBlock(type="image", source=DocumentSource(type="base64", data=str(data))):
            return f"data:;base64,{data}"
        case ResultBlock(type="image", source=DocumentSource(type="url", url=url)):
            return url
    return None


def _require_text(block: PlainBlock, field: str) -> str:
    if block.type == "text" and block.text is None:
        raise invalid(f"{field}.text", "is required")
    if (text := _text_of(block)) is None:
        raise invalid(field, f"is of type {block.type!r}, which is not supported here")
    return text


def _join(content: str | Sequence[PlainBlock]) -> str:
    """Nested content as one text, with a note in place of each block that is not text."""
    if isinstance(content, str):
        return content
    texts = ((block.type, _text_of(block)) for block in content)
    return "\n".join(unreadable_part(kind) if text is None else text for kind, text in texts)


def _text_of(block: PlainBlock) -> str | None:
    """The block as text, or None if it is an image, a PDF or of an unknown type."""
    match block:
        case PlainBlock(type="text"):
            return block.text or ""
        case ResultBlock(type="tool_reference"):
            return f"The tool `{block.tool_name}` is available."
        case ResultBlock(type="search_result", source=str(source), content=list(content)):
            lines = [block.title, source, _join(content)]
        case ResultBlock(type="document", source=DocumentSource(type="text" | "content") as source):
            lines = [block.title, block.context, _join(source.data or source.content or "")]
        case _:
            return None
    return "\n".join(filter(None, lines))
