"""One API request, on any transport: the sequences that it started, and their timings."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.answer import TokenStream
from tgi_py.front.api.errors import BatchTooLarge
from tgi_py.front.api.limits import NUM_SEEDS
from tgi_py.front.api.request_log import RequestLog
from tgi_py.front.chat.format import Prompt
from tgi_py.front.engine.engine import Engine
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.pooling import Pooled
from tgi_py.front.lora.slots import MergedLora
from tgi_py.protocol.request import LoraRequest, OutputToken, Request
from tgi_py.settings import Settings
from tgi_py.system.offload import offload_if_large
from tgi_py.telemetry import tracing

T = TypeVar("T")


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
        self.num_prompt_characters = 0
        self.generations: list[Generation] = []
        self.first_choices: list[Generation] = []  # one of `generations` for each prompt
        self.pooled: list[Pooled] = []  # what an embedder or a classifier has instead
        self.reply_id: str | None = None
        self.adapter: LoraRequest | None = None  # known even if it then fails to load
        self._request_log = request_log
        self.waits = wait  # the library's calls wait for room in a full engine, and are not refused
        self._arrived_at = time.monotonic()
        self._validation = tracing.start("validate")

    def new_reply_id(self, prefix: str) -> str:
        """Makes the reply's id, which cannot be guessed, and keeps it for the log and the trace."""
        self.reply_id = prefix + secrets.token_hex(12)
        return self.reply_id

    def admit(self) -> None:
        """Takes a place among the concurrent requests. Call it before any work on the request."""
        if not self.waits:
            self.engine.admit(self)

    async def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        is_cut_later: bool = False,
    ) -> list[int]:
        """Tokenises a prompt, and counts its characters for the response headers."""
        self.admit()
        self.num_prompt_characters += len(text)
        max_tokens = None if truncate or is_cut_later else self.engine.info.max_input_tokens
        return await self.engine.text.encode(text, add_special_tokens, truncate, max_tokens)

    async def with_prompt(
        self,
        request: Request,
        text: str,
        field: str,
        *,
        add_special_tokens: bool = True,
        truncate: int | None = None,
    ) -> Request:
        """`request` with a plain prompt, and any images that it has in the form `![](URL)`."""
        if prompt := await self.engine.text.images.find_inline(text, field, add_special_tokens):
            return await self.with_rendered_prompt(request, prompt, truncate)
        ids = await self.encode(text, add_special_tokens=add_special_tokens, truncate=truncate)
        return replace(request, prompt=ids)

    async def with_rendered_prompt(
        self, request: Request, prompt: Prompt, truncate: int | None
    ) -> Request:
        """`request` with the prompt's last `truncate` tokens, and the images in those."""
        self.admit()
        text, limit = self.engine.text, self.engine.info.max_input_tokens
        self.num_prompt_characters += len(prompt.text)
        prompt = await text.images.load(prompt, limit, may_exceed=bool(truncate))
        ids = await text.encode_chat(prompt, None if truncate else limit)
        ids, images = text.images.place(ids, prompt, truncate)
        return replace(request, prompt=ids, images=images)

    async def submit(
        self,
        requests: Sequence[Request],
        num_choices: int,
        grammar_field: str,
        lora: MergedLora | None = None,
    ) -> list[TokenStream]:
        """Submits `num_choices` sequences for each request, or none if one is refused.

        `grammar_field` is the API field that the error names if the grammar does not compile.
        `lora` is their adapter, if it has been looked up.
        """
        check_num_sequences(len(requests) * num_choices, self.settings)
        self._validation.end()
        self.adapter = requests[0].adapter
        choices = [_choice(request, index) for request in requests for index in range(num_choices)]
        self.generations = await self._start(choices, grammar_field, lora)
        self.first_choices = self.generations[::num_choices]
        return [self._token_stream(generation) for generation in self.generations]

    async def pool(self, requests: Sequence[Request]) -> list[Pooled]:
        """Embeds or classifies all of the inputs, or none if one is refused."""
        self._validation.end()
        self.adapter = requests[0].adapter
        self.pooled = await self.engine.pool(requests, self.waits, self)
        return self.pooled

    @property
    def num_prompt_tokens(self) -> int:
        """The tokens of all prompts or inputs. A prompt counts once, whatever its choices."""
        if self.generations:
            return sum(len(generation.request.prompt) for generation in self.first_choices)
        return sum(each.num_tokens for each in self.pooled)

    @property
    def num_generated_tokens(self) -> int:
        return sum(generation.generated for generation in self.generations)

    def close(self, error: BaseException | None = None) -> None:
        """Cancels the sequences that are still running."""
        self._validation.end(error)
        self.engine.leave(self)
        for generation in self.generations:
            generation.cancel()

    @property
    def reply_size(self) -> int:
        """The work of building the whole reply, as `offload` measures it."""
        num_entries = 0
        for generation in self.generations:
            request, options = generation.request, generation.request.logprob_options
            num_entries += generation.generated * (1 + options.top_n)
            if options.prompt_logprobs:
                num_entries += len(request.prompt) * (1 + options.num_prompt_top)
        return num_entries

    async def build_reply(self, build: Callable[[], T]) -> T:
        """Calls `build`, off the event loop if the reply has many tokens or logprobs."""
        return await offload_if_large(build, size=self.reply_size)

    def timings(self) -> Timings:
        """The timings of the sequence that finished last."""
        if self.pooled:
            return self._pooling_timings()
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

    def _pooling_timings(self) -> Timings:
        first, finished_at = self.pooled[0], max(each.finished_at for each in self.pooled)
        total, inference = finished_at - self._arrived_at, finished_at - first.started_at
        return Timings(
            total=total,
            validation=first.queued_at - self._arrived_at,
            queue=first.started_at - first.queued_at,
            inference=inference,
            first_token=total,
            per_token=inference / self.num_prompt_tokens,
        )

    async def _start(
        self, requests: Sequence[Request], grammar_field: str, lora: MergedLora | None
    ) -> list[Generation]:
        try:
            return await self.engine.submit_all(requests, self.waits, self, lora)
        except InvalidRequest as error:
            if error.field != "grammar":
                raise
            message = error.message.replace("`grammar`", f"`{grammar_field}`", 1)
            raise InvalidRequest(message, field=grammar_field) from None

    def _token_stream(self, generation: Generation) -> TokenStream:
        return self._logged(generation, self._request_log) if self._request_log else generation

    async def _logged(
        self, generation: Generation, request_log: RequestLog
    ) -> AsyncIterator[list[OutputToken]]:
        output: list[str] = []
        async for tokens in generation:
            output += (token.delta for token in tokens)
            yield tokens
        prompt = generation.request.prompt
        request_log.add(self.tokenizer.decode(prompt), "".join(output), len(prompt) + len(output))


def _choice(request: Request, index: int) -> Request:
    """The choices of one prompt, for `n` and `best_of`, have consecutive seeds."""
    seed = (request.sampling.seed + index) % NUM_SEEDS
    return replace(request, sampling=replace(request.sampling, seed=seed))


def check_num_sequences(num_sequences: int, settings: Settings) -> None:
    """Refuses a request with more sequences than even an idle server would accept.

    The engine would answer 429, which tells the client to retry something that can never succeed.
    """
    if num_sequences > (limit := settings.max_concurrent_requests):
        raise BatchTooLarge(
            f"A request may make at most {limit} sequences (--max-concurrent-requests), "
            f"counting each prompt's `n` or `best_of`. Given: {num_sequences}"
        )
