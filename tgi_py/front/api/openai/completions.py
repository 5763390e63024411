"""Completions of plain prompts."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import Source, collect, merge, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import BatchTooLarge, SuffixError, invalid
from tgi_py.front.api.openai import common, types
from tgi_py.front.api.openai.types import Completion, CompletionChoice
from tgi_py.protocol.request import LogprobOptions, OutputToken, TopTokens

Prompt = str | list[int]


async def start(call: RequestContext, body: types.CompletionRequest) -> "CompletionAnswer":
    if body.suffix:
        raise invalid("suffix", "is not supported", SuffixError)
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "must be strictly positive, unless `echo` is set")
    prompts = _prompts(body, call.settings.max_client_batch_size)
    count = common.choice_count(call, body)
    top_n = parameters.at_most(body.logprobs or 0, "logprobs", call.settings, "max_top_n_tokens")
    greedy = call.settings.behaviour.greedy_completions and count == 1
    report = LogprobOptions(top_n=top_n, prompt_logprobs=bool(body.echo), raw_logprobs=True)
    shared = replace(
        common.to_request(call, body, default_temperature=0.0 if greedy else 1.0),
        max_new_tokens=body.max_tokens,
        logprob_options=LogprobOptions() if body.logprobs is None else report,
    )
    requests = []
    for prompt in prompts:
        ids = await call.encode(prompt) if isinstance(prompt, str) else prompt
        requests += parameters.variants(replace(shared, prompt=ids), count)
    return CompletionAnswer(call, body, prompts, await call.submit(requests, "response_format"))


def _prompts(body: types.CompletionRequest, most: int) -> list[Prompt]:
    given = body.prompt
    ids = 0 if isinstance(given, str) else sum(isinstance(item, int) for item in given)
    if 0 < ids < len(given):
        raise invalid("prompt", "must not mix token ids with whole prompts")
    prompts = cast(list[Prompt], [given] if ids or isinstance(given, str) else given)
    if not prompts or not all(prompts):
        raise invalid("prompt", "cannot be empty")
    if len(prompts) > most:
        problem = f"may hold at most {most} prompts (--max-client-batch-size)"
        raise invalid("prompt", f"{problem}. Given: {len(prompts)}", BatchTooLarge)
    return prompts


class CompletionAnswer:
    def __init__(
        self,
        call: RequestContext,
        body: types.CompletionRequest,
        prompts: list[Prompt],
        sources: list[Source],
    ) -> None:
        self._call = call
        self._body = body
        self._head = common.head(call, body, "cmpl")
        self._prompts = prompts
        self._sources = sources
        self._per_prompt = len(sources) // len(prompts)
        self._offsets: dict[int, int] = {}  # how much text each begun choice's tokens have made

    async def whole(self) -> Completion:
        choices = [self._choice(*each) for each in enumerate(await collect(self._sources))]
        return Completion(*self._head, choices, common.usage(self._call, self._per_prompt))

    async def events(self) -> AsyncGenerator[list[Completion], None]:
        if self._body.max_tokens == 0:
            yield [await self.whole()]
            return
        head, running = self._head, len(self._sources)
        plain = not self._body.echo and self._body.logprobs is None
        async with aclosing(merge(self._sources)) as arrivals:
            async for index, tokens in arrivals:
                chunks = []
                for token in tokens:
                    if plain and not token.finish:
                        choice = CompletionChoice(index, token.delta, None, None)
                    else:
                        choice = self._choice(index, [token])
                    chunks.append(Completion(*head, [choice]))
                if tokens[-1].finish and not (running := running - 1):
                    if common.wants_usage_chunk(self._body):
                        chunks.append(Completion(*head, []))
                    # TGI's clients find usage on the last chunk without asking for it.
                    chunks[-1].usage = common.usage(self._call, self._per_prompt)
                yield chunks

    def _choice(self, index: int, tokens: list[OutputToken]) -> CompletionChoice:
        """The next part of a choice. The first part echoes the prompt."""
        echoes = self._body.echo and index not in self._offsets
        self._offsets.setdefault(index, 0)
        prompt = self._prompts[index // self._per_prompt] if echoes else ""
        if not isinstance(prompt, str):
            prompt = self._call.tokenizer.decode(prompt)
        ends = not tokens or tokens[-1].finish
        return CompletionChoice(
            index,
            prompt + text_of(tokens),
            None if self._body.logprobs is None else self._logprobs(index, tokens, bool(echoes)),
            common.finish_reason(self._call.generations[index].finish) if ends else None,
        )

    def _logprobs(
        self, index: int, tokens: list[OutputToken], echoes: bool
    ) -> types.CompletionLogprobs:
        generation, tokenizer = self._call.generations[index], self._call.tokenizer
        scored: list[tuple[int, float | None, TopTokens | None]] = []
        if echoes:
            prompt = generation.request.prompt
            tops = generation.prompt_top or [[] for _ in prompt[1:]]
            scored += zip(prompt, [None, *generation.prompt_logprobs], [None, *tops], strict=True)
        scored += ((token.id, token.logprob, token.top) for token in tokens)

        result = types.CompletionLogprobs([], [], [], [])
        for token_id, logprob, top in scored:
            result.tokens.append(tokenizer.token_text(token_id))
            result.token_logprobs.append(logprob)
            result.text_offset.append(self._offsets[index])
            if token_id not in tokenizer.special_ids:
                self._offsets[index] += _characters_begun(tokenizer.token_bytes(token_id))
            if logprob is None:
                result.top_logprobs.append(None)
                continue
            likeliest: dict[str, float] = {}
            for other, score in [*(top or ()), (token_id, logprob)]:
                likeliest.setdefault(tokenizer.token_text(other), score)
            result.top_logprobs.append(likeliest)
        return result


def _characters_begun(utf8: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
