"""The entry point of every chat dialect: a `Conversation` goes in, and events come out.

turns = await turn.start(context, conversation, request)
async with aclosing(turns.events()) as batches:   # or: [reply] = await turns.collect()
    async for choice_index, events in batches: ...
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from tgi_py.front.api import parameters
from tgi_py.front.api.answer import TokenStream, merge
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.openai import chat, prompt, tools, types
from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.chat.events import (
    CallArguments,
    CallStart,
    End,
    Event,
    Logprobs,
    Text,
    to_message,
)
from tgi_py.front.engine.engine import Engine
from tgi_py.protocol.request import FinishReason, OutputToken, Request


@dataclass(frozen=True, slots=True)
class FinishedTurn:
    """One choice, read to its end."""

    message: ChatMessage
    end: End
    events: list[Event]


async def start(
    context: RequestContext, conversation: Conversation, request: Request, num_choices: int = 1
) -> "Turns":
    """Validates a conversation, renders its prompt, and submits one sequence for each choice.

    `request` has all but the prompt: sampling, stop strings, `max_new_tokens` and the adapter.
    Its `grammar` is the format of the answer, which binds neither reasoning nor calls. Its
    `raw_logprobs` option asks for `Logprobs` events. Raises `RequestError`.
    """
    body = _to_body(conversation)
    allowed = tools.allowed_tools(body)
    if allowed and allowed.required:
        request = replace(request, grammar=allowed.grammar())
    text = await prompt.render(context.engine, body, allowed)
    request = replace(request, prompt=await context.encode(text, add_special_tokens=False))
    requests = parameters.with_distinct_seeds(request, num_choices)
    field = "tools" if allowed else conversation.field_names.output_format
    answer = chat.ChatAnswer(context, body, await context.submit(requests, field), allowed)
    return Turns(context, answer._streams, answer._parsers)


async def count_prompt_tokens(engine: Engine, conversation: Conversation) -> int:
    """The length of the prompt that `start` would submit. Raises `RequestError`."""
    body = _to_body(conversation)
    text = await prompt.render(engine, body, tools.allowed_tools(body))
    return len(await engine.text.encode(text, add_special_tokens=False))


class Turns:
    """The assistant's pending turn, for each choice. Call one of its two methods."""

    def __init__(
        self,
        context: RequestContext,
        streams: list[TokenStream],
        parsers: dict[int, tools.ToolCallParser],
    ) -> None:
        self._context = context
        self._streams = streams
        self._parsers = parsers
        self.prompt_tokens = len(context.generations[0].request.prompt)

    async def events(self) -> AsyncGenerator[tuple[int, list[Event]], None]:
        """Yields a choice's index with all its events that are ready. Close it if you leave."""
        async with aclosing(merge(self._streams)) as batches:
            async for index, tokens in batches:
                if events := [event for token in tokens for event in self._read(index, token)]:
                    yield index, events

    async def collect(self) -> list[FinishedTurn]:
        """Waits for every choice to end."""
        collected: list[list[Event]] = [[] for _ in self._streams]
        async with aclosing(self.events()) as batches:
            async for index, events in batches:
                collected[index] += events
        return [
            FinishedTurn(to_message(events), end, events)
            for events in collected
            if isinstance(end := events[-1], End)
        ]

    def _read(self, index: int, token: OutputToken) -> list[Event]:
        generation = self._context.generations[index]
        events: list[Event] = []
        if generation.request.logprob_options.raw_logprobs:
            events.append(Logprobs(token))
        if index in self._parsers:
            for call in self._parsers[index].feed(token.delta):
                if call.id:
                    events.append(CallStart(call.index or 0, call.id, call.function.name or ""))
                events.append(CallArguments(call.index or 0, call.function.arguments))
        elif token.delta:
            events.append(Text(token.delta))
        if token.finish:
            end = End(
                "length", self.prompt_tokens, generation.cached_tokens, generation.generated, 0
            )
            if token.finish is FinishReason.EOS:
                end.reason = "tool_calls" if index in self._parsers else "stop"
            elif token.finish is FinishReason.STOP:
                end.reason = "stop_sequence"
            events.append(end)
        return events


def _to_body(conversation: Conversation) -> types.ChatRequest:
    allowed = conversation.allowed_tools
    return types.ChatRequest(
        messages=[
            types.Message(
                m.role,
                m.content if isinstance(m.content, str) else "\n".join(m.content),
                m.name,
                [
                    types.PastToolCall(types.PastFunction(c.name, c.arguments), c.id)
                    for c in m.calls
                ],
                m.call_id,
            )
            for m in conversation.messages
        ],
        tools=[
            types.Tool(types.FunctionDefinition(tool.name, tool.description, tool.parameters))
            for tool in conversation.tools
            if allowed is None or tool.name in allowed
        ],
        tool_choice=conversation.tool_choice,
        tool_prompt=conversation.tool_prompt,
        parallel_tool_calls=conversation.parallel_calls,
    )
