"""Builds a chat's messages from the flat items or blocks of the Responses and Messages APIs."""

import binascii
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field

from tgi_py.front.chat.content import Content, Part, concatenate
from tgi_py.front.chat.conversation import Call, ChatMessage, Role

_PACKED_PREFIX = "tgi-py:"


@dataclass(slots=True)
class _Draft:
    """A message that may still grow. Each of `texts` is the parts of one message of the caller."""

    role: Role
    texts: list[tuple[Part, ...]] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""

    def finish(self) -> ChatMessage:
        has_parts = len(self.texts) == 1 and len(self.texts[0]) > 1 and self.role == "user"
        content: Content = self.texts[0] if has_parts else concatenate("\n\n", self.texts)
        reasoning = "\n\n".join(self.reasoning)
        return ChatMessage(self.role, content, reasoning, tuple(self.calls), self.call_id)


class History:
    """The messages so far. Neighbours of one role are merged, as many templates require."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []

    def add_text(self, role: Role, parts: Sequence[Part]) -> None:
        draft = self._open(role)
        if any(parts):
            draft.texts.append(tuple(parts))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._open("assistant").reasoning.append(text)

    def add_call(self, call: Call) -> None:
        self._open("assistant").calls.append(call)

    def add_result(self, call_id: str, parts: Sequence[Part]) -> None:
        self._drafts.append(_Draft("tool", [tuple(parts)], call_id=call_id))

    def messages(self) -> tuple[ChatMessage, ...]:
        return tuple(draft.finish() for draft in self._drafts)

    def _open(self, role: Role) -> _Draft:
        if not self._drafts or self._drafts[-1].role != role:
            self._drafts.append(_Draft(role))
        return self._drafts[-1]


def unreadable_part(kind: str) -> str:
    """What the model reads in place of an image or a file that it cannot see in a tool's result.

    An agent resends its history with every request, so a refusal would end its session for good.
    """
    return f"[The tool returned content of type `{kind}`, which you cannot see.]"


def pack_reasoning(text: str) -> str:
    """Reasoning as an opaque string that a client sends back. It is encoded, not encrypted."""
    return _PACKED_PREFIX + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """The inverse of `pack_reasoning`. Another provider's string gives no reasoning."""
    if not packed or not packed.startswith(_PACKED_PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(_PACKED_PREFIX).encode()).decode(errors="replace")
    except binascii.Error:
        return ""
