"""The body of a request to `/v1/messages`. The docstrings appear in the OpenAPI document.

Blocks and tools are not tagged unions, since Anthropic keeps adding types that must be skipped
rather than refused.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Schema
from tgi_py.front.api.limits import Count, Name, Positive, Stop, ToolName
from tgi_py.front.api.turn_parameters import TurnParameters


class PlainBlock(Struct):
    """A block of text."""

    type: Name
    text: str | None = None


class DocumentSource(Struct):
    """An image (`base64` in `data`, or a `url`), or a document (`text` in `data`, or `content`)."""

    type: Name
    data: str | None = None
    url: str | None = None
    content: str | list[PlainBlock] | None = None


class ResultBlock(PlainBlock):
    """In a tool's result: `text`, `image`, `document`, `search_result` or `tool_reference`."""

    title: str | None = None
    context: str | None = None
    source: str | DocumentSource | None = None
    content: str | list[PlainBlock] | dict[str, Any] | None = None
    tool_name: Name | None = None


class InputBlock(ResultBlock):
    """A block of a message: as in a tool's result, or `thinking`, `tool_use` or `tool_result`."""

    content: str | list[ResultBlock] | dict[str, Any] | None = None  # type: ignore[assignment]
    thinking: str | None = None
    signature: str | None = None
    id: Name | None = None
    name: Name | None = None
    input: dict[str, Any] | None = None
    tool_use_id: Name | None = None
    is_error: bool | None = None


class InputMessage(Struct):
    """One message. Neighbours of one role are merged, and a last `assistant` is continued."""

    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class AnthropicTool(Struct):
    """A tool that the model may call. Anthropic's own, whose type is not `custom`, are left out."""

    type: Name | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    """Whether the model may call a tool (`auto`), must call one (`any`), or must call `name`."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    """Turns thinking on, unless the type is `disabled`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Annotated[Name, Meta(description="`omitted` hides the thinking's text.")] | None = None


class SchemaFormat(Struct):
    """Constrains the answer to a JSON Schema."""

    type: Literal["json_schema"]
    schema: Schema


class OutputOptions(Struct):
    """The form of the answer, and the reasoning effort."""

    format: SchemaFormat | None = None
    effort: Name | None = None


class CountTokensRequest(TurnParameters, kw_only=True):
    """A conversation whose prompt is to be measured."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[PlainBlock] | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`
    context_management: Annotated[Any, Meta(description="It has no effect.")] = None
    thread: Annotated[Any, Meta(description="Not supported.")] = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    """A conversation to answer."""

    max_tokens: Positive
    stop_sequences: list[Stop] | None = None
