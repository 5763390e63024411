"""The bodies of chat and text completion requests. Null is the same as omitting a field.

The structs' docstrings appear in the OpenAPI document.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Schema
from tgi_py.front.api.limits import Count, Fraction, Name, Positive, Stop, ToolName, Truncation
from tgi_py.front.api.types import CommonParameters

Bias = Annotated[float, Meta(ge=-100, le=100)]
BiasMap = Annotated[dict[str, Bias], Meta(max_length=limits.MAX_LOGIT_BIASES)]
Choices = Annotated[list[str], Meta(min_length=1)]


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
    add_special_tokens: limits.AddSpecialTokens | None = None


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
