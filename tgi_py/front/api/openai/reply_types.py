"""The replies and chunks of the OpenAI routes. The docstrings appear in the OpenAPI document."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

OpenAiFinishReason = Literal["stop", "length", "tool_calls", "function_call"]


class PromptTokensDetails(Struct):
    """How many of the prompt's tokens were found in the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(Struct):
    """How many of the generated tokens were reasoning, if that is set apart from `content`."""

    reasoning_tokens: int


class Usage(Struct, omit_defaults=True):
    """The token counts of a request. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class PromptLogprob(Struct, gc=False):
    """A token at one position of the prompt. The likeliest has the rank 1."""

    logprob: float
    rank: int
    decoded_token: str


# For each position but the first: the prompt's own token, then the likeliest ones, by token id.
PromptLogprobs = list[dict[str, PromptLogprob] | None]


class TopLogprob(Struct, gc=False):
    """One of the most likely tokens at a position. `bytes` is its UTF-8 encoding."""

    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob, gc=False):
    """A generated token, with its log probability and the most likely tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    """The log probabilities of a choice's tokens."""

    content: list[ChatLogprob]


class Function(Struct, kw_only=True, omit_defaults=True):
    """The function that the model calls. `arguments` is JSON text, or a fragment in a stream."""

    name: str | None = None
    arguments: str


class ToolCall(Struct, kw_only=True, omit_defaults=True):
    """A tool call by the model.

    In a stream, every delta has `index`, and a call's first delta also has its id, type and name.
    """

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: Function


class OutputMessage(Struct, omit_defaults=True):
    """The assistant's message. `content` is null if it only calls tools.

    `reasoning_content` and `reasoning` are the same text, under the two names that clients read.
    """

    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: Function | None = None


class ChatChoice(Struct):
    """One of the `n` completions of a chat."""

    index: int
    message: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason


class Delta(Struct, omit_defaults=True, gc=False):
    """What a chunk adds to the assistant's message."""

    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: Function | None = None


class ChatChunkChoice(Struct, gc=False):
    """The next part of one choice. `finish_reason` is null until its last part."""

    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason | None


class CompletionLogprobs(Struct):
    """Log probabilities, as parallel lists. A prompt's first token has none.

    A token that is only part of a character is written as its bytes, after `bytes:`.
    """

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, omit_defaults=True, gc=False):
    """One completion of one prompt, or the next part of it in a stream."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: OpenAiFinishReason | None
    prompt_logprobs: PromptLogprobs | None = None


class Reply(Struct, tag_field="object", omit_defaults=True, gc=False):
    """The fields that every completion and chunk has."""

    id: str
    created: int
    model: str
    system_fingerprint: str

    def to_dict(self) -> dict[str, Any]:
        """The JSON that the HTTP route would send, as Python values."""
        return dict(to_builtins(self))


class ChatCompletion(Reply, tag="chat.completion"):
    """The response to a chat request without streaming."""

    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None = None

    @property
    def text(self) -> str:
        """The first choice's content, which is empty if it only calls tools."""
        return self.choices[0].message.content or ""

    @property
    def reasoning(self) -> str:
        """The first choice's reasoning, if it is set apart from the content."""
        return self.choices[0].message.reasoning_content or ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The first choice's calls."""
        return self.choices[0].message.tool_calls or []


class ChatCompletionChunk(Reply, tag="chat.completion.chunk"):
    """One event of a streamed chat completion. The chunk with `usage` has no choices."""

    choices: list[ChatChunkChoice]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        """The content that this chunk adds to its choice."""
        return (self.choices[0].delta.content or "") if self.choices else ""

    @property
    def reasoning(self) -> str:
        """The reasoning that this chunk adds to its choice."""
        return (self.choices[0].delta.reasoning_content or "") if self.choices else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The parts of calls that this chunk adds. Those with one `index` join to one call."""
        return (self.choices[0].delta.tool_calls or []) if self.choices else []


class Completion(Reply, tag="text_completion"):
    """A text completion, or one event of a streamed one."""

    choices: list[CompletionChoice]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""


class Model(Struct, tag_field="object", tag="model"):
    """The base model, or a LoRA adapter. Pass its `id` as a request's `model`."""

    id: str
    created: int
    owned_by: str
    max_model_len: Annotated[int, Meta(description="Tokens in a prompt and its output.")]
    parent: Annotated[str, Meta(description="An adapter's base model.")] | None = None


class ModelList(Struct, tag_field="object", tag="list"):
    """The base model, followed by the named LoRA adapters."""

    data: list[Model]


class ErrorDetails(Struct, omit_defaults=True):
    """What went wrong. `param` is the request field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    http_status_code: int
    code: str | None = None


class OpenAiError(Struct):
    """An error in OpenAI's format."""

    error: ErrorDetails
