"""Presents the tools of a Responses request to the model as plain functions.

A tool in a namespace gets a qualified name. A custom tool, which takes plain text, becomes a
function with the one string argument `input`.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tgi_py.front.api import limits
from tgi_py.front.api.errors import ToolError, invalid
from tgi_py.front.api.notices import skipped_tool
from tgi_py.front.api.responses.request_types import (
    CallableTool,
    ResponsesTool,
    ResponsesToolChoice,
    ToolReference,
)
from tgi_py.front.chat.conversation import ToolSpec

_CALLABLE_TYPES = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"  # prompts name its tools without it
_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string.
_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+ | \\[^u] | \\u(?![dD][89abAB])\w{4}
        # The first half of a surrogate pair: with the second, or once another character follows.
        | \\u\w{4} (?: \\u[dD][c-fC-F]\w\w | (?= [^\\] | \\[^u] | \\u\w{4} ) )
    )*+""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class CallTarget:
    """The tool that a function's name stands for, in the caller's terms."""

    name: str
    namespace: str | None
    is_custom: bool


def qualified_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. Codex's namespaces may end in underscores already."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def custom_arguments(text: str) -> str:
    """The arguments of a call that gave a custom tool `text`."""
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolbox:
    """The request's tools that can be served: as `ToolSpec`s, and the way back from their names."""

    def __init__(self, tools: Iterable[ResponsesTool], added: Iterable[ResponsesTool]) -> None:
        """`added` are the tools that items of the input bring. They may repeat earlier ones."""
        self.served: list[ResponsesTool] = []
        self.targets: dict[str, CallTarget] = {}
        self._specs: dict[str, ToolSpec] = {}
        for index, tool in enumerate(tools):
            if self._add(tool, f"tools[{index}]", may_repeat=False):
                self.served.append(tool)
        for tool in added:
            self._add(tool, "input[].tools[]", may_repeat=True)

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(self._specs.values())

    def choose(
        self, choice: Literal["auto", "none", "required"] | ResponsesToolChoice
    ) -> tuple[Literal["auto", "none", "required"], tuple[str, ...] | None]:
        """The `tool_choice` and `allowed_tools` of the `Conversation`."""
        if isinstance(choice, str):
            return choice, None
        if choice.type != "allowed_tools":
            return "required", (self._name_of(choice),)
        names = [self._name_of(each) for each in choice.tools or () if each.type in _CALLABLE_TYPES]
        if not names and choice.mode == "required":
            raise invalid("tool_choice.tools", "must name a function or a custom tool", ToolError)
        return (choice.mode or "auto", tuple(names)) if names else ("none", None)

    def _name_of(self, reference: ToolReference) -> str:
        if reference.type not in _CALLABLE_TYPES:
            problem = f"forces a tool of type {reference.type!r}, which this server cannot run"
            raise invalid("tool_choice", problem, ToolError)
        name = qualified_name(reference.name or "", reference.namespace)
        if name not in self.targets:
            raise invalid("tool_choice", f"names {name!r}, which is not among `tools`", ToolError)
        return name

    def _add(self, tool: ResponsesTool, field: str, may_repeat: bool) -> bool:
        """Returns whether the tool is of a type that can be served."""
        if tool.type != "namespace":
            return self._add_callable(tool, None, "", field, may_repeat)
        for index, member in enumerate(tool.tools or ()):
            preamble = "" if index else tool.description or ""  # once: it can be long
            self._add_callable(member, tool.name, preamble, f"{field}.tools[{index}]", may_repeat)
        return True

    def _add_callable(
        self, tool: CallableTool, namespace: str | None, preamble: str, field: str, may_repeat: bool
    ) -> bool:
        if tool.type is None:
            raise invalid(f"{field}.type", "is required")
        if tool.type not in _CALLABLE_TYPES:
            skipped_tool(tool.type)
            return False
        if tool.name is None:
            raise invalid(f"{field}.name", "is required")
        name = qualified_name(tool.name, namespace)
        if name in self._specs and not may_repeat:
            raise invalid("tools", f"must all have different names. Repeated: {name!r}", ToolError)
        description = "\n\n".join(filter(None, [preamble, tool.description]))
        self.targets[name] = CallTarget(tool.name, namespace, tool.type == "custom")
        self._specs[name] = (
            ToolSpec(name, description, _custom_parameters(tool))
            if tool.type == "custom"
            else ToolSpec(name, description, tool.parameters, bool(tool.strict))
        )
        if len(self._specs) > limits.MAX_TOOLS:
            raise invalid("tools", f"must have at most {limits.MAX_TOOLS} functions", ToolError)
        return True


def _custom_parameters(tool: CallableTool) -> dict[str, object]:
    description = "The tool's whole input, as plain text."
    if tool.format and tool.format.definition:
        language = "regular expression" if tool.format.syntax == "regex" else "Lark grammar"
        description += f" It must match this {language}:\n{tool.format.definition}"
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
        "additionalProperties": False,
    }


class CustomInputDecoder:
    """Takes a custom tool's input out of its call's arguments, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False

    def feed(self, arguments: str) -> str:
        """Returns the characters of the input that are now complete."""
        self._unread += arguments
        if not self._in_string:
            if not (opening := _BEFORE_INPUT.match(self._unread)):
                return ""
            self._unread, self._in_string = self._unread[opening.end() :], True
        # The closing quote is never consumed, so nothing after it is either.
        end = match.end() if (match := _CHARACTERS.match(self._unread)) else 0
        escaped, self._unread = self._unread[:end], self._unread[end:]
        text: str = json.loads(f'"{escaped}"', strict=False)
        return text.encode(errors="replace").decode()  # a lone surrogate cannot be sent
