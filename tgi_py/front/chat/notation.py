"""A model's notation: the markers with which it writes reasoning, text and tool calls."""

import json
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

# Placeholders in a marker, for the tool's name and for a call's id or index.
NAME, CALL_ID = "\ue010", "\ue011"


class Literals(StrEnum):
    """How values are written, other than raw strings."""

    JSON = "json"
    PYTHON = "python"  # JSON, and also single quotes, True, False and None
    BARE = "bare"  # Gemma's: keys have no quotes, and strings are raw, between `string_close`


class KeyedArguments(Struct, frozen=True, kw_only=True):
    """Arguments that are not one JSON object: tagged ones, Gemma's, and those of Python calls.

    Each is `key_open` KEY `value_open` VALUE `value_close`, or for a raw string, which has no
    quotes or escapes, `key_open` KEY `string_open` TEXT `string_close`.
    """

    key_open: str = ""
    value_open: str
    value_close: str = ""
    string_open: str = ""  # empty if strings are literals too
    string_close: str = ""
    separator: str = ""
    literals: Literals = Literals.JSON

    def write(self, arguments: dict[str, Any]) -> str:
        return self.separator.join(
            f"{self.key_open}{key}{self.string_open}{value}{self.string_close}"
            if self.string_open and isinstance(value, str)
            else f"{self.key_open}{key}{self.value_open}{_json(value)}{self.value_close}"
            for key, value in arguments.items()
        )


class CallMarkers(Struct, frozen=True, kw_only=True):
    """All the text around the calls' arguments: `first` ARGUMENTS `next` ARGUMENTS `last`."""

    first: str
    after_text: str  # stands for `first` when text comes before it
    next: str = ""  # empty if a turn has only one call
    last: str = ""


class Thinking(Struct, frozen=True):
    """The markers around reasoning."""

    open: str
    close: str


class Notation(Struct, frozen=True, kw_only=True):
    """How a model writes its turn. Markers are as the template writes them, with whitespace."""

    source: str  # where the calls' markers come from, for the log
    thinking: Thinking | None = None
    text_opens: tuple[str, ...] = ()  # in a notation that wraps text, as gpt-oss's does
    text_close: str = ""  # what follows text, short of the token that ends the turn
    calls: tuple[CallMarkers, ...]  # the template's own first, then others that models write
    arguments: KeyedArguments | None = None  # None for one JSON object
    lead_ins: tuple[str, ...] = ()  # dropped from the text if they come just before a call
    text_after_calls: bool = False

    @property
    def wraps_text(self) -> bool:
        return any(marker.strip() for marker in self.text_opens)

    def markers(self) -> Iterator[str]:
        yield from (*self.text_opens, self.text_close)
        for part in (self.thinking, self.arguments, *self.calls):
            yield from astuple(part) if part else ()

    def write_calls(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        markers, parts = self.calls[0], []
        for index, (name, arguments) in enumerate(calls):
            head = (markers.next or markers.last + markers.first) if index else markers.first
            parts.append(head.replace(CALL_ID, str(index)).replace(NAME, name))
            parts.append(self.arguments.write(arguments) if self.arguments else _json(arguments))
        return "".join(parts) + markers.last.replace(CALL_ID, str(len(calls) - 1))

    def describe(self) -> str:
        """One line for the log and for `doctor`."""
        call = _one_line(self.write_calls([("NAME", {"KEY": "VALUE"})]))
        count = "" if self.calls[0].next else ", one in a turn"
        thinking = self.thinking
        reasoning = _one_line(f"{thinking.open}...{thinking.close}") if thinking else "none found"
        return f"Tool calls ({self.source}{count}): {call}. Reasoning: {reasoning}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())
