"""`/v1/completions`: maps plain prompts to the engine, and tokens to choices."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import cast

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import TokenStream, collect, merge, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import BatchTooLarge, SuffixError, invalid
from tgi_py.front.api.lengths import length_errors_naming
from tgi_py.front.api.openai import common, prompt_options, structured_outputs
from tgi_py.front.api.openai import reply_types as types
from tgi_py.front.api.openai.reply_types import Completion, CompletionChoice
from tgi_py.front.api.openai.request_types import CompletionRequest
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import LogprobOptions, OutputToken, Request, TopTokens
from tgi_py.system.offload import checkpoint

Prompt = str | list[int]


async def start(context: RequestContext, body: CompletionRequest) -> "CompletionAnswer":
    """Validates a request, and submits one sequence for each choice of each prompt."""
    if body.suffix:
        raise invalid("suffix", "is not supported", SuffixError)
    if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        problem = "must be strictly positive, unless `echo` or `prompt_logprobs` is set"
        raise invalid("max_tokens", problem)
    prompts = _prompts(body, context.settings.max_client_batch_size)
    num_choices = common.num_choices(context, body)
    top_n = parameters.check_limit(
        body.logprobs or 0, "logprobs", context.settings, "max_top_n_tokens"
    )
    greedy = context.settings.behaviour.greedy_completions and num_choices == 1
    logprob_options = LogprobOptions()
    if body.logprobs is not None:
        logprob_options = LogprobOptions(
            top_n=top_n, prompt_logprobs=bool(body.echo), raw_logprobs=True
        )
    shared = replace(
        await common.to_request(context, body, greedy_by_default=greedy),
        max_new_tokens=body.max_tokens,
        logprob_options=prompt_options.with_prompt_logprobs(context, body, logprob_options),
    )
    max_prompt_tokens = prompt_options.max_prompt_tokens(context, body, body.max_tokens)
    add_special_tokens = body.add_special_tokens is not False
    requests = []
    with length_errors_naming(context.engine.info, "prompt", "max_tokens"):
        for index, given in enumerate(prompts):
            request, is_cut = await _with_prompt(
                context, shared, given, add_special_tokens, max_prompt_tokens
            )
            if is_cut:
                prompts[index] = request.prompt  # `echo` then shows what the model saw
            requests.append(request)
        streams = await context.submit(
            requests, num_choices, structured_outputs.grammar_field(body)
        )
    return CompletionAnswer(context, body, prompts, streams)


async def _with_prompt(
    context: RequestContext,
    request: Request,
    given: Prompt,
    add_special_tokens: bool,
    max_tokens: int | None,
) -> tuple[Request, bool]:
    """`request` with one prompt, and whether that may have been truncated."""
    if isinstance(given, str):
        if prompt := await context.engine.text.images.find_inline(
            given, "prompt", add_special_tokens
        ):
            return await context.with_rendered_prompt(request, prompt, max_tokens), bool(max_tokens)
        given = await context.encode(
            given, add_special_tokens=add_special_tokens, is_cut_later=bool(max_tokens)
        )
    ids = context.tokenizer.truncate(given, max_tokens) if max_tokens else given
    return replace(request, prompt=ids), len(ids) < len(given)


def _prompts(body: CompletionRequest, max_prompts: int) -> list[Prompt]:
    """Normalises the four forms of `prompt` to a list of texts or of token id lists."""
    value = body.prompt
    num_ids = 0 if isinstance(value, str) else sum(isinstance(item, int) for item in value)
    if 0 < num_ids < len(value):
        raise invalid("prompt", "must not mix token ids with whole prompts")
    prompts = cast(list[Prompt], [value] if num_ids or isinstance(value, str) else value)
    if not prompts or not all(prompts):
        raise invalid("prompt", "cannot be empty")
    if len(prompts) > max_prompts:
        problem = f"may hold at most {max_prompts} prompts (--max-client-batch-size)"
        raise invalid("prompt", f"{problem}. Given: {len(prompts)}", BatchTooLarge)
    return prompts


class CompletionAnswer:
    """The `Answer` of a text completion. The choices of one prompt have consecutive indices."""

    def __init__(
        self,
        context: RequestContext,
        body: CompletionRequest,
        prompts: list[Prompt],
        streams: list[TokenStream],
    ) -> None:
        self._context = context
        self._body = body
        self._reply_fields = common.reply_fields(context, body, "cmpl")
        self._prompts = prompts
        self._streams = streams
        self._choices_per_prompt = len(streams) // len(prompts)
        self._offsets: dict[int, int] = {}  # each started choice's next `text_offset`

    async def response(self) -> Completion:
        outputs = enumerate(await collect(self._streams))
        choices = await self._context.build_reply(lambda: [self._choice(*each) for each in outputs])
        return Completion(*self._reply_fields, choices, common.usage(self._context))

    async def events(self) -> AsyncGenerator[list[Completion], None]:
        if self._body.max_tokens == 0:
            yield [await self.response()]
            return
        reply_fields, num_running = self._reply_fields, len(self._streams)
        text_only = not self._body.echo and self._body.logprobs is None
        async with aclosing(merge(self._streams)) as batches:
            async for index, tokens in batches:
                chunks = []
                for token in tokens:
                    if text_only and not token.finish:
                        choice = CompletionChoice(index, token.delta, None, None)
                    elif self._body.echo and index not in self._offsets:
                        with_prompt = partial(self._choice, index, [token])
                        choice = await self._context.build_reply(with_prompt)
                    else:
                        choice = self._choice(index, [token])
                    chunks.append(Completion(*reply_fields, [choice]))
                if tokens[-1].finish and not (num_running := num_running - 1):
                    if common.wants_usage_chunk(self._body):
                        chunks.append(Completion(*reply_fields, []))
                    # TGI's clients expect usage on the last chunk, even without `include_usage`.
                    chunks[-1].usage = common.usage(self._context)
                yield chunks

    def _choice(self, index: int, tokens: list[OutputToken]) -> CompletionChoice:
        """The next part of choice `index`. With `echo`, the first part includes the prompt."""
        echoes = self._body.echo and index not in self._offsets
        self._offsets.setdefault(index, 0)
        prompt = self._prompts[index // self._choices_per_prompt] if echoes else ""
        if not isinstance(prompt, str):
            prompt = self._context.tokenizer.decode(prompt)
        is_last = not tokens or tokens[-1].finish
        return CompletionChoice(
            index,
            prompt + text_of(tokens),
            None if self._body.logprobs is None else self._logprobs(index, tokens, bool(echoes)),
            common.finish_reason(self._context.generations[index].finish) if is_last else None,
            prompt_options.prompt_logprobs(self._context, self._body, index),
        )

    def _logprobs(
        self, index: int, tokens: list[OutputToken], echoes: bool
    ) -> types.CompletionLogprobs:
        generation, tokenizer = self._context.generations[index], self._context.tokenizer
        entries: list[tuple[int, float | None, TopTokens | None]] = []
        if echoes:
            prompt = generation.request.prompt
            tops = generation.prompt_top or [[] for _ in prompt[1:]]
            entries += zip(prompt, [None, *generation.prompt_logprobs], [None, *tops], strict=True)
        entries += ((token.id, token.logprob, token.top) for token in tokens)

        result = types.CompletionLogprobs([], [], [], [])
        for token_id, logprob, top in entries:
            checkpoint()
            result.tokens.append(_token_name(tokenizer, token_id))
            result.token_logprobs.append(logprob)
            result.text_offset.append(self._offsets[index])
            if token_id not in tokenizer.special_ids:
                self._offsets[index] += _count_leading_bytes(tokenizer.token_bytes(token_id))
            if logprob is None:
                result.top_logprobs.append(None)
                continue
            top_logprobs: dict[str, float] = {}
            for other, score in dict(
                [*(top or ())[: self._body.logprobs], (token_id, logprob)]
            ).items():
                name = _token_name(tokenizer, other)
                # Two tokens can have one text, such as a space and its byte in SentencePiece.
                is_taken = name in top_logprobs or (name == result.tokens[-1] and other != token_id)
                top_logprobs[f"token_id:{other}" if is_taken else name] = score
            result.top_logprobs.append(top_logprobs)
        return result


def _token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """A token's text, or as OpenAI writes one that is only part of a character."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _count_leading_bytes(utf8: bytes) -> int:
    """How many characters start in these bytes. A token may hold only part of a character."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
