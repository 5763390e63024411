"""The request and response bodies of the native routes. Null is the same as omitting a field.

The structs' docstrings appear in the OpenAPI document.
"""

from typing import Annotated

from msgspec import Meta, Struct

from tgi_py.front.api.grammars import Format
from tgi_py.front.api.limits import CacheSalt, Count, Positive, ProbabilityMass, Stop
from tgi_py.front.api.types import CommonParameters
from tgi_py.protocol.request import FinishReason


class GenerateParameters(CommonParameters, kw_only=True):
    """The options of a generation.

    Decoding is greedy, unless `do_sample`, `temperature`, `top_k`, `top_p` or `typical_p` asks for
    sampling.
    """

    max_new_tokens: Positive | None = None
    do_sample: bool | None = None
    top_k: Positive | None = None
    top_p: ProbabilityMass | None = None
    typical_p: ProbabilityMass | None = None
    watermark: bool | None = None
    best_of: Positive | None = None
    stop: list[Stop] | None = None
    truncate: Annotated[Positive, Meta(description="Keep the last N prompt tokens.")] | None = None
    grammar: Format | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: Annotated[bool, Meta(description="Return prompt logprobs.")] | None = (
        None
    )
    top_n_tokens: Count | None = None
    return_k_alternatives: Count | None = None


class GenerateRequest(Struct):
    """A prompt to continue."""

    inputs: str
    parameters: GenerateParameters | None = None
    # Also taken here, where the OpenAI routes have it: a salt that is ignored isolates nobody.
    cache_salt: CacheSalt | None = None


class CompatGenerateRequest(GenerateRequest):
    """A prompt to continue. With `stream`, the response is server-sent events."""

    stream: bool | None = None


class PrefillToken(Struct, gc=False):
    """A token of the prompt, or an alternative token. A prompt's first token has no `logprob`."""

    id: int
    text: str
    logprob: float | None


class Token(Struct, omit_defaults=True, gc=False):
    """A generated token. `return_k_alternatives` fills `alternative_tokens`."""

    id: int
    text: str
    logprob: float
    special: bool
    alternative_tokens: list[PrefillToken] | None = None


class SequenceDetails(Struct, kw_only=True, omit_defaults=True):
    """The tokens of one generated sequence, and why it ended."""

    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


class BestOfSequence(SequenceDetails, kw_only=True):
    """One of the `best_of` sequences that was not chosen."""

    generated_text: str


class Details(SequenceDetails, kw_only=True):
    """The tokens of the output, and why it ended.

    `seed` is null for greedy decoding. `skipped_tokens` counts the tokens that were accepted from
    speculative decoding.
    """

    prompt_tokens: int
    skipped_tokens: int
    best_of_sequences: list[BestOfSequence] | None = None


class GenerateResponse(Struct, omit_defaults=True):
    """The generated text, with `details` if they were requested."""

    generated_text: str
    details: Details | None = None


class StreamDetails(Struct):
    """Why a stream ended, and its token counts."""

    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int
    prompt_tokens: int
    skipped_tokens: int


class StreamResponse(Struct, omit_defaults=True, gc=False):
    """One streamed token. `generated_text` and `details` are null until the last one."""

    index: int
    token: Token
    generated_text: str | None
    details: StreamDetails | None
    top_tokens: list[Token] | None = None


class SimpleToken(Struct, gc=False):
    """A token of a text. `start` and `stop` are byte offsets, or characters with `--mode lorax`."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(Struct):
    """The prompt that the chat template renders, and its tokens."""

    tokenize_response: list[SimpleToken]
    templated_text: str
