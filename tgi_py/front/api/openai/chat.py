"""`/v1/chat/completions`: maps a chat to the chat layer, and its events to messages and chunks."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from tgi_py.front.api import parameters, turn
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.openai import common, prompt_options
from tgi_py.front.api.openai import reply_types as types
from tgi_py.front.api.openai.conversation import to_conversation
from tgi_py.front.api.openai.logprobs import chat_logprob
from tgi_py.front.api.openai.reply_types import (
    ChatChunkChoice,
    ChatCompletionChunk,
    Delta,
    Function,
)
from tgi_py.front.api.openai.request_types import ChatRequest
from tgi_py.front.chat.content import joined
from tgi_py.front.chat.events import (
    CallArguments,
    CallStart,
    End,
    Event,
    HeldToken,
    Logprobs,
    Reasoning,
    Text,
)
from tgi_py.protocol.request import FinishReason, LogprobOptions


async def start(context: RequestContext, body: ChatRequest) -> "ChatAnswer":
    """Validates a chat, renders its prompt, and submits one sequence for each choice."""
    request = await common.to_request(context, body)
    num_choices = common.num_choices(context, body)
    top_n = body.top_logprobs or 0
    parameters.check_limit(top_n, "top_logprobs", context.settings, "max_top_n_tokens")
    options = LogprobOptions(top_n=top_n, raw_logprobs=True) if body.logprobs else LogprobOptions()
    max_tokens = body.max_completion_tokens or body.max_tokens
    request = replace(
        request,
        max_new_tokens=max_tokens,
        logprob_options=prompt_options.with_prompt_logprobs(context, body, options),
    )
    conversation = to_conversation(body, context.settings)
    max_prompt_tokens = prompt_options.max_prompt_tokens(context, body, max_tokens)
    turns = await turn.start(context, conversation, request, num_choices, max_prompt_tokens)
    return ChatAnswer(context, body, turns)


class ChatAnswer:
    """The `Answer` of a chat completion."""

    def __init__(self, context: RequestContext, body: ChatRequest, turns: turn.Turns) -> None:
        self._context = context
        self._body = body
        self._turns = turns
        self._reply_fields = common.reply_fields(context, body, "chatcmpl")
        self._shows_reasoning = body.include_reasoning is not False
        self._num_reasoning_tokens = 0
        self._started: set[int] = set()  # the choices that have had a chunk
        self._calling: set[int] = set()  # those that have started a call

    async def response(self) -> types.ChatCompletion:
        turns = await self._turns.collect()
        return await self._context.build_reply(lambda: self._completion(turns))

    def _completion(self, turns: list[turn.FinishedTurn]) -> types.ChatCompletion:
        choices = []
        for index, finished in enumerate(turns):
            said = finished.message
            reasoning = said.reasoning if self._shows_reasoning and said.reasoning else None
            content = joined(said.content) or (None if said.calls else "")
            message = types.OutputMessage("assistant", content, None, reasoning, reasoning)
            calls = [
                types.ToolCall(
                    id=call.id,
                    type="function",
                    function=Function(name=call.name, arguments=call.arguments),
                )
                for call in said.calls
            ]
            if calls and self._body.functions:
                message.function_call = calls[0].function
            elif calls:
                message.tool_calls = calls
            logprobs = self._logprobs(finished.events)
            choices.append(types.ChatChoice(index, message, logprobs, self._finish(finished.end)))
        prompt_logprobs = prompt_options.prompt_logprobs(self._context, self._body)
        return types.ChatCompletion(*self._reply_fields, choices, self._usage(), prompt_logprobs)

    async def events(self) -> AsyncGenerator[list[ChatCompletionChunk], None]:
        reply_fields = self._reply_fields
        async with aclosing(self._turns.events()) as batches:
            async for index, events in batches:
                if choices := self._chunk_choices(index, events):
                    if index not in self._started:
                        self._started.add(index)
                        choices[0].delta.role = "assistant"
                    if len(choices) == 1:
                        yield [ChatCompletionChunk(*reply_fields, choices)]
                        continue
                    yield [ChatCompletionChunk(*reply_fields, [choice]) for choice in choices]
        if common.wants_usage_chunk(self._body):
            yield [ChatCompletionChunk(*reply_fields, [], self._usage())]

    def _chunk_choices(self, index: int, events: list[Event]) -> list[ChatChunkChoice]:
        """One for each delta. A token's logprob goes with its first delta, or else alone."""
        choices: list[ChatChunkChoice] = []
        awaits_delta = False  # the last choice has only a logprob so far
        for event in events:
            if type(event) is Text and not awaits_delta:  # by far the most frequent
                choices.append(ChatChunkChoice(index, Delta(None, event.text), None, None))
            elif isinstance(event, Logprobs):
                choices.append(ChatChunkChoice(index, Delta(), self._logprobs([event]), None))
                awaits_delta = True
            elif isinstance(event, End):
                # The last token's chunk has the finish reason. An end token may have none yet.
                has_chunk = event.flushed_text or event.reason in ("length", "stop_sequence")
                if not (awaits_delta or (choices and has_chunk)):
                    choices.append(ChatChunkChoice(index, Delta(), None, None))
                if choices[-1].delta.content is None and index not in self._calling:
                    choices[-1].delta.content = ""
                choices[-1].finish_reason = self._finish(event)
            elif delta := self._delta(index, event):
                logprobs = choices.pop().logprobs if awaits_delta else None
                choices.append(ChatChunkChoice(index, delta, logprobs, None))
                awaits_delta = False
        return choices

    def _delta(
        self, index: int, event: Text | Reasoning | CallStart | CallArguments | HeldToken
    ) -> Delta | None:
        match event:
            case Text():
                return Delta(None, event.text)
            case Reasoning():
                text = event.text
                return Delta(None, None, None, text, text) if self._shows_reasoning else None
            case CallArguments():
                call = types.ToolCall(index=event.index, function=Function(arguments=event.text))
            case HeldToken():
                return Delta(None, "")
            case CallStart(position, call_id, name):
                self._calling.add(index)
                function = Function(name=name, arguments="")
                call = types.ToolCall(
                    index=position, id=call_id, type="function", function=function
                )
        return (
            Delta(function_call=call.function) if self._body.functions else Delta(tool_calls=[call])
        )

    def _finish(self, end: End) -> types.OpenAiFinishReason:
        """A choice's finish reason. It also counts the choice's reasoning, for `_usage`."""
        self._num_reasoning_tokens += end.reasoning_tokens
        if end.reason == "tool_calls":
            return "function_call" if self._body.functions else "tool_calls"
        return "length" if end.reason == "length" else "stop"

    def _usage(self) -> types.Usage:
        usage = common.usage(self._context)
        usage.completion_tokens_details = types.CompletionTokensDetails(self._num_reasoning_tokens)
        return usage

    def _logprobs(self, events: list[Event]) -> types.ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        tokens = (event.token for event in events if isinstance(event, Logprobs))
        return types.ChatLogprobs(
            [
                chat_logprob(self._context.tokenizer, token)
                for token in tokens
                if not (token.special and token.finish is FinishReason.EOS)
            ]
        )
