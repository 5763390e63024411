"""The request and response bodies of the `/v1` routes. Null is the same as omitting a field.

The structs' docstrings appear in the OpenAPI document.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, to_builtins

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Schema
from tgi_py.front.api.limits import Count, Fraction, Name, Positive, Stop
from tgi_py.front.api.types import CommonParameters

Bias = Annotated[float, Meta(ge=-100, le=100)]
BiasMap = Annotated[dict[str, Bias], Meta(max_length=limits.MAX_LOGIT_BIASES)]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:/ -]{1,128}$")]
Choices = Annotated[list[str], Meta(min_length=1)]
Truncation = Annotated[
    int, Meta(ge=-1, le=2**31 - 1, description="Keep the last N tokens; -1 keeps as many as fit.")
]
OpenAiFinishReason = Literal["stop", "length", "tool_calls", "function_call"]


class StreamOptions(Struct):
    """Options for streaming. `include_usage` adds a last chunk with the token counts."""

    include_usage: bool | None = None


class StructuredOutputs(Struct, kw_only=True):
    """vLLM's way to constrain the output. Give one of the first five fields.

    `grammar` is in GBNF or in Lark. The last two fields set the whitespace of JSON.
    """

    json: Schema | str | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: Name | None = None
    disable_any_whitespace: bool | None = None


class OpenAiRequest(CommonParameters, kw_only=True):
    """The fields that chat and text completion requests share."""

    model: Annotated[Name, Meta(description="The base model, or an adapter.")] | None = None
    n: Positive | None = None
    top_p: Fraction | None = None
    top_k: limits.OptionalTopK | None = None
    stop: Stop | list[Stop] | None = None
    # TGI declares a list, and ignores it. It is parsed here so that an empty one is accepted.
    logit_bias: BiasMap | list[float] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # vLLM's extensions
    min_p: Fraction | None = None
    typical_p: Fraction | None = None
    min_tokens: Count | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: Annotated[list[limits.BadWord], Meta(max_length=limits.MAX_BAD_WORDS)] | None = None
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    prompt_logprobs: Annotated[Count, Meta(description="The number of top logprobs.")] | None = None
    truncate_prompt_tokens: Truncation | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: Name | None = None


class CompletionRequest(OpenAiRequest, kw_only=True):
    """One or more prompts to continue. With `echo` and `logprobs`, the prompts are scored too."""

    prompt: Annotated[
        str | list[str | Count | list[Count]],
        Meta(description="Text or token ids, or a list of either."),
    ]
    max_tokens: Count | None = None
    echo: bool | None = None
    logprobs: Annotated[Count, Meta(description="The number of top logprobs.")] | None = None
    suffix: str | None = None
    add_special_tokens: Annotated[bool, Meta(description="Such as BOS. On if unset.")] | None = None


class FunctionDefinition(Struct):
    """A function that the model may call. `parameters` is a JSON Schema for its arguments."""

    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    arguments: Annotated[Schema, Meta(description="TGI's name for `parameters`.")] | None = None
    strict: Annotated[bool, Meta(description="Enforce all of the schema, or refuse.")] | None = None


class Tool(Struct):
    """A tool that the model may call. Only functions are supported."""

    function: FunctionDefinition
    type: Literal["function"] | None = None


class FunctionName(Struct):
    """The name of one of the functions in `tools`."""

    name: str


class NamedTool(Struct):
    """One of the tools in `tools`."""

    function: FunctionName


class AllowedTools(Struct):
    """The tools that the model may call, and whether it must."""

    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Struct):
    """Forces one call to the named `function`, or limits the model to `allowed_tools`."""

    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class PastFunction(Struct):
    """The function and arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    """A tool call that the assistant made earlier in the conversation."""

    function: PastFunction
    id: str | int | None = None


class ImageUrl(Struct):
    """An image: JPEG, PNG, WebP or GIF."""

    url: Annotated[str, Meta(description="An `http`, `https` or `data` URL.")]
    detail: Annotated[Name, Meta(description="It has no effect.")] | None = None


class ContentPart(Struct):
    """One part of a message's content."""

    type: Annotated[str, Meta(description="`text`, `image_url` or `refusal`.")]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class Message(Struct):
    """One message of the conversation. The role `developer` is treated as `system`."""

    role: Name
    content: str | list[ContentPart] | UnsetType | None = UNSET
    name: Name | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: Name | None = None
    reasoning_content: Annotated[Any, Meta(description="Earlier reasoning, as text.")] = None
    reasoning: Annotated[Any, Meta(description="vLLM's name for `reasoning_content`.")] = None
    refusal: str | None = None
    function_call: Annotated[PastFunction, Meta(description="For `functions`.")] | None = None


class ChatRequest(OpenAiRequest, kw_only=True):
    """A conversation to complete. If the last message is the assistant's, it is continued."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: (
        Annotated[str, Meta(description="`auto`, `none`, `required` or a tool's name.")]
        | ToolChoice
        | None
    ) = None
    tool_prompt: Annotated[str, Meta(description="Instructions for tool calls.")] | None = None
    parallel_tool_calls: bool | None = None
    functions: (
        Annotated[
            list[FunctionDefinition],
            Meta(max_length=limits.MAX_TOOLS, description="The older form of `tools`."),
        ]
        | None
    ) = None
    function_call: str | FunctionName | None = None
    reasoning_effort: Annotated[Name, Meta(description="`none` turns thinking off.")] | None = None
    thinking_token_budget: Annotated[Count, Meta(description="Tokens to think for.")] | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: (
        Annotated[dict[str, Any], Meta(description="Variables for the chat template.")] | None
    ) = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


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
