"""Turns a chat's messages and tools into the model's prompt."""

import json
from typing import Any

from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai import tools
from tgi_py.front.api.openai.types import ChatRequest, Message, PastToolCall
from tgi_py.front.engine.engine import Engine

_TOOL_PROMPT = (
    "You can call the functions above. To do so, answer with nothing but a JSON list of calls: "
    '[{"name": "the function", "arguments": {"a parameter": "its value"}}].'
)
_OPTIONAL_TOOL_PROMPT = " If no function is needed, answer in plain words."


async def render(engine: Engine, body: ChatRequest, allowed: tools.AllowedTools | None) -> str:
    """Applies the chat template.

    If the template does not handle tools, their definitions and how to call them are appended to
    the last message that is not the assistant's.
    """
    messages = [_message_to_dict(message, index) for index, message in enumerate(body.messages)]
    template_has_tools = engine.text.template.uses_tools
    if not template_has_tools:
        messages = _inline_tool_messages(messages)
    if allowed is None:
        return await engine.text.render(messages)

    definitions = [
        {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": tools.parameters(function),
            },
        }
        for function in allowed.functions
    ]
    instructions = [body.tool_prompt]
    if not template_has_tools:
        instruction = body.tool_prompt or _TOOL_PROMPT + (
            "" if allowed.required else _OPTIONAL_TOOL_PROMPT
        )
        instructions = [_json([tool["function"] for tool in definitions]), instruction]
    last_input = next((m for m in reversed(messages) if m["role"] != "assistant"), messages[-1])
    last_input["content"] = "\n\n".join(filter(None, [last_input["content"], *instructions]))
    return await engine.text.render(messages, tools=definitions if template_has_tools else None)


def _message_to_dict(message: Message, index: int) -> dict[str, Any]:
    """A message in the form that chat templates expect, with its content as one string."""
    content = message.content or ""
    if isinstance(content, list):
        if any(part.type != "text" for part in content):
            raise invalid(f"messages[{index}].content", "may have only parts of type `text`")
        content = "".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_past_call(call) for call in message.tool_calls or ()],
    }
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def _past_call(call: PastToolCall) -> dict[str, Any]:
    value = call.function.arguments or {}
    arguments = value if isinstance(value, str) else _json(value)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": str(call.id or 0), "type": "function", "function": function}


def _inline_tool_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rewrites tool calls as assistant text and results as user text, for a tool-less template."""
    inlined: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        if calls := message.pop("tool_calls", None):
            functions = (call["function"] for call in calls)
            rendered = (tools.call_prefix(f["name"]) + f["arguments"] + "}" for f in functions)
            message["content"] += f"[{', '.join(rendered)}]"
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        if after_result and message["role"] == "user":  # many templates insist that roles alternate
            inlined[-1]["content"] += f"\n{message['content']}"
        else:
            inlined.append(message)
        after_result = is_result
    return inlined


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
