"""What the OpenAI routes share: sampling fields, response metadata, usage and the model list."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from tgi_py import __version__
from tgi_py.front.api import parameters
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.model_names import reply_model, to_adapter
from tgi_py.front.api.openai import reply_types as types
from tgi_py.front.api.openai import structured_outputs
from tgi_py.front.api.openai.request_types import OpenAiRequest
from tgi_py.front.engine.engine import Engine
from tgi_py.protocol.request import FinishReason, Request

ReplyFields = tuple[str, int, str, str]  # the fields of `types.Reply`


async def to_request(
    context: RequestContext, body: OpenAiRequest, *, greedy_by_default: bool = False
) -> Request:
    """A `Request` that still lacks its prompt, `max_new_tokens` and logprob options.

    With `greedy_by_default`, a request that gives no temperature is greedy.
    """
    sampling = parameters.to_sampling(
        context,
        body,
        samples=body.temperature is not None or not greedy_by_default,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        typical_p=body.typical_p,
    )
    sampling = replace(
        sampling,
        logit_bias=_biases(body.logit_bias) if body.logit_bias else (),
        allowed_token_ids=tuple(dict.fromkeys(body.allowed_token_ids or ())),
        bad_words=_bad_words(context, body.bad_words or ()),
        min_tokens=_min_tokens(body),
    )
    return Request(
        prompt=[],
        sampling=sampling,
        stop=parameters.to_stops(body.stop, context.settings),
        stop_token_ids=tuple(body.stop_token_ids or ()),
        keep_stop=bool(body.include_stop_str_in_output),
        ignore_eos=bool(body.ignore_eos or body.ignore_eos_token),
        grammar=await structured_outputs.to_grammar(context, body),
        adapter=await to_adapter(context, body, body.model),
        priority=body.priority or 0,
        cache_salt=body.cache_salt or "",
    )


def num_choices(context: RequestContext, body: OpenAiRequest) -> int:
    return parameters.check_limit(body.n or 1, "n", context.settings, "max_best_of")


def reply_fields(context: RequestContext, body: OpenAiRequest, id_prefix: str) -> ReplyFields:
    """The id, creation time, model and fingerprint, which all chunks of a response share."""
    return (
        context.new_reply_id(f"{id_prefix}-"),
        int(time.time()),
        reply_model(context, body.model),
        f"tgi-py-{__version__}",
    )


def usage(context: RequestContext) -> types.Usage:
    """The token counts. A prompt counts once, however many choices it has."""
    prompt, completion = context.num_prompt_tokens, context.num_generated_tokens
    cached = sum(generation.cached_tokens for generation in context.first_choices)
    return types.Usage(prompt, completion, prompt + completion, types.PromptTokensDetails(cached))


def wants_usage_chunk(body: OpenAiRequest) -> bool:
    return bool(body.stream_options and body.stream_options.include_usage)


def finish_reason(finish: FinishReason | None) -> types.OpenAiFinishReason:
    return "stop" if finish in (FinishReason.EOS, FinishReason.STOP) else "length"


def models(engine: Engine, with_adapters: bool) -> types.ModelList:
    base, created = engine.info.model_id, 0  # as in TGI: nothing says when a model was made
    parents: dict[str, str | None] = dict.fromkeys(engine.settings.served_model_name or [base])
    parents |= dict.fromkeys(engine.adapters.names() if with_adapters else [], base)
    length = engine.info.max_total_tokens
    listed = [types.Model(name, created, base, length, parent) for name, parent in parents.items()]
    return types.ModelList(listed)


def _biases(logit_bias: dict[str, float] | list[float]) -> tuple[tuple[int, float], ...]:
    if isinstance(logit_bias, list):
        raise invalid("logit_bias", 'must map token ids to biases, as in {"504": -5}')
    if not all(key.isdecimal() and len(key) < 10 for key in logit_bias):
        raise invalid("logit_bias", "must have token ids as keys")
    return tuple({int(key): bias for key, bias in logit_bias.items()}.items())


def _bad_words(context: RequestContext, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens, both at the start of a text and after a space."""
    if not all(word.strip() for word in words):
        raise invalid("bad_words", "cannot hold an empty or blank word")
    spellings = (space + word.lstrip() for word in words for space in ("", " "))
    encoded = (context.tokenizer.encode(text, add_special_tokens=False) for text in spellings)
    return tuple(dict.fromkeys(tuple(ids) for ids in encoded if ids))


def _min_tokens(body: OpenAiRequest) -> int:
    field = "max_completion_tokens" if getattr(body, "max_completion_tokens", 0) else "max_tokens"
    min_tokens, max_tokens = body.min_tokens or 0, getattr(body, field, None)
    if max_tokens is not None and min_tokens > max_tokens:
        raise invalid("min_tokens", f"must be <= `{field}`, {max_tokens}. Given: {min_tokens}")
    return min_tokens
