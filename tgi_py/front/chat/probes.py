"""Renders made-up chats through a template, to learn what it takes and what it writes."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from msgspec import Struct

from tgi_py.errors import TemplateError
from tgi_py.front.chat.template import ChatTemplate, Message

# Words that no template has, so that each can be found in a render.
QUESTION, TEXT, REASONING, RESULT, TOOL = "zqask", "zqtext", "zqthought", "zqresult", "zqtool"
CALL_IDS = ("zq0000001", "zq0000002", "zq0000003")  # Mistral's templates insist on 9 characters
# The keys are in alphabetical order, since some templates sort them.
ARGUMENTS = {
    "zqa": "zqfirst",
    "zqb": 73451,
    "zqc": ["zqnested"],
    "zqd": True,
    "zqe": "zqlast",
}
_DESCRIPTION = "zqdescription"
_TYPES = {str: "string", int: "integer", list: "array", bool: "boolean"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": _DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": _TYPES[type(value)], "description": key}
                    | ({"items": {"type": "string"}} if isinstance(value, list) else {})
                    for key, value in ARGUMENTS.items()
                },
                "required": list(ARGUMENTS),
            },
        },
    }
]

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_PART = "part"  # reasoning is a part of the content, as in Mistral's templates
IMAGE_PART = {"type": "image"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", THINKING_PART)


class TemplateTraits(Struct, kw_only=True):
    """What a template takes. The prompt is built so that it refuses and drops nothing."""

    needs_parts: bool = False  # content must be a list of parts
    takes_parts: bool = False
    writes_images: bool = False  # it writes the model's placeholder for a part that is an image
    writes_images_in_results: bool = False
    takes_system: bool = True
    takes_later_system: bool = True  # one that is not the first message
    system_needs_final_user: bool = False  # Mistral Nemo's writes it only in that message
    lists_tools: bool = False
    writes_calls: bool = False
    writes_several_calls: bool = False
    arguments_as_text: bool = False
    calls_need_null_content: bool = False
    needs_short_call_ids: bool = False
    ids_name_the_tool: bool = False  # Kimi's writes no name, only the id `functions.NAME:INDEX`
    takes_results: bool = False  # messages with the role `tool`
    takes_user_after_result: bool = True
    reasoning_key: str = ""  # where a message's reasoning goes; empty if it is never written
    takes_text_beside_reasoned_calls: bool = True
    has_thinking_switch: bool = False
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that it takes


def with_reasoning(message: dict[str, Any], reasoning: str, key: str) -> dict[str, Any]:
    """An assistant's message, with its reasoning where the template looks for it."""
    if key != THINKING_PART:
        return message | {key: reasoning}
    content = message["content"] or []
    parts = text_parts(content) if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def naming_call_id(tool_name: str, index: int) -> str:
    return f"functions.{tool_name}:{index}"


def text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


