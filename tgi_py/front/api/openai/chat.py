"""Chat completions."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import Source, collect, merge, text_of
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.openai import common, prompt, tools, types
from tgi_py.front.api.openai.types import ChatChunkChoice, ChatCompletionChunk, Delta
from tgi_py.protocol.request import FinishReason, LogprobOptions, OutputToken


async def start(call: RequestContext, body: types.ChatRequest) -> "ChatAnswer":
    request = common.to_request(call, body, default_temperature=1.0)
    count = common.choice_count(call, body)
    top_n = body.top_logprobs or 0
    parameters.at_most(top_n, "top_logprobs", call.settings, "max_top_n_tokens")
    toolbox = tools.toolbox(body)
    if toolbox and call.settings.disable_grammar_support:  # under `auto`, a call would fail midway
        raise invalid("tools", "cannot be used: the server has --disable-grammar-support")
    if toolbox and toolbox.required:
        request = replace(request, grammar=toolbox.grammar())
    text = await prompt.render(call.engine, body, toolbox)
    request = replace(
        request,
        prompt=await call.encode(text, add_special_tokens=False),
        max_new_tokens=body.max_completion_tokens or body.max_tokens,
        logprob_options=LogprobOptions(top_n=top_n, raw_logprobs=True)
        if body.logprobs
        else LogprobOptions(),
    )
    requests = parameters.variants(request, count)
    sources = await call.submit(requests, "tools" if toolbox else "response_format")
    return ChatAnswer(call, body, sources, toolbox)


class ChatAnswer:
    def __init__(
        self,
        call: RequestContext,
        body: types.ChatRequest,
        sources: list[Source],
        toolbox: tools.Toolbox | None,
    ) -> None:
        self._call = call
        self._body = body
        self._head = common.head(call, body, "chatcmpl")
        self._sources = sources
        self._readers: dict[int, tools.CallReader] = {}  # of the choices that are tool calls
        if toolbox and toolbox.required:
            self._readers = {index: tools.CallReader() for index in range(len(sources))}
        elif toolbox:
            self._sources = [self._free(*choice, toolbox) for choice in enumerate(sources)]

    async def whole(self) -> types.ChatCompletion:
        choices = []
        for index, tokens in enumerate(await collect(self._sources)):
            message = types.OutputMessage("assistant", text_of(tokens))
            if index in self._readers:
                calls = tools.whole_calls(text_of(tokens))
                message = types.OutputMessage("assistant", None, calls or None)
            reason = self._reason(index, tokens[-1])
            choices.append(types.ChatChoice(index, message, self._logprobs(tokens), reason))
        return types.ChatCompletion(*self._head, choices, self._usage())

    async def events(self) -> AsyncGenerator[list[ChatCompletionChunk], None]:
        head, readers, logprobs = self._head, self._readers, self._body.logprobs
        begun: set[int] = set()
        async with aclosing(merge(self._sources)) as arrivals:
            async for index, tokens in arrivals:
                chunks = []
                for token in tokens:
                    if index in readers:
                        delta = Delta(tool_calls=readers[index].feed(token.delta) or None)
                    else:
                        delta = Delta(None, token.delta)
                    if index not in begun:
                        begun.add(index)
                        delta.role = "assistant"
                    scores = self._logprobs([token]) if logprobs else None
                    reason = self._reason(index, token) if token.finish else None
                    choice = ChatChunkChoice(index, delta, scores, reason)
                    chunks.append(ChatCompletionChunk(*head, [choice]))
                yield chunks
        if common.wants_usage_chunk(self._body):
            yield [ChatCompletionChunk(*head, [], self._usage())]

    async def _free(
        self, index: int, source: Source, toolbox: tools.Toolbox
    ) -> AsyncIterator[list[OutputToken]]:
        """`tool_choice: auto`. The model begins unconstrained, and so decides in its own notation.

        If it begins a call, the choice starts again under the grammar, on the cached prompt.
        """
        held: list[OutputToken] = []
        is_call = None
        batches = aiter(source)
        while is_call is None and (tokens := await anext(batches, None)):
            held += tokens
            is_call = toolbox.is_call("".join(token.text for token in held))
        if is_call:
            request = replace(self._call.generations[index].request, grammar=toolbox.grammar())
            self._readers[index] = tools.CallReader()
            batches = aiter(await self._call.replace(index, request, "tools"))
        else:
            yield held
        async for tokens in batches:
            yield tokens

    def _reason(self, index: int, last: OutputToken) -> types.OpenAiFinishReason:
        called = index in self._readers and last.finish is FinishReason.EOS
        return "tool_calls" if called else common.finish_reason(last.finish)

    def _usage(self) -> types.Usage:
        return common.usage(self._call, len(self._sources))

    def _logprobs(self, tokens: list[OutputToken]) -> types.ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = [
            types.ChatLogprob(
                *self._spelt(token.id, token.logprob),
                [types.TopLogprob(*self._spelt(*other)) for other in token.top or ()],
            )
            for token in tokens
            if not (token.special and token.finish is FinishReason.EOS)
        ]
        return types.ChatLogprobs(content)

    def _spelt(self, token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        tokenizer = self._call.tokenizer
        return tokenizer.token_text(token_id), logprob, list(tokenizer.token_bytes(token_id))
