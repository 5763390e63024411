"""Tool calls: which are allowed, the grammar that forces them, and reading them back.

Every model is held to one notation, whatever it was trained on:

    [{"name": "first", "arguments": {...}}, {"name": "second", "arguments": {...}}]
"""

import json
import re
import secrets
from dataclasses import dataclass

from tgi_py.front.api.errors import ToolError, invalid
from tgi_py.front.api.grammars import Schema, check_size, schema_text
from tgi_py.front.api.limits import TOOL_CALLS
from tgi_py.front.api.openai.types import ChatRequest, Function, FunctionDefinition, ToolCall
from tgi_py.protocol.request import Grammar, GrammarKind

_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_HEAD = re.compile(r'.*\{"name": "(.*)", "arguments": ', re.DOTALL)
_OPENING_CHARACTERS = 64  # a model that means to call has begun the tool's name by then


@dataclass(frozen=True, slots=True)
class Toolbox:
    """The tools that the answer may call."""

    functions: list[FunctionDefinition]
    required: bool
    most_calls: int

    def grammar(self) -> Grammar:
        more = f' (", " call){{0,{self.most_calls - 1}}}' if self.most_calls > 1 else ""
        calls, arguments = [], []
        for index, function in enumerate(self.functions):
            calls.append(f'{json.dumps(call_head(function.name))} arguments_{index} "}}"')
            schema = schema_text(parameters(function), _FIXED_SPACING)
            arguments.append(f"arguments_{index}: %json {schema}")
        rules = [f'start: "[" call{more} "]"', f"call: {' | '.join(calls)}", *arguments]
        return Grammar(GrammarKind.LARK, "\n".join(rules))

    def is_call(self, opening: str) -> bool | None:
        """Whether a free answer that opens so is a call, in any notation. None: too early to say.

        Models open a call with markup (`<tool_call>`, `[TOOL_CALLS]`, JSON, a code fence), and
        then name the tool. `opening` includes special tokens.
        """
        opening = opening.lstrip()
        if opening and opening[0] not in "<[{`":
            return False
        names = [function.name for function in self.functions]
        if any(re.search(rf"(?<!\w){re.escape(name)}\W", opening) for name in names):
            return True
        return None if len(opening) < _OPENING_CHARACTERS + max(map(len, names)) else False


def toolbox(body: ChatRequest) -> Toolbox | None:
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
        most_calls = 1 if body.parallel_tool_calls is False else TOOL_CALLS
        return Toolbox(functions, choice == "required", most_calls)
    name = choice if isinstance(choice, str) else choice.function.name
    if named := [function for function in functions if function.name == name]:
        return Toolbox(named, required=True, most_calls=1)
    raise invalid("tool_choice", f"names {name[:128]!r}, which is not among `tools`", ToolError)


def call_head(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '


def parameters(function: FunctionDefinition) -> Schema:
    schema = {"type": "object"} | (function.parameters or function.arguments or {})
    if schema["type"] != "object":
        raise invalid("tools", f"must give {function.name} an object as parameters", ToolError)
    says_nothing = all(key == "type" or not value for key, value in schema.items())
    return _NO_ARGUMENTS if says_nothing else schema


class CallReader:
    """Splits the forced text into calls as it arrives."""

    def __init__(self) -> None:
        self._index = -1
        self._head = ""  # what has come since the last arguments ended
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str) -> list[ToolCall]:
        """The parts of calls that `text` adds."""
        parts: list[ToolCall] = []
        for character in text:
            if self._depth:
                if not parts:
                    parts.append(ToolCall(index=self._index, function=Function(arguments="")))
                parts[-1].function.arguments += character
                self._follow(character)
            elif character == "{" and (head := _HEAD.fullmatch(self._head)):
                parts.append(self._begin(head[1]))
            else:
                self._head += character
        return parts

    def _begin(self, name: str) -> ToolCall:
        self._index += 1
        self._head, self._depth = "", 1
        call_id = secrets.token_hex(5)[:9]  # Mistral's templates take back no other length
        function = Function(name=name, arguments="{")
        return ToolCall(index=self._index, id=call_id, type="function", function=function)

    def _follow(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")


def whole_calls(text: str) -> list[ToolCall]:
    calls = CallReader().feed(text)
    for call in calls:
        call.index = None
    return calls
