"""The request fields and the error body that every dialect shares."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tgi_py.front.api import limits
from tgi_py.front.api.grammars import Format
from tgi_py.front.api.limits import Fraction, Name, Penalty, PositiveFloat

Weight = Annotated[float, Meta(ge=-1e4, le=1e4)]


class MergedAdapters(Struct):
    """Several LoRA adapters, merged into one for this request. Give one weight for each id."""

    ids: Annotated[list[Name], Meta(min_length=1, max_length=limits.MAX_MERGED_ADAPTERS)]
    weights: list[Weight]
    merge_strategy: Literal["linear", "ties", "dare_linear", "dare_ties"] | None = None
    density: Fraction | None = None
    majority_sign_method: Literal["total", "frequency"] | None = None


class ServingParameters(Struct, kw_only=True):
    """The adapter and scheduling fields of every route that runs the model."""

    adapter_id: Name | None = None
    adapter_source: Literal["hub", "s3", "local", "pbase"] | None = None
    merged_adapters: MergedAdapters | None = None
    api_token: Annotated[Name, Meta(description="For a private adapter on the Hub.")] | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.CacheSalt | None = None


class CommonParameters(ServingParameters, kw_only=True):
    """The sampling and structured output fields of every generation route."""

    temperature: limits.Temperature | None = None
    repetition_penalty: PositiveFloat | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Meta(description="64 bits. Random if unset.")] | None = None
    ignore_eos_token: bool | None = None
    response_format: Format | None = None


class ErrorResponse(Struct):
    """An error. `error` is the message, and `error_type` a stable name for its kind."""

    error: str
    error_type: str
