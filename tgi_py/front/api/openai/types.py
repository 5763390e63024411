"""What the `/v1` routes take and give. A null means the same as leaving a field out."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Schema
from tgi_py.front.api.limits import Count, Fraction, Name, Positive, Stop
from tgi_py.front.api.tgi.types import CommonParameters

Bias = Annotated[float, Meta(ge=-100, le=100)]
BiasMap = Annotated[dict[str, Bias], Meta(max_length=limits.LOGIT_BIASES)]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:/ -]{1,128}$")]
OpenAiFinishReason = Literal["stop", "length", "tool_calls"]


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAiRequest(CommonParameters, kw_only=True):
    model: Annotated[Name, Meta(description="The base model, or an adapter.")] | None = None
    n: Positive | None = None
    top_p: Fraction | None = None
    top_k: limits.OptionalTopK | None = None
    stop: Stop | list[Stop] | None = None
    # TGI declares a list, and ignores it.
    logit_bias: BiasMap | list[float] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionRequest(OpenAiRequest, kw_only=True):
    prompt: Annotated[
        str | list[str | Count | list[Count]],
        Meta(description="Text or token ids, or a list of either."),
    ]
    max_tokens: Count | None = None
    echo: bool | None = None
    logprobs: Annotated[Count, Meta(description="How many alternatives to give.")] | None = None
    suffix: str | None = None


class FunctionDefinition(Struct):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    arguments: Annotated[Schema, Meta(description="TGI's name for `parameters`.")] | None = None


class Tool(Struct):
    function: FunctionDefinition
    type: Literal["function"] | None = None


class FunctionName(Struct):
    name: str


class NamedToolChoice(Struct):
    function: FunctionName


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    function: PastFunction
    id: str | int | None = None


class ContentPart(Struct):
    type: Annotated[str, Meta(description="Only `text` can be served.")]
    text: str | None = None


class Message(Struct):
    role: Name
    content: str | list[ContentPart] | None = None
    name: Name | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: Name | None = None


class ChatRequest(OpenAiRequest, kw_only=True):
    """A last message from the assistant is continued."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: (
        Annotated[str, Meta(description="`auto`, `none`, `required` or a tool's name.")]
        | NamedToolChoice
        | None
    ) = None
    tool_prompt: Annotated[str, Meta(description="Tells the model how to call.")] | None = None
    parallel_tool_calls: bool | None = None


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob, gc=False):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChatLogprob]


class Function(Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    arguments: str


class ToolCall(Struct, kw_only=True, omit_defaults=True):
    """In a stream, a call's first part has its id, type and name, and every part its index."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: Function


class OutputMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Struct):
    index: int
    message: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason


class Delta(Struct, omit_defaults=True, gc=False):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChunkChoice(Struct, gc=False):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason | None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: OpenAiFinishReason | None


class Reply(Struct, tag_field="object", omit_defaults=True, gc=False):
    id: str
    created: int
    model: str
    system_fingerprint: str

    def to_dict(self) -> dict[str, Any]:
        """The JSON that the HTTP route would send, as Python values."""
        return dict(to_builtins(self))


class ChatCompletion(Reply, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's content, which is empty if it only calls tools."""
        return self.choices[0].message.content or ""


class ChatCompletionChunk(Reply, tag="chat.completion.chunk"):
    choices: list[ChatChunkChoice]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        """The content that this chunk adds to its choice."""
        return (self.choices[0].delta.content or "") if self.choices else ""


class Completion(Reply, tag="text_completion"):
    """A whole completion, or a chunk of one."""

    choices: list[CompletionChoice]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    parent: Annotated[str, Meta(description="An adapter's base model.")] | None = None


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[Model]


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    http_status_code: int


class OpenAiError(Struct):
    error: ErrorDetails
