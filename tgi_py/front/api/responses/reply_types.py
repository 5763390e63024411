"""The replies and events of `/v1/responses`. The docstrings appear in the OpenAPI document."""

from typing import Any, Literal

from msgspec import Struct

from tgi_py.front.api.openai.reply_types import ChatLogprob
from tgi_py.front.api.responses.request_types import (
    ResponsesReasoning,
    ResponsesTool,
    ResponsesToolChoice,
    TextOptions,
)

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    """The text of an answer."""

    text: str
    logprobs: list[ChatLogprob] = []
    annotations: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    """The model's reasoning, in full."""

    text: str


class OutputItem(Struct, kw_only=True, omit_defaults=True):
    """The fields that every item of the output has."""

    id: str
    status: ItemStatus


class MessageItem(OutputItem, tag="message"):
    """The assistant's answer."""

    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(OutputItem, tag="reasoning"):
    """The model's reasoning, which is in `content`. No summary is made."""

    summary: list[Any]
    content: list[ReasoningText]
    encrypted_content: str | None = None


class FunctionCallItem(OutputItem, tag="function_call"):
    """A call of a function. `arguments` is a JSON object, as text."""

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(OutputItem, tag="custom_tool_call"):
    """A call of a custom tool. `input` is plain text."""

    call_id: str
    name: str
    input: str
    namespace: str | None = None


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class InputTokensDetails(Struct):
    """How many of the prompt's tokens were found in the prefix cache."""

    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    """How many of the output's tokens were reasoning."""

    reasoning_tokens: int


class ResponseUsage(Struct):
    """The token counts of a response."""

    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    """Why a response was cut short."""

    reason: Literal["max_output_tokens"]


class ResponseErrorDetails(Struct):
    """What went wrong. `param` is the request field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ResponseError(Struct):
    """An error in the format of the Responses API."""

    error: ResponseErrorDetails


class Response(Struct, kw_only=True, tag_field="object", tag="response"):
    """The model's output, and the options that it ran with. `tools` lists those that it saw."""

    id: str
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    model: str
    output: list[Item] = []
    usage: ResponseUsage | None = None
    error: ResponseErrorDetails | None = None
    incomplete_details: IncompleteDetails | None = None
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[ResponsesTool]
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ResponsesReasoning
    metadata: dict[str, Any]
    truncation: Literal["disabled"] = "disabled"


class DeletedResponse(Struct, tag_field="object", tag="response"):
    """The reply to deleting a stored response."""

    id: str
    deleted: bool = True


class InputTokenCount(Struct, tag_field="object", tag="response.input_tokens"):
    """The length of the prompt that a request renders to."""

    input_tokens: int


class ResponseEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The field that every event has. It counts the stream's events from 0."""

    sequence_number: int = -1  # set as the event is sent


class StatusEvent(ResponseEvent):
    """The whole response, at the start and at the end of a stream."""

    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(ResponseEvent):
    """The start or the end of an item."""

    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: Item


class PartEvent(ResponseEvent):
    """The start or the end of an item's text."""

    type: Literal["response.content_part.added", "response.content_part.done"]
    item_id: str
    output_index: int
    content_index: int
    part: OutputText | ReasoningText


class DeltaEvent(ResponseEvent):
    """More of an item's text, arguments or input."""

    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    item_id: str
    output_index: int
    delta: str
    content_index: int | None = None
    logprobs: list[ChatLogprob] | None = None


class DoneEvent(ResponseEvent):
    """The whole of an item's text, arguments or input."""

    type: Literal[
        "response.output_text.done",
        "response.reasoning_text.done",
        "response.function_call_arguments.done",
        "response.custom_tool_call_input.done",
    ]
    item_id: str
    output_index: int
    content_index: int | None = None
    text: str | None = None
    logprobs: list[ChatLogprob] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None


class ErrorEvent(ResponseEvent):
    """An error after the stream began. `response.failed` follows it."""

    type: Literal["error"]
    message: str
    param: str | None
    code: str | None
    error: ResponseErrorDetails  # the same again: OpenAI's SDKs raise only if this is present


EVENT_TYPES = (StatusEvent, ItemEvent, PartEvent, DeltaEvent, DoneEvent, ErrorEvent)
