"""The arguments of `generate`, `chat` and `stream`, for type checkers and editors.

They are the fields of the OpenAI routes, which docs/api.md describes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from tgi_py.front.api.openai.types import OutputMessage

Prompt = str | Sequence[int]  # text or token ids
Messages = Sequence[Mapping[str, Any] | OutputMessage]


class SharedFields(TypedDict, total=False):
    """The fields of both /v1/completions and /v1/chat/completions."""

    model: str | None
    max_tokens: int | None
    n: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    ignore_eos_token: bool | None
    response_format: Mapping[str, Any] | None
    stream_options: Mapping[str, Any] | None
    adapter_id: str | None
    adapter_source: Literal["hub", "s3", "local"] | None
    merged_adapters: Mapping[str, Any] | None
    api_token: str | None
    priority: int | None
    cache_salt: str | None
    min_p: float | None
    typical_p: float | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    prompt_logprobs: int | None
    truncate_prompt_tokens: int | None
    structured_outputs: Mapping[str, Any] | None
    guided_json: Mapping[str, Any] | str | None
    guided_regex: str | None
    guided_choice: Sequence[str] | None
    guided_grammar: str | None
    guided_whitespace_pattern: str | None


class CompletionFields(SharedFields, total=False):
    """The fields of /v1/completions, apart from the prompt."""

    echo: bool | None
    logprobs: int | None
    suffix: str | None
    add_special_tokens: bool | None


class ChatFields(SharedFields, total=False):
    """The fields of /v1/chat/completions, apart from the messages."""

    max_completion_tokens: int | None
    logprobs: bool | None
    top_logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    tool_prompt: str | None
    parallel_tool_calls: bool | None
    functions: Sequence[Mapping[str, Any]] | None
    function_call: str | Mapping[str, Any] | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    include_reasoning: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
