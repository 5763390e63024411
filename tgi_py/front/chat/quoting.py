"""Keeps the text of users and tools from being read as the prompt's markup."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from tgi_py.front.chat.content import Content
from tgi_py.front.chat.conversation import Call, ChatMessage
from tgi_py.front.chat.markers import ControlTokens

# Goes inside a control token that is spelt out. The prompt is then tokenised apart at each one.
# It is random so that no text has it, and hexadecimal so that no template escapes it.
BREAK = secrets.token_hex(16)


class TokenBreaker:
    """Puts `BREAK` into each of some tokens that a text spells."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._starts = {text[:2] for text in tokens}
        # Only a token's first character is consumed, since the next token may start inside it.
        firsts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in tokens)
        self._first_characters = re.compile("|".join(firsts))

    def apply(self, text: str) -> str:
        if not any(start in text for start in self._starts):
            return text
        return self._first_characters.sub(rf"\g<0>{BREAK}", text)


class Quoter:
    """Breaks each special token, each marker's token and each image's token that a text spells."""

    def __init__(self, controls: ControlTokens, image_tokens: Collection[str] = ()) -> None:
        reserved = [
            text
            for text, index in controls.id_by_text.items()
            if len(text) > 1 and (index in controls.special_ids or index in controls.mask_by_id)
        ]
        self._in_data = TokenBreaker(dict.fromkeys((*reserved, *image_tokens)))
        self._in_markup = TokenBreaker(image_tokens)

    def message(self, message: ChatMessage) -> ChatMessage:
        """The text of the system and the assistant stays markup: developers write prefills so.

        Only an image may write an image's tokens, in any role.
        """
        breaker = self._in_data if message.role in ("user", "tool") else self._in_markup
        return replace(
            message,
            content=_quote_content(message.content, breaker),
            reasoning=self._in_markup.apply(message.reasoning),
            calls=tuple(map(self._call, message.calls)),
            name=self.value(message.name),
        )

    def value(self, value: Any) -> Any:
        """A text, or a JSON value with all of its texts quoted."""
        if isinstance(value, str):
            return self._in_data.apply(value)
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


def _quote_content(content: Content, breaker: TokenBreaker) -> Content:
    if isinstance(content, str):
        return breaker.apply(content)
    parts = [breaker.apply(part) if isinstance(part, str) else part for part in content]
    # Templates put parts side by side, some after trimming them, so a token can span two.
    together = "".join(part.strip() for part in parts if isinstance(part, str))
    if len(parts) > 1 and breaker.apply(together) != together:
        return tuple(part + BREAK if isinstance(part, str) else part for part in parts)
    return tuple(parts)
