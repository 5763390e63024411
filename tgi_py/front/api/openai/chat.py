"""`/v1/chat/completions`: maps a chat to the engine, and tokens to messages and tool calls."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import TokenStream, collect, merge, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai import common, prompt, tools, types
from tgi_py.front.api.openai.types import ChatChunkChoice, ChatCompletionChunk, Delta
from tgi_py.protocol.request import FinishReason, LogprobOptions, OutputToken


async def start(context: RequestContext, body: types.ChatRequest) -> "ChatAnswer":
    """Validates a chat, renders its prompt, and submits one sequence for each choice."""
    request = common.to_request(context, body, default_temperature=1.0)
    num_choices = common.num_choices(context, body)
    top_n = body.top_logprobs or 0
    parameters.check_limit(top_n, "top_logprobs", context.settings, "max_top_n_tokens")
    allowed = tools.allowed_tools(body)
    # Checked up front: with `auto`, the grammar is first needed when the stream has begun.
    if allowed and context.settings.disable_grammar_support:
        raise invalid("tools", "cannot be used: the server has --disable-grammar-support")
    if allowed and allowed.required:
        request = replace(request, grammar=allowed.grammar())
    text = await prompt.render(context.engine, body, allowed)
    logprob_options = LogprobOptions(top_n=top_n, raw_logprobs=True)
    request = replace(
        request,
        prompt=await context.encode(text, add_special_tokens=False),
        max_new_tokens=body.max_completion_tokens or body.max_tokens,
        logprob_options=logprob_options if body.logprobs else LogprobOptions(),
    )
    requests = parameters.with_distinct_seeds(request, num_choices)
    streams = await context.submit(requests, "tools" if allowed else "response_format")
    return ChatAnswer(context, body, streams, allowed)


class ChatAnswer:
    """The `Answer` of a chat completion."""

    def __init__(
        self,
        context: RequestContext,
        body: types.ChatRequest,
        streams: list[TokenStream],
        allowed: tools.AllowedTools | None,
    ) -> None:
        self._context = context
        self._body = body
        self._reply_fields = common.reply_fields(context, body, "chatcmpl")
        self._streams = streams
        self._parsers: dict[int, tools.ToolCallParser] = {}  # of the choices that are tool calls
        if allowed and allowed.required:
            self._parsers = {index: tools.ToolCallParser() for index in range(len(streams))}
        elif allowed:
            self._streams = [
                self._detect_tool_call(*choice, allowed) for choice in enumerate(streams)
            ]

    async def response(self) -> types.ChatCompletion:
        choices = []
        for index, tokens in enumerate(await collect(self._streams)):
            message = types.OutputMessage("assistant", text_of(tokens))
            if index in self._parsers:
                calls = tools.parse_tool_calls(text_of(tokens))
                message = types.OutputMessage("assistant", None, calls or None)
            reason = self._finish_reason(index, tokens[-1])
            choices.append(types.ChatChoice(index, message, self._logprobs(tokens), reason))
        return types.ChatCompletion(*self._reply_fields, choices, self._usage())

    async def events(self) -> AsyncGenerator[list[ChatCompletionChunk], None]:
        reply_fields, parsers, logprobs = self._reply_fields, self._parsers, self._body.logprobs
        started: set[int] = set()
        async with aclosing(merge(self._streams)) as batches:
            async for index, tokens in batches:
                chunks = []
                for token in tokens:
                    if index in parsers:
                        delta = Delta(tool_calls=parsers[index].feed(token.delta) or None)
                    else:
                        delta = Delta(None, token.delta)
                    if index not in started:
                        started.add(index)
                        delta.role = "assistant"
                    token_logprobs = self._logprobs([token]) if logprobs else None
                    reason = self._finish_reason(index, token) if token.finish else None
                    choice = ChatChunkChoice(index, delta, token_logprobs, reason)
                    chunks.append(ChatCompletionChunk(*reply_fields, [choice]))
                yield chunks
        if common.wants_usage_chunk(self._body):
            yield [ChatCompletionChunk(*reply_fields, [], self._usage())]

    async def _detect_tool_call(
        self, index: int, stream: TokenStream, allowed: tools.AllowedTools
    ) -> AsyncIterator[list[OutputToken]]:
        """Implements `tool_choice: auto` for one choice.

        The model starts unconstrained, and its tokens are buffered until it is clear whether they
        open a tool call, in whatever format it was trained on. If they do, the sequence restarts
        under the tool grammar, and prefix caching saves a second prefill.
        """
        buffered: list[OutputToken] = []
        is_call = None
        batches = aiter(stream)
        while is_call is None and (tokens := await anext(batches, None)):
            buffered += tokens
            is_call = allowed.is_call("".join(token.text for token in buffered))
        if is_call:
            request = replace(self._context.generations[index].request, grammar=allowed.grammar())
            self._parsers[index] = tools.ToolCallParser()
            batches = aiter(await self._context.replace(index, request, "tools"))
        else:
            yield buffered
        async for tokens in batches:
            yield tokens

    def _finish_reason(self, index: int, last: OutputToken) -> types.OpenAiFinishReason:
        called = index in self._parsers and last.finish is FinishReason.EOS
        return "tool_calls" if called else common.finish_reason(last.finish)

    def _usage(self) -> types.Usage:
        return common.usage(self._context, len(self._streams))

    def _logprobs(self, tokens: list[OutputToken]) -> types.ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = [
            types.ChatLogprob(
                *self._logprob_fields(token.id, token.logprob),
                [types.TopLogprob(*self._logprob_fields(*other)) for other in token.top or ()],
            )
            for token in tokens
            if not (token.special and token.finish is FinishReason.EOS)
        ]
        return types.ChatLogprobs(content)

    def _logprob_fields(self, token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        tokenizer = self._context.tokenizer
        return tokenizer.token_text(token_id), logprob, list(tokenizer.token_bytes(token_id))
