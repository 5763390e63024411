"""One call's life, on any transport: its span, its metrics and the sequences that it started."""

import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tgi_py.errors import InvalidRequest, Overloaded, RequestError, TemplateError, Unavailable
from tgi_py.front.api.answer import Source
from tgi_py.front.api.errors import BatchTooLarge, TooLarge, TooSlow, WrongMediaType, for_caller
from tgi_py.front.api.request_log import RequestLog
from tgi_py.front.engine.engine import Engine
from tgi_py.front.engine.generation import Generation
from tgi_py.front.lora.registry import AdapterError
from tgi_py.protocol.request import FinishReason, OutputToken, Request
from tgi_py.settings import Settings
from tgi_py.telemetry import tracing

log = logging.getLogger(__name__)

_FAILURES = (
    (TemplateError, "template"),
    ((InvalidRequest, TooLarge, TooSlow, WrongMediaType), "validation"),
    ((Overloaded, Unavailable), "overloaded"),
    (RequestError, "generation"),
    (Exception, "incomplete"),
    (BaseException, "dropped"),  # cancelled, because the caller left
)


@dataclass(frozen=True, slots=True)
class Timings:
    """In seconds."""

    total: float
    validation: float
    queue: float
    inference: float
    first_token: float
    per_token: float


class RequestContext:
    def __init__(
        self, engine: Engine, hub_token: str | None, request_log: RequestLog | None
    ) -> None:
        self.engine = engine
        self.settings = engine.settings
        self.tokenizer = engine.text.tokenizer
        self.hub_token = hub_token  # for a private adapter
        self.characters = 0  # of the prompts
        self.generations: list[Generation] = []
        self._request_log = request_log
        self._arrived_at = time.monotonic()
        self._validation = tracing.start("validate")

    async def encode(
        self, text: str, *, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        self.characters += len(text)
        return await self.engine.text.encode(
            text, add_special_tokens=add_special_tokens, truncate=truncate
        )

    async def submit(self, requests: Sequence[Request], grammar_field: str) -> list[Source]:
        """Starts all of them or none. A bad grammar is blamed on `grammar_field`."""
        check_sequences(len(requests), self.settings)
        self._validation.end()
        started = await self._start(requests, grammar_field)
        self.generations += started
        return [self._source(generation) for generation in started]

    async def replace(self, index: int, request: Request, grammar_field: str) -> Source:
        """Gives up a sequence, and starts another in its place."""
        self.generations[index].cancel()
        [self.generations[index]] = await self._start([request], grammar_field)
        return self._source(self.generations[index])

    def close(self, error: BaseException | None = None) -> None:
        self._validation.end(error)
        for generation in self.generations:
            generation.cancel()

    def timings(self) -> Timings:
        """Of the sequence that ended last."""
        last = max(self.generations, key=lambda generation: generation.finished_at)
        inference = last.finished_at - last.started_at
        return Timings(
            total=last.finished_at - self._arrived_at,
            validation=last.queued_at - self._arrived_at,
            queue=last.started_at - last.queued_at,
            inference=inference,
            first_token=last.first_token_at - self._arrived_at,
            per_token=inference / max(last.generated, 1),
        )

    async def _start(self, requests: Sequence[Request], grammar_field: str) -> list[Generation]:
        try:
            return await self.engine.submit_all(requests)
        except InvalidRequest as error:
            if error.field != "grammar":
                raise
            message = error.message.replace("`grammar`", f"`{grammar_field}`", 1)
            raise InvalidRequest(message, field=grammar_field) from None

    def _source(self, generation: Generation) -> Source:
        return self._logged(generation, self._request_log) if self._request_log else generation

    async def _logged(
        self, generation: Generation, to: RequestLog
    ) -> AsyncIterator[list[OutputToken]]:
        output: list[str] = []
        async for tokens in generation:
            output += (token.delta for token in tokens)
            yield tokens
        prompt = generation.request.prompt
        to.add(self.tokenizer.decode(prompt), "".join(output), len(prompt) + len(output))


@dataclass(frozen=True, slots=True)
class RequestHandler:
    """Opens calls for every transport."""

    engine: Engine
    request_log: RequestLog | None

    @contextmanager
    def open(self, name: str, traceparent: str, hub_token: str | None) -> Iterator[RequestContext]:
        """Whatever ends the block also stops the call's sequences."""
        metrics = self.engine.metrics
        metrics.request_count.add()
        with tracing.span(name, parent=traceparent, server=True) as span:
            call = RequestContext(self.engine, hub_token, self.request_log)
            try:
                self.engine.check_room()
                yield call
            except BaseException as error:
                call.close(error)
                reason = _reason(error)
                metrics.request_failure.add(label=reason)
                field = getattr(error, "field", None)  # the message may quote the caller's text
                log.info("Failure", extra={"fields": {"route": name, "err": reason, "at": field}})
                if reason == "incomplete" and isinstance(error, Exception):
                    raise for_caller(error) from None
                raise
            call.close()
            _record_success(call, name, span)


def check_sequences(count: int, settings: Settings) -> None:
    """What an idle server has no room for must not get 429, which tells a client to try again."""
    if count > (most := settings.max_concurrent_requests):
        raise BatchTooLarge(
            f"A request may make at most {most} sequences (--max-concurrent-requests), "
            f"counting each prompt's `n` or `best_of`. Given: {count}"
        )


def _reason(error: BaseException) -> str:
    if isinstance(error, AdapterError):
        return error.stage
    return next(label for kind, label in _FAILURES if isinstance(error, kind))


def _record_success(call: RequestContext, name: str, span: tracing.Span) -> None:
    timings, metrics = call.timings(), call.engine.metrics
    metrics.request_success.add()
    metrics.request_duration.observe(timings.total)
    metrics.request_validation_duration.observe(timings.validation)
    request = call.generations[0].request
    times = {
        "total_time": round(timings.total, 6),
        "validation_time": round(timings.validation, 6),
        "queue_time": round(timings.queue, 6),
        "inference_time": round(timings.inference, 6),
        "time_per_token": round(timings.per_token, 6),
    }
    generated = sum(generation.generated for generation in call.generations)
    counts = {"prompt_tokens": len(request.prompt), "generated_tokens": generated}
    log.info("Success", extra={"fields": {"route": name, **counts, **times}})
    if not span.recording:
        return
    sampling = request.sampling
    lengths = [generation.finish is FinishReason.LENGTH for generation in call.generations]
    span.set(
        {
            **times,
            "seed": str(sampling.seed) if sampling.temperature else None,  # OTLP has no u64
            "gen_ai.operation.name": "chat" if name == "chat_completions" else "text_completion",
            "gen_ai.provider.name": "tgi-py",
            "gen_ai.request.model": call.engine.info.model_id,
            "gen_ai.request.max_tokens": request.max_new_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.top_k": sampling.top_k or None,
            "gen_ai.request.choice.count": len(call.generations),
            "gen_ai.response.model": call.engine.info.model_id,
            "gen_ai.response.finish_reasons": ["length" if cut else "stop" for cut in lengths],
            "gen_ai.usage.input_tokens": len(request.prompt),
            "gen_ai.usage.output_tokens": generated,
        }
    )
