"""Keeps the text of users and tools from being read as the prompt's markup."""

import json
import re
import secrets
from typing import Any

from msgspec.structs import replace

from tgi_py.front.chat.conversation import Call, ChatMessage
from tgi_py.front.chat.markers import ControlTokens

# Goes inside a control token that is spelt out. The prompt is then tokenised apart at each one.
# It is random so that no text has it, and hexadecimal so that no template escapes it.
BREAK = secrets.token_hex(16)


class Quoter:
    """Puts `BREAK` into each special token, and each marker's token, that a text spells."""

    def __init__(self, controls: ControlTokens) -> None:
        reserved = [
            text
            for text, index in controls.id_by_text.items()
            if len(text) > 1 and (index in controls.special_ids or index in controls.mask_by_id)
        ]
        self._starts = {text[:2] for text in reserved}
        self._reserved = re.compile("|".join(map(re.escape, reserved)))

    def message(self, message: ChatMessage) -> ChatMessage:
        """The text of the system and the assistant stays markup: developers write prefills so."""
        is_data = message.role in ("user", "tool")
        return replace(
            message,
            content=self.value(message.content) if is_data else message.content,
            calls=tuple(map(self._call, message.calls)),
            name=self.value(message.name),
        )

    def value(self, value: Any) -> Any:
        """A text, or a JSON value with all of its texts quoted."""
        if isinstance(value, str):
            if not any(start in value for start in self._starts):
                return value
            return self._reserved.sub(lambda token: f"{token[0][0]}{BREAK}{token[0][1:]}", value)
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        return type(value)(map(self.value, value)) if isinstance(value, list | tuple) else value

    def _call(self, call: Call) -> Call:
        try:
            parsed = json.loads(call.arguments)
            quoted = self.value(parsed)
            if quoted == parsed:
                return call
            return replace(call, arguments=json.dumps(quoted, ensure_ascii=False))
        except (ValueError, RecursionError):
            return replace(call, arguments=self.value(call.arguments))