class Prober:
    """Renders made-up chats. `traits` is filled in as it learns, since later probes need it."""

    def __init__(
        self, template: ChatTemplate, offers_tools: bool = True, image_placeholder: str = ""
    ) -> None:
        self._template = template
        self.traits = TemplateTraits()
        offered = _TOOLS if offers_tools else None
        self._tools = offered if template.has_tool_variant else None
        self._probe_messages()
        self._tools = offered
        self._probe_tools()
        self._probe_reasoning()
        if image_placeholder:
            self._probe_images(image_placeholder)

    def prompt(self, thinking: bool = True, **variables: Any) -> str:
        """The prompt for the assistant's first turn. Empty if the template fails."""
        variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
        return self._render([self._message("user", QUESTION)], True, variables)

    def question(self) -> str:
        """What follows the user's question, if no generation prompt does."""
        switches = dict.fromkeys(THINKING_SWITCHES, True)
        rendered = self._render([self._message("user", QUESTION)], False, switches)
        return rendered.rpartition(QUESTION)[2]

    def turn(self, text: str = "", reasoning: str = "", num_calls: int = 0) -> str:
        """A finished turn, from the end of the user's question. Empty if the template fails."""
        messages = [self._message("user", QUESTION), self._assistant(text, reasoning, num_calls)]
        rendered = self._render(messages, False, dict.fromkeys(THINKING_SWITCHES, True))
        return rendered.rpartition(QUESTION)[2]

    def _probe_messages(self) -> None:
        traits, user = self.traits, self._message("user", QUESTION)
        in_parts = self._render([{"role": "user", "content": text_parts(QUESTION, TEXT)}])
        traits.takes_parts = QUESTION in in_parts and TEXT in in_parts and "'type'" not in in_parts
        traits.takes_parts &= f'"text": "{TEXT}"' not in in_parts
        traits.needs_parts = traits.takes_parts and QUESTION not in self._render([user])
        user, system = self._message("user", QUESTION), self._message("system", TEXT)
        if QUESTION in self._render([user]):  # or the template is broken, as requests will report
            traits.takes_system = TEXT in self._render([system, user])
            answer, other = self._message("assistant", "Yes"), self._message("system", RESULT)
            both = self._render([system, user, answer, other, user])
            traits.takes_later_system = TEXT in both and RESULT in both
            answered = self._render([system, user, answer], add_generation_prompt=False)
            traits.system_needs_final_user = bool(answered) and TEXT not in answered

    def _probe_tools(self) -> None:
        traits = self.traits
        traits.lists_tools = any(word in self.prompt() for word in (_DESCRIPTION, TOOL))
        if not traits.lists_tools:
            self._tools = None
        for flags in product((False, True), repeat=3):
            traits.ids_name_the_tool, traits.calls_need_null_content = flags[:2]
            traits.arguments_as_text = flags[2]
            turn = self.turn(num_calls=1)
            # A template that prints the arguments as they are wants text, not Python's repr.
            if TOOL in turn and "zqlast" in turn and "{'zqa'" not in turn:
                traits.writes_calls = True
                break
        else:
            traits.ids_name_the_tool = False
            traits.calls_need_null_content = traits.arguments_as_text = False
        traits.writes_several_calls = self.turn(num_calls=3).count("zqlast") == 3
        traits.takes_results = (traits.lists_tools or traits.writes_calls) and self._shows_result(
            CALL_IDS[0]
        )
        traits.needs_short_call_ids = traits.takes_results and not self._shows_result("call_0")
        if traits.takes_results:
            user = self._message("user", QUESTION)
            traits.takes_user_after_result = self._shows_result(CALL_IDS[0], user)

    def _probe_images(self, placeholder: str) -> None:
        def is_shown(text: str) -> bool:
            return RESULT in text and text.count(placeholder) == 2

        content = [IMAGE_PART, *text_parts(RESULT), IMAGE_PART]
        self.traits.writes_images = is_shown(self._render([{"role": "user", "content": content}]))
        self.traits.writes_images_in_results = is_shown(
            self._with_result(CALL_IDS[0], {"role": "tool", "content": content})
        )

    def _shows_result(self, call_id: str, *later: Message) -> bool:
        return RESULT in self._with_result(call_id, self._message("tool", RESULT), *later)

    def _with_result(self, call_id: str, result: dict[str, Any], *later: Message) -> str:
        assistant = self._assistant(TEXT, "", 0)
        if self.traits.writes_calls:
            assistant = self._assistant("", "", 1)
            assistant["tool_calls"][0]["id"] = call_id
        result = result | {"tool_call_id": call_id, "name": TOOL}
        return self._render([self._message("user", QUESTION), assistant, result, *later])

    def _probe_reasoning(self) -> None:
        traits = self.traits
        for traits.reasoning_key in _REASONING_KEYS:
            turns = self.turn(TEXT, REASONING) + self.turn("", REASONING, num_calls=1)
            if REASONING in turns and "'type'" not in turns and '"type": "thinking"' not in turns:
                refused = not self.turn(TEXT, REASONING, num_calls=1)
                traits.takes_text_beside_reasoned_calls = not (traits.writes_calls and refused)
                break
        else:
            traits.reasoning_key = ""
        traits.has_thinking_switch = self.prompt(True) != self.prompt(False)
        if "reasoning_effort" in self._template.variables:
            source = self._template.source
            traits.efforts = tuple(
                effort
                for effort in EFFORTS
                # A template that prints any effort would print "none" too, which means nothing.
                if (effort != "none" or "'none'" in source or '"none"' in source)
                and self.prompt(reasoning_effort=effort)
            )

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": text_parts(text) if self.traits.needs_parts else text}

    def _assistant(self, text: str, reasoning: str, num_calls: int) -> dict[str, Any]:
        message = self._message("assistant", text)
        if num_calls:
            function = {"name": TOOL, "arguments": json.dumps(ARGUMENTS)}
            ids = CALL_IDS[:num_calls]
            if self.traits.ids_name_the_tool:
                ids = tuple(naming_call_id(TOOL, index) for index in range(num_calls))
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": function} for call_id in ids
            ]
            if self.traits.calls_need_null_content and not text:
                message["content"] = None
        if reasoning and self.traits.reasoning_key:
            return with_reasoning(message, reasoning, self.traits.reasoning_key)
        return message

    def _render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self._template.render(
                messages,
                tools=self._tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
                arguments_as_text=self.traits.arguments_as_text,
            )
        except TemplateError:
            return ""
