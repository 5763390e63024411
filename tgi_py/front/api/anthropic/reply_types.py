"""The replies and events of `/v1/messages`. The docstrings appear in the OpenAPI document."""

from typing import Literal

from msgspec import Raw, Struct

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
]


class TextBlock(Struct, tag="text"):
    """The text of an answer."""

    text: str


class ThinkingBlock(Struct, tag="thinking"):
    """The model's reasoning. Send it back unchanged: if it is omitted, `signature` carries it."""

    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    """A call of a tool. `input` is an object."""

    id: str
    name: str
    input: Raw  # the model's own text, so that no number is rounded


Block = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    """How many of the output's tokens were thinking."""

    thinking_tokens: int


class AnthropicUsage(Struct):
    """The token counts. `input_tokens` leaves out those that were read from the prefix cache."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class AnthropicMessage(Struct, kw_only=True, tag="message"):
    """The assistant's message."""

    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Block]
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: AnthropicUsage


class TokenCount(Struct):
    """The length of the prompt that a request renders to."""

    input_tokens: int


class UnsupportedFields(Struct):
    """The part of an error on which Anthropic's SDKs send the request again without a thread."""

    error_code: str
    unsupported: list[str]


class AnthropicErrorDetails(Struct, omit_defaults=True):
    """What went wrong."""

    type: str
    message: str
    details: UnsupportedFields | None = None


class AnthropicError(Struct):
    """An error in Anthropic's format. After a stream has begun, it is the last event."""

    error: AnthropicErrorDetails
    request_id: str | None
    type: Literal["error"] = "error"


class MessageStart(Struct):
    """The first event: a message with no content yet."""

    message: AnthropicMessage
    type: Literal["message_start"] = "message_start"


class BlockStart(Struct):
    """The start of a block, which is still empty."""

    index: int
    content_block: Block
    type: Literal["content_block_start"] = "content_block_start"


class TextDelta(Struct, tag="text_delta", gc=False):
    """More of the answer."""

    text: str


class ThinkingDelta(Struct, tag="thinking_delta", gc=False):
    """More of the reasoning."""

    thinking: str


class SignatureDelta(Struct, tag="signature_delta", gc=False):
    """The signature of a thinking block, just before its end."""

    signature: str


class InputJsonDelta(Struct, tag="input_json_delta", gc=False):
    """More of the JSON of a tool's input."""

    partial_json: str


class BlockDelta(Struct, gc=False):
    """More of a block."""

    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta
    type: Literal["content_block_delta"] = "content_block_delta"


class BlockStop(Struct):
    """The end of a block."""

    index: int
    type: Literal["content_block_stop"] = "content_block_stop"


class StopDetails(Struct):
    """Why the message ended."""

    stop_reason: StopReason
    stop_sequence: str | None


class MessageDelta(Struct):
    """Why the message ended, and its final token counts."""

    delta: StopDetails
    usage: AnthropicUsage
    type: Literal["message_delta"] = "message_delta"


class MessageStop(Struct):
    """The last event."""

    type: Literal["message_stop"] = "message_stop"


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop
