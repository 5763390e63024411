"""The events of an assistant's turn, which each API dialect maps to its own stream.

Reasoning comes first, then text and calls in the order written, and `End` last. No event has
empty text. A call's `CallArguments` follow its `CallStart` with nothing of another kind between.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from tgi_py.front.chat.conversation import Call, ChatMessage
from tgi_py.protocol.request import OutputToken


class Text(Struct, gc=False):
    """More of the answer."""

    text: str


class Reasoning(Struct, gc=False):
    """More of the reasoning, without its markers."""

    text: str


class CallStart(Struct, gc=False):
    """The start of a tool call. `index` counts the turn's calls from 0."""

    index: int
    id: str
    name: str


class CallArguments(Struct, gc=False):
    """More of a call's arguments. They join to a JSON object, unless the turn ends by `length`."""

    index: int
    text: str


class Logprobs(Struct, gc=False):
    """A generated token, ahead of the events that it causes. Sent only if logprobs are wanted."""

    token: OutputToken


class HeldToken(Struct, gc=False):
    """A token with no text yet, in a turn that is not parsed.

    Chat completions send a chunk for it, since load testers count chunks as tokens.
    """


class End(Struct, gc=False):
    """Why the turn ended, and its token counts."""

    reason: Literal["stop", "stop_sequence", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int  # among the prompt's
    output_tokens: int
    reasoning_tokens: int  # among the output's
    stop_sequence: str | None = None  # the stop string, if the reason is `stop_sequence`
    flushed_text: bool = False  # the last token gave text that was held back


Event = Text | Reasoning | CallStart | CallArguments | Logprobs | HeldToken | End


def to_message(events: Iterable[Event]) -> ChatMessage:
    """The assistant's message that the events spell."""
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        match event:
            case Text():
                text.append(event.text)
            case Reasoning():
                reasoning.append(event.text)
            case CallStart():
                calls.append((event, []))
            case CallArguments():
                calls[event.index][1].append(event.text)
    joined = tuple(Call(start.id, start.name, "".join(parts)) for start, parts in calls)
    return ChatMessage("assistant", "".join(text), "".join(reasoning), joined)
