"""A chat request in the form that every API dialect maps to: messages, tools and options."""

from typing import Any, Literal

from msgspec import Struct

from tgi_py.front.chat.content import Content

# One of ROLES, or one that the model's template names. OpenAI's `developer` is `system`.
Role = str
ROLES = ("system", "user", "assistant", "tool")


class Call(Struct, frozen=True):
    """A tool call by the assistant. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


class ChatMessage(Struct, frozen=True):
    """One message. A tool's result is a message of its own, with the role `tool`."""

    role: Role
    content: Content = ""
    reasoning: str = ""  # the assistant's only
    calls: tuple[Call, ...] = ()  # the assistant's only
    call_id: str = ""  # of the call that a `tool` message answers
    name: str = ""  # of the participant, or of the tool


class ToolSpec(Struct, frozen=True):
    """A function that the model may call. `parameters` is a JSON Schema for its arguments.

    A `strict` schema is enforced in full or refused. Of any other, what can be enforced is.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ReasoningOptions(Struct, frozen=True, kw_only=True):
    """How a reasoning model thinks. None leaves a choice to its template."""

    enabled: bool | None = None
    effort: str | None = None  # "none" also turns thinking off
    budget: int | None = None  # tokens of reasoning, after which its closing marker is forced
    # False leaves reasoning in the text, with its markers. With tools it is always set apart.
    set_apart: bool = True


class FieldNames(Struct, frozen=True, kw_only=True):
    """What a dialect calls the fields that an error may have to name."""

    messages: str = "messages"
    max_tokens: str = "max_tokens"
    output_format: str = "response_format"


class Conversation(Struct, frozen=True, kw_only=True):
    """Everything that shapes the prompt, and how the reply is read."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # The tools that may be called, if not all. To force one call to one tool, name it here,
    # with `tool_choice="required"` and `parallel_calls=False`.
    allowed_tools: tuple[str, ...] | None = None
    parallel_calls: bool = True
    tool_prompt: str | None = None  # TGI's instructions for tool calls
    reasoning: ReasoningOptions = ReasoningOptions()
    template_kwargs: dict[str, Any] = {}
    # With neither given, a final assistant message without calls is continued.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    field_names: FieldNames = FieldNames()
