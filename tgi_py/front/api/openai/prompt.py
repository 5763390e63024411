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
_OR_NOT = " If no function is needed, answer in plain words."


async def render(engine: Engine, body: ChatRequest, toolbox: tools.Toolbox | None) -> str:
    messages = [_plain(message, index) for index, message in enumerate(body.messages)]
    native = engine.text.template.uses_tools
    if not native:
        messages = _without_tool_turns(messages)
    if toolbox is None:
        return await engine.text.render(messages)

    offered = [
        {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": tools.parameters(function),
            },
        }
        for function in toolbox.functions
    ]
    notes = [body.tool_prompt]
    if not native:
        how = body.tool_prompt or _TOOL_PROMPT + ("" if toolbox.required else _OR_NOT)
        notes = [_json([tool["function"] for tool in offered]), how]
    asked = next((m for m in reversed(messages) if m["role"] != "assistant"), messages[-1])
    asked["content"] = "\n\n".join(filter(None, [asked["content"], *notes]))
    return await engine.text.render(messages, tools=offered if native else None)


def _plain(message: Message, index: int) -> dict[str, Any]:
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
    given = call.function.arguments or {}
    arguments = given if isinstance(given, str) else _json(given)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": str(call.id or 0), "type": "function", "function": function}


def _without_tool_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: calls become the assistant's text, results the user's."""
    turns: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        if calls := message.pop("tool_calls", None):
            functions = (call["function"] for call in calls)
            written = (tools.call_head(f["name"]) + f["arguments"] + "}" for f in functions)
            message["content"] += f"[{', '.join(written)}]"
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        if after_result and message["role"] == "user":  # many templates insist that roles alternate
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append(message)
        after_result = is_result
    return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
