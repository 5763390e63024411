"""The entry point of every chat dialect: a `Conversation` goes in, and events come out."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.answer import TokenStream, merge
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import ToolError, invalid
from tgi_py.front.api.grammars import check_size
from tgi_py.front.api.lengths import length_errors_naming
from tgi_py.front.api.turn_reader import ParsingTurnReader, TurnReader
from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.chat.events import End, Event, to_message
from tgi_py.front.chat.format import ChatFormat, PreparedTurn, Prompt, callable_tools
from tgi_py.front.chat.images import images_in
from tgi_py.front.chat.parser import TurnParser
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.engine.engine import Engine
from tgi_py.protocol.request import LoraRequest, Request
from tgi_py.system.offload import offload


@dataclass(frozen=True, slots=True)
class FinishedTurn:
    """One choice, read to its end."""

    message: ChatMessage
    end: End
    events: list[Event]


async def start(
    context: RequestContext,
    conversation: Conversation,
    request: Request,
    num_choices: int = 1,
    max_prompt_tokens: int | None = None,
) -> "Turns":
    """Validates a conversation, renders its prompt, and submits one sequence for each choice.

    `request` has all but the prompt: sampling, stop strings, `max_new_tokens` and the adapter.
    Its `grammar` is the format of the answer, which binds neither reasoning nor calls. Its
    `raw_logprobs` option asks for `Logprobs` events. Raises `RequestError`.
    """
    engine, names = context.engine, conversation.field_names
    context.admit()
    _check_tools(conversation)
    conversation = engine.text.images.admit(conversation)
    context.adapter = request.adapter
    lora = await engine.adapters.find(request.adapter)  # once: the template must be that version's
    template = await engine.adapters.chat_template(request.adapter, lora)

    def prepare() -> tuple[Prompt, PreparedTurn]:
        chat_format = _format_for(engine, conversation, template)
        prompt = chat_format.render(conversation)
        return prompt, chat_format.prepare(conversation, prompt, request.grammar)

    # Always on a thread: a template can be slow on any input.
    prompt, turn = await offload(prepare, size=None)
    plan = turn.plan
    if context.settings.disable_grammar_support and (
        plan.tools or (turn.grammar and not plan.answer)
    ):
        subject = "`tools`" if plan.tools else "A limit on this model's reasoning"
        raise InvalidRequest(
            f"{subject} cannot be used: the server has --disable-grammar-support",
            field="tools" if plan.tools else None,
        )
    with length_errors_naming(engine.info, names.messages, names.max_tokens):
        request = await context.with_rendered_prompt(request, prompt, max_prompt_tokens)
    # Reasoning that stayed in the text would break its format, and wrapped text is unreadable.
    is_parsed = plan.needs_parser and bool(
        conversation.reasoning.set_apart or turn.grammar or plan.notation.wraps_text
    )
    submitted = replace(
        request,
        grammar=turn.grammar,
        stop=() if is_parsed else request.stop,
        stop_token_ids=request.stop_token_ids + _own_end_token(context, template, request),
    )
    with length_errors_naming(engine.info, names.messages, names.max_tokens):
        streams = await context.submit(
            [submitted], num_choices, "tools" if plan.tools else names.output_format, lora
        )
    readers = [
        ParsingTurnReader(generation, TurnParser(turn.patterns), request.stop)
        if is_parsed
        else TurnReader(generation)
        for generation in context.generations
    ]
    return Turns(streams, readers, len(submitted.prompt))


async def render(engine: Engine, conversation: Conversation, model: str | None) -> Prompt:
    """The prompt that `start` would submit. Raises `RequestError`.

    It downloads no adapter, so `model` counts only if the operator has named it.
    """
    _check_tools(conversation)
    conversation = engine.text.images.admit(conversation)
    adapter = LoraRequest(ids=(model,)) if model and model in engine.adapters.names() else None
    template = await engine.adapters.chat_template(adapter)
    prompt = await offload(
        lambda: _format_for(engine, conversation, template).render(conversation), size=None
    )
    return await engine.text.images.load(prompt)


async def count_prompt_tokens(engine: Engine, conversation: Conversation, model: str | None) -> int:
    return len(await engine.text.encode_chat(await render(engine, conversation, model)))


class Turns:
    """The assistant's pending turn, for each choice. Call one of its two methods."""

    def __init__(
        self, streams: Sequence[TokenStream], readers: Sequence[TurnReader], prompt_tokens: int
    ) -> None:
        self._streams = streams
        self._readers = readers
        self.prompt_tokens = prompt_tokens

    async def events(self) -> AsyncGenerator[tuple[int, list[Event]], None]:
        """Yields a choice's index with all its events that are ready. Close it if you leave."""
        readers, ended = self._readers, set()
        if len(readers) == 1:  # without `merge`, each token passes through one generator less
            read = readers[0].read
            async for tokens in self._streams[0]:
                if events := read(tokens):
                    yield 0, events
            return
        async with aclosing(merge(self._streams)) as batches:
            async for index, tokens in batches:
                if index not in ended and (events := readers[index].read(tokens)):
                    if type(events[-1]) is End:  # after a stop string, tokens may be on their way
                        ended.add(index)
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


def _format_for(
    engine: Engine, conversation: Conversation, template: ChatTemplate | None
) -> ChatFormat:
    return engine.text.format_of(template, has_images=bool(images_in(conversation.messages)))


def _own_end_token(
    context: RequestContext, template: ChatTemplate | None, request: Request
) -> tuple[int, ...]:
    """The EOS of an adapter that taught a base model to chat, where the base has another."""
    tokenizer = context.tokenizer
    token = tokenizer.added_tokens.get(template.tokens.get("eos_token", "")) if template else None
    return (
        () if token is None or token in tokenizer.eos_token_ids or request.ignore_eos else (token,)
    )


def _check_tools(conversation: Conversation) -> None:
    if conversation.tool_choice == "none":
        return
    names = {tool.name for tool in conversation.tools}
    if not names and (conversation.tool_choice == "required" or conversation.allowed_tools):
        raise invalid("tool_choice", "needs `tools`", ToolError)
    check_size(conversation.tools, "tools")
    if len(names) < len(conversation.tools):
        raise invalid("tools", "must all have different names", ToolError)
    for name in conversation.allowed_tools or ():
        if name not in names:
            problem = f"names {name[:128]!r}, which is not among `tools`"
            raise invalid("tool_choice", problem, ToolError)
    tools = callable_tools(conversation)
    if not tools and conversation.tool_choice == "required":
        raise invalid("tool_choice", "requires a call, but allows no tool", ToolError)
    for tool in tools:
        if (tool.parameters or {}).get("type", "object") != "object":
            raise invalid("tools", f"must give {tool.name} an object as parameters", ToolError)
