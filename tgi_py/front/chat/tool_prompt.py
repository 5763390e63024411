"""Presents tools to a model whose template does not, and tells it how to call them."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tgi_py.front.chat.content import concatenate
from tgi_py.front.chat.conversation import ChatMessage, Conversation, ToolSpec
from tgi_py.front.chat.known import FALLBACK
from tgi_py.front.chat.notation import Notation

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_OPTIONAL = " If no function is needed, answer in plain words."
# Without this, a small model takes the instruction that follows a result as a demand for a call.
_AFTER_RESULT = (
    "Answer the user's question in plain words, from what the function returned. "
    "Only if something is still lacking, call a function again, with {how}"
)


def tool_definition(tool: ToolSpec) -> dict[str, Any]:
    """A tool in OpenAI's form, with the keys that templates take for granted."""
    parameters = dict(tool.parameters or {})
    if parameters.keys() <= {"type"}:
        parameters = _NO_PARAMETERS
    parameters = parameters | {"type": "object"}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def with_tool_prompt(
    messages: Sequence[ChatMessage],
    conversation: Conversation,
    unlisted_tools: Sequence[dict[str, Any]],
    notation: Notation,
) -> list[ChatMessage]:
    """Appends the tools that the template will not list, and an instruction, to the last input."""
    additions = [conversation.tool_prompt]
    if unlisted_tools:
        functions = [tool["function"] for tool in unlisted_tools]
        instruction = conversation.tool_prompt or _instruction(conversation, notation)
        additions = [json.dumps(functions, ensure_ascii=False), instruction]
    result = list(messages)
    if any(additions):
        inputs = [index for index, message in enumerate(result) if message.role != "assistant"]
        last = inputs[-1] if inputs else -1
        own = concatenate("", [result[last].content])
        content = concatenate("\n\n", filter(None, [own, *additions]))
        result[last] = replace(result[last], content=content)
    return result


def _instruction(conversation: Conversation, notation: Notation) -> str:
    example = notation.write_calls([("the function", {"a parameter": "its value"})]).strip()
    form = "a JSON list of calls" if notation.source == FALLBACK.source else "calls in this form"
    how = f"nothing but {form}: {example}."
    if conversation.tool_choice == "required":
        return f"You can call the functions above. To do so, answer with {how}"
    if conversation.messages[-1].role == "tool":
        return _AFTER_RESULT.format(how=how)
    return f"You can call the functions above. To do so, answer with {how}{_OPTIONAL}"
