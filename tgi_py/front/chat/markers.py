"""Turns a notation's markers into the patterns that the parser and the grammar share.

A marker is often one control token, such as `<tool_call>`. The same letters in plain tokens are
only a quotation. To keep the two apart, the chat layer works on *masked* text, in which each
control token of the notation is one lone surrogate: decoding never gives those.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tgi_py.front.chat.notation import CALL_ID, NAME, Notation
from tgi_py.front.text.tokenizer import Tokenizer

# What may stand where a template has whitespace. It is bounded, or a model could write it for ever.
SPACE = r"(?:\x20|\n{1,2}[\x20\t]{0,24})?"
OTHER_SPECIAL = "\ud800"  # masks any special token that is not in the notation
END = "\udfff"  # the parser appends it to the last text
MASKED_TOKEN = re.compile("([\ud800-\udfff])")

_CALL_ID = "[A-Za-z0-9_]{1,40}"
_UNIT = re.compile(r"\s+|.", re.DOTALL)
# The places in a marker where JSON allows whitespace.
_JSON_GAP = re.compile(r'(?<=\{)(?=")|(?<=\[)(?=\{)|(?<=":)(?!\s)|(?<=",)(?=")|(?<=\})(?=[\]}])')
# An opener that prose hardly has, unlike a brace or a bracket.
_DISTINCTIVE = re.compile(r"<[^<>]+[>=]|\[[A-Z_]+\]")


class ControlTokens:
    """The tokens that a grammar's text does not match, and the masks of those in a notation.

    They are the special tokens, and as llguidance has it, any added token of the form `<...>`.
    """

    def __init__(self, tokenizer: Tokenizer, notation: Notation) -> None:
        self.special_ids = tokenizer.special_ids
        self.eos_ids = frozenset(tokenizer.eos_token_ids)
        self.id_by_text = {
            text: index
            for text, index in tokenizer.added_tokens.items()
            if index in self.special_ids or (text.startswith("<") and text.endswith(">"))
        }
        markers = "\0".join(notation.markers())
        used = sorted((text for text in self.id_by_text if text in markers), key=len, reverse=True)
        self._mask_by_text = {text: chr(0xD801 + index) for index, text in enumerate(used)}
        self.mask_by_id = {self.id_by_text[text]: mask for text, mask in self._mask_by_text.items()}
        self.id_by_mask = {mask: index for index, mask in self.mask_by_id.items()}
        # Like decoding, unmasking drops special tokens. It drops those that only wrap text too.
        wrappers = "".join((*notation.text_opens, notation.text_close))
        self._unmasked = {ord(OTHER_SPECIAL): "", ord(END): ""} | {
            ord(mask): "" if self.id_by_text[text] in self.special_ids or text in wrappers else text
            for text, mask in self._mask_by_text.items()
        }

    def mask(self, marker: str) -> str:
        for text, mask in self._mask_by_text.items():
            marker = marker.replace(text, mask)
        return marker

    def unmask(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._unmasked)


class Trigger(NamedTuple):
    """A masked marker that ends free text, in three parts. Only `core` decides that it has."""

    lead: str  # dropped from the free text, if that ends with it
    core: str  # one control token, or plain text
    rest: str

    @property
    def is_token(self) -> bool:
        return bool(MASKED_TOKEN.fullmatch(self.core))


def closing_trigger(marker: str) -> Trigger:
    """The trigger of a masked marker that closes reasoning or a raw string."""
    if token := MASKED_TOKEN.search(marker):
        return Trigger(marker[: token.start()], token[0], marker[token.end() :])
    return Trigger(*marker.partition(marker.strip()))


def call_trigger(head: str, text_close: str) -> Trigger:
    """The trigger of the masked head of a call. A token that closes any text cannot be one."""
    start = 0
    for token in MASKED_TOKEN.finditer(head, 0, head.index(NAME)):
        if token[0] not in text_close:
            return Trigger(head[: token.start()], token[0], head[token.end() :])
        start = token.end()
    start = len(head) - len(head[start:].lstrip())
    end = head.index(NAME)
    if not _DISTINCTIVE.search(head, start, end):  # then it takes a tool's name to tell
        after = MASKED_TOKEN.search(head, end)
        end = after.start() if after else len(head)
    core = head[start:end]
    if not core.rstrip().endswith(NAME):
        core = core.rstrip()
    return Trigger(head[:start], core, head[start + len(core) :])


def pattern(marker: str, name: str = "", *, exact_end: bool = False) -> str:
    """A regular expression, for Python and for llguidance, that matches a masked marker.

    `name` is the expression for the tool's name. Whitespace is optional, except at the end if
    `exact_end` is set or a name precedes it.
    """
    body = marker.rstrip() if exact_end or marker.rstrip().endswith(NAME) else marker
    units = []
    for unit in _UNIT.findall(_JSON_GAP.sub(" ", body) if not exact_end else body):
        if unit.isspace():
            units.append(SPACE if re.fullmatch(SPACE, unit) else f"(?:{escape(unit)}|{SPACE})")
        else:
            units.append({NAME: name, CALL_ID: _CALL_ID}.get(unit) or escape(unit))
    return "".join(units) + escape(marker[len(body) :])


def escape(text: str) -> str:
    """A regular expression, for Python and for llguidance, that matches exactly `text`."""
    return "".join(
        f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text
    )


def one_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns))})"


def any_name(names: Sequence[str]) -> str:
    """Longest first, since Python takes the first alternative that matches."""
    return one_of(map(escape, sorted(names, key=len, reverse=True)))
