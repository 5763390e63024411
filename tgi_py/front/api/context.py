"""One API request, on any transport: the sequences that it started, and their timings."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.answer import Source
from tgi_py.front.api.errors import BatchTooLarge
from tgi_py.front.api.request_log import RequestLog
from tgi_py.front.engine.engine import Engine
from tgi_py.front.engine.generation import Generation
from tgi_py.protocol.request import OutputToken, Request
from tgi_py.settings import Settings
from tgi_py.telemetry import tracing


@dataclass(frozen=True, slots=True)
class Timings:
    """How long each phase of a request took, in seconds."""

    total: float
    validation: float
    queue: float
    inference: float
    first_token: float
    per_token: float


class RequestContext:
    """What a dialect uses to tokenise a request and submit its sequences to the engine."""

    def __init__(
        self, engine: Engine, hub_token: str | None, request_log: RequestLog | None, wait: bool
    ) -> None:
        self.engine = engine
        self.settings = engine.settings
        self.tokenizer = engine.text.tokenizer
        self.hub_token = hub_token  # for a private adapter
        self.characters = 0  # of the prompts
        self.generations: list[Generation] = []
        self._request_log = request_log
        self._wait = wait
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
            return await self.engine.submit_all(requests, wait=self._wait)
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


def check_sequences(count: int, settings: Settings) -> None:
    """What an idle server has no room for must not get 429, which tells a client to try again."""
    if count > (most := settings.max_concurrent_requests):
        raise BatchTooLarge(
            f"A request may make at most {most} sequences (--max-concurrent-requests), "
            f"counting each prompt's `n` or `best_of`. Given: {count}"
        )
