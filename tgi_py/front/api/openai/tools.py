"""Tool calling: which tools are allowed, the grammar that constrains calls, and their parser.

The grammar makes every model write calls in one format, whatever it was trained on:

    [{"name": "first", "arguments": {...}}, {"name": "second", "arguments": {...}}]
"""

import json
import re
import secrets
from dataclasses import dataclass

from tgi_py.front.api.errors import ToolError, invalid
from tgi_py.front.api.grammars import Schema, check_size, schema_text
from tgi_py.front.api.limits import MAX_TOOL_CALLS
from tgi_py.front.api.openai.types import ChatRequest, Function, FunctionDefinition, ToolCall
from tgi_py.protocol.request import Grammar, GrammarKind

_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_CALL_PREFIX = re.compile(r'.*\{"name": "(.*)", "arguments": ', re.DOTALL)
_MAX_CHARS_BEFORE_NAME = 64  # a tool call has named its tool by this point


@dataclass(frozen=True, slots=True)
class AllowedTools:
    """The tools that the model may call, whether it must call one, and the limit on calls."""

    functions: list[FunctionDefinition]
    required: bool
    max_calls: int

    def grammar(self) -> Grammar:
        """A Lark grammar for a JSON list of calls, whose arguments follow the tools' schemas."""
        further_calls = f' (", " call){{0,{self.max_calls - 1}}}' if self.max_calls > 1 else ""
        calls, arguments = [], []
        for index, function in enumerate(self.functions):
            calls.append(f'{json.dumps(call_prefix(function.name))} arguments_{index} "}}"')
            schema = schema_text(parameters(function), _FIXED_SPACING)
            arguments.append(f"arguments_{index}: %json {schema}")
        rules = [f'start: "[" call{further_calls} "]"', f"call: {' | '.join(calls)}", *arguments]
        return Grammar(GrammarKind.LARK, "\n".join(rules))

    def is_call(self, output: str) -> bool | None:
        """Whether unconstrained output is the start of a tool call, or None if it is too short.

        Models open a call with markup (`<tool_call>`, `[TOOL_CALLS]`, JSON, a code fence), and then
        name the tool. `output` includes special tokens.
        """
        output = output.lstrip()
        if output and output[0] not in "<[{`":
            return False
        names = [function.name for function in self.functions]
        if any(re.search(rf"(?<!\w){re.escape(name)}\W", output) for name in names):
            return True
        return None if len(output) < _MAX_CHARS_BEFORE_NAME + max(map(len, names)) else False


def allowed_tools(body: ChatRequest) -> AllowedTools | None:
    """Validates `tools` and `tool_choice`. Returns None if no tool may be called."""
    functions = [tool.function for tool in body.tools or ()]
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise invalid("tool_choice", "needs `tools`", ToolError)
    check_size(functions, "tools")
    if len({function.name for function in functions}) < len(functions):
        raise invalid("tools", "must all have different names", ToolError)
    if body.response_format and body.response_format.type != "text":
        raise invalid("tools", "and `response_format` cannot be used together", ToolError)
    if choice in ("auto", "required"):
        max_calls = 1 if body.parallel_tool_calls is False else MAX_TOOL_CALLS
        return AllowedTools(functions, choice == "required", max_calls)
    name = choice if isinstance(choice, str) else choice.function.name
    if named := [function for function in functions if function.name == name]:
        return AllowedTools(named, required=True, max_calls=1)
    raise invalid("tool_choice", f"names {name[:128]!r}, which is not among `tools`", ToolError)


def call_prefix(name: str) -> str:
    """The text of a call up to its arguments."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


def parameters(function: FunctionDefinition) -> Schema:
    """The JSON Schema of a function's arguments. A missing or empty schema allows only `{}`."""
    schema = {"type": "object"} | (function.parameters or function.arguments or {})
    if schema["type"] != "object":
        raise invalid("tools", f"must give {function.name} an object as parameters", ToolError)
    is_empty = all(key == "type" or not value for key, value in schema.items())
    return _NO_ARGUMENTS if is_empty else schema


class ToolCallParser:
    """An incremental parser of the text that `AllowedTools.grammar` allows."""

    def __init__(self) -> None:
        self._index = -1
        self._prefix = ""  # the text since the previous call's arguments
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str) -> list[ToolCall]:
        """Parses more text, and returns the streaming deltas that it adds."""
        deltas: list[ToolCall] = []
        for character in text:
            if self._depth:
                if not deltas:
                    deltas.append(ToolCall(index=self._index, function=Function(arguments="")))
                deltas[-1].function.arguments += character
                self._track_nesting(character)
            elif character == "{" and (match := _CALL_PREFIX.fullmatch(self._prefix)):
                deltas.append(self._start_call(match[1]))
            else:
                self._prefix += character
        return deltas

    def _start_call(self, name: str) -> ToolCall:
        self._index += 1
        self._prefix, self._depth = "", 1
        call_id = secrets.token_hex(5)[:9]  # Mistral's templates accept only ids of length 9
        function = Function(name=name, arguments="{")
        return ToolCall(index=self._index, id=call_id, type="function", function=function)

    def _track_nesting(self, character: str) -> None:
        """Counts the braces outside strings, to find where the arguments end."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")


def parse_tool_calls(text: str) -> list[ToolCall]:
    """The calls in a complete output, for a non-streaming response."""
    calls = ToolCallParser().feed(text)
    for call in calls:
        call.index = None
    return calls
