"""What the native routes take and give. A null means the same as leaving a field out."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Format
from tgi_py.front.api.limits import Count, Factor, Fraction, Mass, Name, Penalty, Positive, Stop
from tgi_py.protocol.request import FinishReason

Weight = Annotated[float, Meta(ge=-1e4, le=1e4)]


class MergedAdapters(Struct):
    """Several adapters, merged into one for this request."""

    ids: Annotated[list[Name], Meta(min_length=1, max_length=limits.MERGED_ADAPTERS)]
    weights: list[Weight]
    merge_strategy: Literal["linear", "ties", "dare_linear", "dare_ties"] | None = None
    density: Fraction | None = None
    majority_sign_method: Literal["total", "frequency"] | None = None


class CommonParameters(Struct, kw_only=True):
    """What every dialect spells the same way."""

    temperature: limits.Temperature | None = None
    repetition_penalty: Factor | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Meta(description="64 bits. Random if unset.")] | None = None
    ignore_eos_token: bool | None = None
    response_format: Format | None = None
    adapter_id: Name | None = None
    adapter_source: Literal["hub", "s3", "local", "pbase"] | None = None
    merged_adapters: MergedAdapters | None = None
    api_token: Annotated[Name, Meta(description="For a private adapter on the Hub.")] | None = None


class GenerateParameters(CommonParameters, kw_only=True):
    """Greedy, unless `do_sample`, `temperature`, `top_k`, `top_p` or `typical_p` says otherwise."""

    max_new_tokens: Positive | None = None
    do_sample: bool | None = None
    top_k: Positive | None = None
    top_p: Mass | None = None
    typical_p: Mass | None = None
    watermark: bool | None = None
    best_of: Positive | None = None
    stop: list[Stop] | None = None
    truncate: Annotated[Positive, Meta(description="Keep this many last tokens.")] | None = None
    grammar: Format | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: Annotated[bool, Meta(description="Score the prompt.")] | None = None
    top_n_tokens: Count | None = None
    return_k_alternatives: Count | None = None


class GenerateRequest(Struct):
    inputs: str
    parameters: GenerateParameters | None = None


class CompatGenerateRequest(GenerateRequest):
    stream: bool | None = None


class PrefillToken(Struct, gc=False):
    id: int
    text: str
    logprob: float | None


class Token(Struct, omit_defaults=True, gc=False):
    id: int
    text: str
    logprob: float
    special: bool
    alternative_tokens: list[PrefillToken] | None = None


class SequenceDetails(Struct, kw_only=True, omit_defaults=True):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class BestOfSequence(SequenceDetails, kw_only=True):
    generated_text: str


class Details(SequenceDetails, kw_only=True):
    prompt_tokens: int
    skipped_tokens: int
    best_of_sequences: list[BestOfSequence] | None = None


class GenerateResponse(Struct, omit_defaults=True):
    generated_text: str
    details: Details | None = None


class StreamDetails(Struct):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int
    prompt_tokens: int
    skipped_tokens: int


class StreamResponse(Struct, omit_defaults=True, gc=False):
    """One token. `generated_text` and `details` are null until the last."""

    index: int
    token: Token
    generated_text: str | None
    details: StreamDetails | None
    top_tokens: list[Token] | None = None


class SimpleToken(Struct, gc=False):
    """`start` and `stop` count bytes, or characters in LoRAX's mode."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(Struct):
    tokenize_response: list[SimpleToken]
    templated_text: str


class ErrorResponse(Struct):
    error: str
    error_type: str
