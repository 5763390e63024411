"""A model's tokenizer, built from the bytes of its files."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import tokenizers

from tgi_py.errors import Fault, InvalidRequest
from tgi_py.front.text.added_tokens import add_tokens
from tgi_py.front.text.files import (
    VOCABULARIES,
    Files,
    named_tokens,
    read_object,
    special_tokens,
    tokenizer_config,
    unreadable,
)

log = logging.getLogger(__name__)

_USUAL_ENDS = ("</s>", "<|endoftext|>")  # for a tokenizer that names none
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {
    chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte
    for byte in range(256)
}


class _Ends(TypedDict, total=False):
    eos_token_id: int | list[int | None] | None


class TokenSpan(NamedTuple):
    """A token of a prompt, with the text that it covers. A token that was added covers none."""

    id: int
    text: str
    start: int
    stop: int


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, files: Files) -> None:
        """Raises `Fault`."""
        config = tokenizer_config(files)
        inner, as_saved = _build(files, config)
        self._inner = inner
        self.json: bytes = files["tokenizer.json"] if as_saved else inner.to_str().encode()
        inner.no_truncation()  # some files keep these from training
        inner.no_padding()
        self.vocab_size: int = inner.get_vocab_size()

        added = inner.get_added_tokens_decoder()
        named = (inner.token_to_id(text) for text in special_tokens(config))
        self.special_ids = frozenset(
            [index for index, token in added.items() if token.special]
            + [index for index in named if index in added]
        )
        self.eos_token_ids = self._find_end_ids(files, config)

        decoder = str(inner.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self._anchor = self.encode("a", add_special_tokens=False)
        self._bytes: dict[int, bytes] = {}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        """`truncate` drops tokens from the left, but not a leading BOS.

        A rendered chat has its special tokens already: pass `add_special_tokens=False`.
        """
        _check_unicode(text)
        ids: list[int] = self._inner.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )[0].ids
        return ids if truncate is None else self.truncate(ids, truncate)

    def truncate(self, ids: list[int], length: int) -> list[int]:
        if len(ids) <= length:
            return ids
        kept = ids[:1] if length > 1 and ids[0] in self.special_ids else []
        return kept + ids[len(ids) - length + len(kept) :]

    def locate(
        self, text: str, *, add_special_tokens: bool = True, in_bytes: bool = True
    ) -> list[TokenSpan]:
        """The tokens of a text, with offsets in UTF-8 bytes or in characters."""
        _check_unicode(text)
        encoding = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        place: Sequence[int] = range(len(text) + 1)
        if in_bytes and not text.isascii():
            place = [at for at, byte in enumerate(text.encode() + b" ") if byte & 0xC0 != 0x80]
        return [
            TokenSpan(index, text[start:stop], place[start], place[stop])
            for index, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            ids = [index for index in ids if index not in self.special_ids]
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def token_bytes(self, index: int) -> bytes:
        """What a token adds in the middle of a text. An id past the vocabulary adds nothing."""
        if (known := self._bytes.get(index)) is None:
            known = self._bytes[index] = self._spell(index)
        return known

    def token_text(self, index: int) -> str:
        """`token_bytes` for display: part of a character shows as U+FFFD."""
        return self.token_bytes(index).decode(errors="replace")

    def _spell(self, index: int) -> bytes:
        token: str = self._inner.id_to_token(index) or ""
        if not token or index in self.special_ids:
            return token.encode()
        if self._byte_level:
            spelt = all(char in _BYTE_OF for char in token)  # an added token may be plain text
            return bytes(map(_BYTE_OF.__getitem__, token)) if spelt else token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # A decoder strips the space from the start of a text, so decode behind another token.
        before = self.decode(self._anchor)
        return self.decode([*self._anchor, index]).removeprefix(before).encode()

    def _find_end_ids(self, files: Files, config: Mapping[str, Any]) -> tuple[int, ...]:
        """The tokenizer's own counts too: configs often lack a fine-tune's end of turn."""
        named = named_tokens(config).get("eos_token")
        if named and self._inner.token_to_id(named) is None:
            log.warning("The eos_token %r is not in the vocabulary, so it ends no text", named)
        own = map(self._inner.token_to_id, [named] if named else _USUAL_ENDS)
        found: list[Any] = [index for index in own if named or index in self.special_ids]
        for name in ("generation_config.json", "config.json"):
            ids = read_object(files, name, _Ends).get("eos_token_id")
            if ids is not None:
                found += ids if isinstance(ids, list) else [ids]
                break
        ends = {index for index in found if isinstance(index, int) and index >= 0}
        # One copied from another model could never come, and would make every grammar fail.
        rows = read_object(files, "config.json").get("vocab_size")
        size = max(self.vocab_size, rows if isinstance(rows, int) else 0)
        for index in sorted(index for index in ends if index >= size):
            log.warning("The eos_token_id %d is not in the vocabulary, so it ends no text", index)
        return tuple(sorted(index for index in ends if index < size))


def _build(files: Files, config: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether tokenizer.json alone describes it."""
    names = next((names for names in VOCABULARIES if all(name in files for name in names)), None)
    if names is None:
        raise Fault(
            "tokenizer-missing",
            "The model has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt",
            "copy the tokenizer's files from its base model to beside the weights",
        )
    try:
        if names[0] == "tokenizer.json":
            saved = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            return saved, not add_tokens(saved, files, config)
        from tgi_py.front.text import legacy

        if names[0] == "vocab.json":
            return legacy.from_merges(files, config), False
        return legacy.from_sentencepiece(files[names[0]], files, config), False
    except Fault:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise unreadable(" with ".join(names), error) from None


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the prompt has a lone surrogate at offset {error.start}") from None
