"""One request in the engine, and the stream of its tokens."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from tgi_py.errors import RequestError
from tgi_py.front.scheduler.sequence import Sequence
from tgi_py.front.text.detokenizer import Detokenizer
from tgi_py.protocol.request import FinishReason, OutputToken, Request, TopTokens
from tgi_py.protocol.step import RowResult
from tgi_py.telemetry import tracing

MAX_UNREAD_TOKENS = 4096  # bounds the memory that a client who stops reading can take


class Cancelled(RequestError):
    """The error that a generation ends with when its caller cancels it."""


class Generation:
    """One request in the engine, read as an async iterator of its tokens.

    Each item is a list, never empty, of all the tokens since the last. If the request fails,
    iteration raises `RequestError` after the tokens that came before. Leaving a `with` block
    cancels the request. Times are `time.monotonic()`.
    """

    def __init__(
        self,
        request: Request,
        max_new_tokens: int,
        eos_token_ids: tuple[int, ...],
        detokenizer: Detokenizer,
        on_end: Callable[["Generation"], None],
    ) -> None:
        self.request = request
        self.max_new_tokens = max_new_tokens
        self.sequence = Sequence(self, request, len(request.prompt) + max_new_tokens, eos_token_ids)
        self.generated = 0
        self.cached_tokens = 0
        self.accepted_drafts = 0
        self.finish: FinishReason | None = None
        self.error: RequestError | None = None
        self.ended = False
        self.queued_at = time.monotonic()
        self.started_at = self.first_token_at = self.last_token_at = self.finished_at = 0.0

        self._detokenizer = detokenizer
        self._on_end = on_end
        self._unread: list[OutputToken] = []
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._parent_span = tracing.current()
        self._infer_span = tracing.NO_SPAN
        self._phase_span = tracing.start("queued")

    @property
    def prompt_logprobs(self) -> list[float]:
        """One for each prompt token but the first. Complete by the first token, or the end."""
        return self.sequence.prompt_logprobs

    @property
    def prompt_top(self) -> list[TopTokens]:
        """The likeliest tokens at each position of `prompt_logprobs`, if they were asked for."""
        return self.sequence.prompt_top

    @property
    def prompt_ranks(self) -> list[int]:
        """The rank of each token of `prompt_logprobs`, if they were asked for."""
        return self.sequence.prompt_ranks

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._detokenizer.stop_matcher.matched

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[OutputToken]:
        while not self._unread:
            if self.ended:
                raise self.error or StopAsyncIteration
            self._waiter = self._loop.create_future()
            await self._waiter
        tokens, self._unread = self._unread, []
        return tokens

    async def collect(self) -> list[OutputToken]:
        """Waits for the end, and returns all the unread tokens."""
        return [token async for tokens in self for token in tokens]

    def cancel(self) -> None:
        if not self.ended:
            self.end(Cancelled("the request was cancelled"))

    def stop_after(self, num_tokens: int) -> None:
        """Ends it at a stop string that the reader has found. Later tokens do not count."""
        self.generated, self.finish = num_tokens, FinishReason.STOP
        if not self.ended:
            self.end()
        self.error = None
        self._unread.clear()

    # Only the engine calls the methods below.

    def mark_admitted(self, num_cached_tokens: int, now: float) -> str:
        """Records the first admission, and returns the traceparent for the shard's span."""
        if not self.started_at:
            self.started_at = now
            self.cached_tokens = num_cached_tokens
            self._phase_span.end()
            self._infer_span = tracing.start("infer", parent=self._parent_span)
            self._phase_span = tracing.start(
                "prefill", {"cached_tokens": num_cached_tokens}, parent=self._infer_span
            )
        return self._infer_span.traceparent

    def deliver(self, row: RowResult, now: float) -> None:
        """Detokenizes a row's tokens and wakes the reader. It runs for every row: keep it lean."""
        if not self.first_token_at:
            self.first_token_at = now
            self._phase_span.end()
            self._phase_span = tracing.start("decode", parent=self._infer_span)
        self.last_token_at = now
        unread, push, last = self._unread, self._detokenizer.push, len(row.tokens) - 1
        finish = row.finish
        self.accepted_drafts += row.accepted_drafts
        for index, id in enumerate(row.tokens):
            top = row.top[index] if row.top else None
            token = push(id, row.logprobs[index], finish if index == last else None, top)
            unread.append(token)
            self.generated += 1
            if token.finish:  # the row's tokens after a stop string are dropped
                finish = token.finish
                break
        if row.error and finish is not FinishReason.STOP:
            self.end(RequestError(row.error))
        elif finish:
            self.finish = finish
            self.end()
        elif len(unread) > MAX_UNREAD_TOKENS:
            self.end(RequestError(f"the client left over {MAX_UNREAD_TOKENS} tokens unread"))
        else:
            self._wake()

    def end(self, error: RequestError | None = None) -> None:
        """Ends the stream, with `error` if it failed, and tells the engine. Call it only once."""
        self.ended = True
        self.error = error
        self.finished_at = time.monotonic()
        self.started_at = self.started_at or self.finished_at
        self.first_token_at = self.first_token_at or self.finished_at
        self._phase_span.end(error)
        self._infer_span.set({"generated_tokens": self.generated})
        self._infer_span.end(error)
        self._on_end(self)
        # Breaks the reference cycle, so a long prompt is freed without waiting for the collector.
        del self.sequence.owner
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
