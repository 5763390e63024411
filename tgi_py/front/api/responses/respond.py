"""`/v1/responses`: submits a request, and frames the assistant's turn as a response."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from tgi_py.errors import RequestError
from tgi_py.front.api import parameters, turn, turn_parameters
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.grammars import Format, NamedSchema
from tgi_py.front.api.model_names import reply_model
from tgi_py.front.api.openai.logprobs import chat_logprob
from tgi_py.front.api.openai.reply_types import ChatLogprob
from tgi_py.front.api.responses import reply_types as types
from tgi_py.front.api.responses.conversation import FIELD_NAMES, ResolvedInput, resolve
from tgi_py.front.api.responses.errors import error_details
from tgi_py.front.api.responses.output import OutputBuilder
from tgi_py.front.api.responses.reply_types import StatusEvent
from tgi_py.front.api.responses.request_types import (
    ResponsesReasoning,
    ResponsesRequest,
    TextFormat,
    TextOptions,
)
from tgi_py.front.api.responses.store import ID_PREFIX, ResponseStore
from tgi_py.front.chat.events import CallArguments, CallStart, End, Event, Logprobs, Reasoning, Text
from tgi_py.front.engine.engine import Engine
from tgi_py.protocol.request import LogprobOptions, OutputToken


async def start(
    context: RequestContext, body: ResponsesRequest, store: ResponseStore
) -> "ResponsesAnswer":
    """Validates a request, renders its prompt, and submits it."""
    resolved = resolve(body, store, context.engine.payload_limit)
    request = await turn_parameters.to_request(
        context,
        body,
        max_tokens=body.max_output_tokens,
        output_format=_output_format(body.text.format if body.text else None),
        format_field=FIELD_NAMES.output_format,
    )
    top_n = body.top_logprobs or 0
    parameters.check_limit(top_n, "top_logprobs", context.settings, "max_top_n_tokens")
    if top_n or "message.output_text.logprobs" in (body.include or ()):
        request = replace(request, logprob_options=LogprobOptions(top_n=top_n, raw_logprobs=True))
    turns = await turn.start(context, resolved.conversation, request)
    response = types.Response(
        id=context.new_reply_id(ID_PREFIX),
        created_at=int(time.time()),
        model=reply_model(context, body.model),
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        store=body.store is not False and store.max_bytes > 0,
        max_output_tokens=body.max_output_tokens,
        temperature=request.sampling.temperature,
        top_p=request.sampling.top_p,
        tools=resolved.toolbox.served,
        tool_choice=body.tool_choice or "auto",
        parallel_tool_calls=body.parallel_tool_calls is not False,
        text=body.text if body.text and body.text.format else TextOptions(TextFormat("text")),
        reasoning=body.reasoning or ResponsesReasoning(),
        metadata=body.metadata or {},
    )
    packs_reasoning = "reasoning.encrypted_content" in (body.include or ())
    output = OutputBuilder(response.id, resolved.toolbox.targets, packs_reasoning)
    return ResponsesAnswer(context, turns, response, output, resolved, store)


async def count_tokens(
    engine: Engine, body: ResponsesRequest, store: ResponseStore
) -> types.InputTokenCount:
    conversation = resolve(body, store, engine.payload_limit).conversation
    model = body.adapter_id or body.model
    return types.InputTokenCount(await turn.count_prompt_tokens(engine, conversation, model))


def _output_format(given: TextFormat | None) -> Format | None:
    if given is None or given.type != "json_schema":
        return Format(given.type) if given else None
    if given.schema is None:
        raise invalid("text.format.schema", "is required")
    return Format("json_schema", json_schema=NamedSchema(given.name, given.schema, given.strict))


class ResponsesAnswer:
    """The `Answer` of a request to `/v1/responses`."""

    def __init__(
        self,
        context: RequestContext,
        turns: turn.Turns,
        response: types.Response,
        output: OutputBuilder,
        resolved: ResolvedInput,
        store: ResponseStore,
    ) -> None:
        self._tokenizer = context.tokenizer
        self._turns = turns
        self._response = response  # replaced, never changed: events that are not yet sent hold it
        self._output = output
        self._input_items = resolved.items
        self._store = store
        self._num_sent = 0
        self._unreported: list[OutputToken] = []  # since the last text, if logprobs are wanted
        output.events += (
            StatusEvent("response.created", response),
            StatusEvent("response.in_progress", response),
        )

    async def response(self) -> types.Response:
        async for _ in self.events():
            pass
        return self._response

    async def events(self) -> AsyncGenerator[list[types.ResponseEvent], None]:
        async with aclosing(self._turns.events()) as batches:
            async for _, events in batches:
                for event in events:
                    self._read(event)
                if self._output.events:
                    yield self._take_events()

    def error_events(self, error: RequestError) -> list[types.ResponseEvent]:
        """The events that end a stream whose generation failed."""
        details = replace(error_details(error), code="server_error")
        self._output.close("incomplete")
        failed = replace(self._response, status="failed", output=self._output.items, error=details)
        self._output.events += (
            types.ErrorEvent("error", details.message, details.param, details.code, details),
            StatusEvent("response.failed", failed),
        )
        return self._take_events()

    def _read(self, event: Event) -> None:
        match event:
            case Text():
                logprobs = self._logprobs_of(event.text) if self._unreported else []
                self._output.add_text(event.text, logprobs)
            case Reasoning():
                self._output.add_reasoning(event.text)
            case CallArguments():
                self._output.add_arguments(event.text)
            case CallStart():
                self._output.start_call(event)
            case Logprobs():
                self._unreported.append(event.token)
            case End():
                self._finish(event)

    def _logprobs_of(self, text: str) -> list[ChatLogprob]:
        """Those of the last tokens that spell `text`. Earlier ones were reasoning or markers."""
        tokens, self._unreported = self._unreported, []
        start, num_bytes_left = len(tokens), len(text.encode())
        while start and num_bytes_left > 0:
            start -= 1
            if not tokens[start].special:
                num_bytes_left -= len(self._tokenizer.token_bytes(tokens[start].id))
        return [chat_logprob(self._tokenizer, each) for each in tokens[start:] if not each.special]

    def _finish(self, end: End) -> None:
        is_cut = end.reason == "length"
        self._output.close("incomplete" if is_cut else "completed")
        usage = types.ResponseUsage(
            end.prompt_tokens,
            types.InputTokensDetails(end.cached_tokens),
            end.output_tokens,
            types.OutputTokensDetails(end.reasoning_tokens),
            end.prompt_tokens + end.output_tokens,
        )
        self._response = response = replace(
            self._response,
            status="incomplete" if is_cut else "completed",
            completed_at=None if is_cut else int(time.time()),
            incomplete_details=types.IncompleteDetails("max_output_tokens") if is_cut else None,
            output=self._output.items,
            usage=usage,
        )
        # Stored before the last event is sent, since the client may refer to it at once.
        response.store = response.store and self._store.add(response, self._input_items)
        self._output.events.append(
            StatusEvent("response.incomplete" if is_cut else "response.completed", response)
        )

    def _take_events(self) -> list[types.ResponseEvent]:
        events, self._output.events = self._output.events, []
        for event in events:
            event.sequence_number = self._num_sent
            self._num_sent += 1
        return events
