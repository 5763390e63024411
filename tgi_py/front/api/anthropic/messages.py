"""`/v1/messages`: submits a request, and frames the assistant's turn as Anthropic's message."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from tgi_py.front.api import notices, turn, turn_parameters
from tgi_py.front.api.anthropic import reply_types as types
from tgi_py.front.api.anthropic.conversation import FIELD_NAMES, to_conversation
from tgi_py.front.api.anthropic.request_types import CountTokensRequest, MessagesRequest
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.grammars import Format, NamedSchema
from tgi_py.front.api.history import pack_reasoning
from tgi_py.front.api.model_names import reply_model
from tgi_py.front.api.parameters import check_limit
from tgi_py.front.chat.events import CallArguments, CallStart, End, Event, Reasoning, Text
from tgi_py.front.engine.engine import Engine

_STOP_REASONS: dict[str, types.StopReason] = {
    "stop": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
}


async def start(context: RequestContext, body: MessagesRequest) -> "MessagesAnswer":
    """Validates a request, renders its prompt, and submits it."""
    notices.context_management(body.context_management)
    stops = body.stop_sequences or []
    check_limit(len(stops), "stop_sequences", context.settings, "max_stop_sequences")
    request = await turn_parameters.to_request(
        context,
        body,
        max_tokens=body.max_tokens,
        output_format=_output_format(body),
        format_field=FIELD_NAMES.output_format,
        stop=stops,
    )
    return MessagesAnswer(context, body, await turn.start(context, to_conversation(body), request))


async def count_tokens(engine: Engine, body: CountTokensRequest) -> types.TokenCount:
    model = body.adapter_id or body.model
    return types.TokenCount(await turn.count_prompt_tokens(engine, to_conversation(body), model))


def _output_format(body: MessagesRequest) -> Format | None:
    given = (body.output_config.format if body.output_config else None) or body.output_format
    schema = NamedSchema(schema=given.schema, strict=True) if given else None  # as the API promises
    return Format("json_schema", json_schema=schema) if schema else None


class MessagesAnswer:
    """The `Answer` of a request to `/v1/messages`. Its last block is open until another starts."""

    def __init__(self, context: RequestContext, body: MessagesRequest, turns: turn.Turns) -> None:
        self._turns = turns
        self._generation = context.generations[0]
        self._max_tokens = body.max_tokens
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._message = types.AnthropicMessage(
            id=context.new_reply_id("msg_"),
            model=reply_model(context, body.model),
            content=[],
            usage=_usage(turns.prompt_tokens, 0),
        )
        self._events: list[types.MessageEvent] = []  # not yet sent
        self._index = -1  # of the open block
        self._open: types.Block | None = None
        self._pieces: list[str] = []  # of the open block's text or input

    async def response(self) -> types.AnthropicMessage:
        async for _ in self.events():
            pass
        return self._message

    async def events(self) -> AsyncGenerator[list[types.MessageEvent], None]:
        has_started = False
        async with aclosing(self._turns.events()) as batches:
            async for _, events in batches:
                if not has_started:  # only now is the prefix cache's share of the prompt known
                    has_started = True
                    usage = _usage(self._turns.prompt_tokens, self._generation.cached_tokens)
                    empty = replace(self._message, content=[], usage=usage)
                    self._events.append(types.MessageStart(empty))
                for event in events:
                    self._read(event)
                if self._events:
                    ready, self._events = self._events, []
                    yield ready

    def _read(self, event: Event) -> None:
        match event:
            case Text():
                if not isinstance(self._open, types.TextBlock):
                    self._start_block(types.TextBlock(""))
                self._pieces.append(event.text)
                self._events.append(types.BlockDelta(self._index, types.TextDelta(event.text)))
            case Reasoning():
                if not isinstance(self._open, types.ThinkingBlock):
                    self._start_block(types.ThinkingBlock("", ""))
                self._pieces.append(event.text)
                shown = types.ThinkingDelta("" if self._hides_thinking else event.text)
                self._events.append(types.BlockDelta(self._index, shown))
            case CallArguments():
                self._pieces.append(event.text)
                self._events.append(types.BlockDelta(self._index, types.InputJsonDelta(event.text)))
            case CallStart():
                self._start_block(types.ToolUseBlock(event.id, event.name, Raw(b"{}")))
            case End():
                self._finish(event)

    def _start_block(self, block: types.Block) -> None:
        self._close_block()
        self._open = block
        self._index += 1
        self._events.append(types.BlockStart(self._index, block))

    def _close_block(self) -> None:
        block, text, content = self._open, "".join(self._pieces), self._message.content
        self._open, self._pieces = None, []
        match block:
            case None:
                return
            case types.TextBlock():
                content.append(types.TextBlock(text))
            case types.ThinkingBlock():
                # Never empty, since some clients send back only thinking that has a signature.
                signature = pack_reasoning(text if self._hides_thinking else "")
                content.append(types.ThinkingBlock("" if self._hides_thinking else text, signature))
                self._events.append(types.BlockDelta(self._index, types.SignatureDelta(signature)))
            case types.ToolUseBlock() if _is_json(text):  # a call that was cut short is left out
                content.append(replace(block, input=Raw(text.encode())))
        self._events.append(types.BlockStop(self._index))

    def _finish(self, end: End) -> None:
        self._close_block()
        reason = _STOP_REASONS[end.reason]
        if reason == "max_tokens" and end.output_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        message = self._message
        message.stop_reason, message.stop_sequence = reason, end.stop_sequence
        message.usage = _usage(
            end.prompt_tokens, end.cached_tokens, end.output_tokens, end.reasoning_tokens
        )
        stop = types.StopDetails(reason, end.stop_sequence)
        self._events += (types.MessageDelta(stop, message.usage), types.MessageStop())


def _usage(prompt: int, cached: int, output: int = 0, thinking: int = 0) -> types.AnthropicUsage:
    return types.AnthropicUsage(prompt - cached, cached, output, types.ThinkingTokens(thinking))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
