"""vLLM's options for the prompt: `truncate_prompt_tokens` and `prompt_logprobs`."""

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai.reply_types import PromptLogprob, PromptLogprobs
from tgi_py.front.api.openai.request_types import OpenAiRequest
from tgi_py.protocol.request import LogprobOptions


def max_prompt_tokens(
    context: RequestContext, body: OpenAiRequest, max_tokens: int | None
) -> int | None:
    """How many of the prompt's last tokens to keep, or None for all."""
    if body.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
    if body.truncate_prompt_tokens != -1:
        return body.truncate_prompt_tokens
    info = context.engine.info
    room = info.max_total_tokens - (max_tokens or 0)
    # A `max_tokens` that fills the context alone is cut or refused by the engine.
    return min(room, info.max_input_tokens) if room > 0 else info.max_input_tokens


def with_prompt_logprobs(
    context: RequestContext, body: OpenAiRequest, options: LogprobOptions
) -> LogprobOptions:
    """`options`, and what `prompt_logprobs` needs of the shard."""
    if (top_n := body.prompt_logprobs) is None:
        return options
    if body.stream:
        raise invalid("prompt_logprobs", "cannot be used together with `stream`")
    parameters.check_limit(top_n, "prompt_logprobs", context.settings, "max_top_n_tokens")
    top_n = max(top_n, options.top_n if options.prompt_logprobs else 0)
    return replace(options, prompt_logprobs=True, prompt_top_n=top_n, prompt_ranks=True)


def prompt_logprobs(
    context: RequestContext, body: OpenAiRequest, index: int = 0
) -> PromptLogprobs | None:
    """The reply's `prompt_logprobs` for the sequence at `index`, if they were asked for."""
    if body.prompt_logprobs is None:
        return None
    generation, text_of = context.generations[index], context.tokenizer.token_text
    scored = generation.request.prompt[1:]
    tops = generation.prompt_top or [[] for _ in scored]
    positions: PromptLogprobs = [None]  # nothing predicts the first token
    for token, logprob, rank, top in zip(
        scored, generation.prompt_logprobs, generation.prompt_ranks, tops, strict=True
    ):
        entries = {str(token): PromptLogprob(logprob, rank, text_of(token))}
        for other_rank, (other, score) in enumerate(top[: body.prompt_logprobs], 1):
            entries.setdefault(str(other), PromptLogprob(score, other_rank, text_of(other)))
        positions.append(entries)
    return positions
