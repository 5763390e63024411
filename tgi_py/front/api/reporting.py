"""Reports how a request ended: in the metrics, the log and its span."""

import logging

from tgi_py.errors import InvalidRequest, Overloaded, RequestError, TemplateError, Unavailable
from tgi_py.front.api import request_id
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import TooLarge, TooSlow, WrongMediaType
from tgi_py.front.api.limits import MAX_NAME_LENGTH
from tgi_py.front.lora.registry import AdapterError
from tgi_py.protocol.request import FinishReason
from tgi_py.telemetry import tracing

log = logging.getLogger(__name__)

_CHAT_ROUTES = ("chat_completions", "responses", "messages")
# The `err` label of a failure is that of the first entry that matches.
_FAILURES = (
    (TemplateError, "template"),
    ((InvalidRequest, TooLarge, TooSlow, WrongMediaType), "validation"),
    ((Overloaded, Unavailable), "overloaded"),
    (RequestError, "generation"),
    (Exception, "incomplete"),
    (BaseException, "dropped"),  # cancelled, because the caller left
)


def report_failure(
    context: RequestContext, route: str, span: tracing.Span, error: BaseException, log_level: int
) -> None:
    """Counts and logs a request that failed or was cancelled."""
    label = _failure_label(error)
    context.engine.metrics.request_failure.add(label=label)
    field = getattr(error, "field", None)  # not the message, which may quote the caller's text
    fields = {"route": route, "err": label, "at": field, **_identify(context, span)}
    log.log(log_level, "Failure", extra={"fields": fields})


def _identify(context: RequestContext, span: tracing.Span) -> dict[str, str | None]:
    """Puts the request's id, the reply's and the adapter's name in the span, and returns them."""
    adapter = ",".join(context.adapter.ids)[:MAX_NAME_LENGTH] if context.adapter else None
    names = {"request_id": request_id.current(), "adapter": adapter}
    span.set({**names, "gen_ai.response.id": context.reply_id})
    return {**names, "reply_id": context.reply_id}


def _failure_label(error: BaseException) -> str:
    if isinstance(error, AdapterError):
        return error.stage
    return next(label for kind, label in _FAILURES if isinstance(error, kind))


def report_success(context: RequestContext, route: str, span: tracing.Span, log_level: int) -> None:
    """Records a finished request's timings and token counts."""
    timings, metrics = context.timings(), context.engine.metrics
    metrics.request_success.add()
    metrics.request_duration.observe(timings.total)
    metrics.request_validation_duration.observe(timings.validation)
    times = {
        "total_time": round(timings.total, 6),
        "validation_time": round(timings.validation, 6),
        "queue_time": round(timings.queue, 6),
        "inference_time": round(timings.inference, 6),
        "time_per_token": round(timings.per_token, 6),
    }
    generated = context.num_generated_tokens
    counts = {"prompt_tokens": context.num_prompt_tokens, "generated_tokens": generated}
    fields = {"route": route, **counts, **times, **_identify(context, span)}
    log.log(log_level, "Success", extra={"fields": fields})
    if not span.recording:
        return
    span.set(
        {
            **times,
            "gen_ai.operation.name": "embeddings" if route.startswith("embed") else route,
            "gen_ai.provider.name": "tgi-py",
            "gen_ai.request.model": context.engine.info.model_id,
            "gen_ai.response.model": context.engine.info.model_id,
            "gen_ai.usage.input_tokens": context.num_prompt_tokens,
        }
    )
    if not context.generations:
        return
    request = context.generations[0].request
    sampling = request.sampling
    hit_length = [generation.finish is FinishReason.LENGTH for generation in context.generations]
    span.set(
        {
            "seed": str(sampling.seed) if sampling.temperature else None,  # OTLP has no u64
            "gen_ai.operation.name": "chat" if route in _CHAT_ROUTES else "text_completion",
            "gen_ai.request.max_tokens": request.max_new_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.top_k": sampling.top_k or None,
            "gen_ai.request.choice.count": len(context.generations),
            "gen_ai.response.finish_reasons": ["length" if hit else "stop" for hit in hit_length],
            "gen_ai.usage.output_tokens": generated,
        }
    )
