"""The body of a request to `/v1/responses`. The docstrings appear in the OpenAPI document.

Items and tools are not tagged unions: a message may lack its `type`, and OpenAI keeps adding types
that must be skipped rather than refused.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Schema
from tgi_py.front.api.limits import Count, Name, Positive, ToolName
from tgi_py.front.api.turn_parameters import TurnParameters


class CustomToolFormat(Struct, omit_defaults=True):
    """The form of a custom tool's input. The model is shown the grammar, but not held to it."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CallableTool(Struct, omit_defaults=True):
    """A `function`, whose arguments follow `parameters`, or a `custom` tool, which takes text."""

    type: Name | None = None
    name: ToolName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None


class ResponsesTool(CallableTool, omit_defaults=True):
    """A `function`, a `custom` tool, or a `namespace` of them. Hosted tools are left out."""

    tools: Annotated[list[CallableTool], Meta(max_length=limits.MAX_TOOLS)] | None = None


ResponsesTools = Annotated[list[ResponsesTool], Meta(max_length=limits.MAX_TOOLS)]


class ToolReference(Struct, omit_defaults=True):
    """One of the request's tools."""

    type: Name
    name: Name | None = None
    namespace: Name | None = None


class ResponsesToolChoice(ToolReference, omit_defaults=True):
    """Forces a call to one tool, or with the type `allowed_tools`, limits calls to `tools`."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ToolReference], Meta(max_length=limits.MAX_TOOLS)] | None = None


class InputPart(Struct, omit_defaults=True):
    """One part of an item's content: a text, or an `input_image`."""

    type: Name | None = None
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: Annotated[str, Meta(description="An `http`, `https` or `data` URL.")] | None = None
    detail: Annotated[Name, Meta(description="It has no effect.")] | None = None


class InputItem(Struct, omit_defaults=True):
    """A `message`, `reasoning`, a tool's call or output, or an `item_reference` to a stored one."""

    type: Name | None = None
    id: Name | None = None
    status: Name | None = None
    role: Name | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: Name | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | dict[str, Any] | None = None
    tools: ResponsesTools | None = None


class TextFormat(Struct, omit_defaults=True):
    """Constrains the answer to JSON, or to `schema`."""

    type: Literal["text", "json_object", "json_schema"]
    name: Name | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    """The form of the answer."""

    format: TextFormat | None = None


class ResponsesReasoning(Struct):
    """How a reasoning model thinks. The effort `none` turns thinking off."""

    effort: Name | None = None


class ResponsesRequest(TurnParameters, kw_only=True):
    """A conversation to answer, which may continue a stored response."""

    input: str | Annotated[list[InputItem], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    instructions: Annotated[str, Meta(description="The system message.")] | None = None
    previous_response_id: Name | None = None
    store: Annotated[bool, Meta(description="Keep the response in memory. On if unset.")] | None = (
        None
    )
    max_output_tokens: Positive | None = None
    tools: ResponsesTools | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ResponsesReasoning | None = None
    include: (
        Annotated[
            list[Name],
            Meta(description="`message.output_text.logprobs`, `reasoning.encrypted_content`."),
        ]
        | None
    ) = None
    top_logprobs: Count | None = None
    metadata: dict[str, Any] | None = None
    background: Annotated[bool, Meta(description="Not supported.")] | None = None
    conversation: Annotated[Any, Meta(description="Not supported.")] = None
    prompt: Annotated[Any, Meta(description="Not supported.")] = None
