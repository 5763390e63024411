"""The arguments of the library's calls, for type checkers and editors.

They are the fields of the HTTP routes, which docs/api.md and docs/embeddings.md describe.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from tgi_py.front.api.openai.reply_types import OutputMessage

Prompt = str | Sequence[int]  # text or token ids
Messages = Sequence[Mapping[str, Any] | OutputMessage]


class ServingFields(TypedDict, total=False):
    """The fields of every call: its adapter and its scheduling."""

    model: str | None
    adapter_id: str | None
    adapter_source: Literal["hub", "s3", "local"] | None
    merged_adapters: Mapping[str, Any] | None
    api_token: str | None
    priority: int | None
    cache_salt: str | None


class SharedFields(ServingFields, total=False):
    """The fields of both /v1/completions and /v1/chat/completions."""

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


class InputFields(ServingFields, total=False):
    """The fields of every route of an embedder, a reranker or a classifier."""

    truncate: bool | None
    truncation_direction: Literal["left", "right"] | None
    truncate_prompt_tokens: int | None
    prompt_name: str | None
    add_special_tokens: bool | None


class EmbedFields(InputFields, total=False):
    """The fields of /v1/embeddings, apart from the input and its encoding."""

    dimensions: int | None
    normalize: bool | None


class RerankFields(InputFields, total=False):
    """The fields of /v1/rerank, apart from the query and the documents."""

    top_n: int | None
    return_documents: bool | None
    max_tokens_per_doc: int | None
    raw_scores: bool | None


class ClassifyFields(InputFields, total=False):
    """The fields of /predict and /classify, apart from the inputs."""

    raw_scores: bool | None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None
    top_k: int | None
    aggregation_strategy: Literal["simple", "none"] | None
    ignore_labels: Sequence[str] | None
