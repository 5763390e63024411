"""A model's tokenizer, built from the bytes of its files."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

import tokenizers
from msgspec import Struct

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
from tgi_py.front.text.input_layout import InputLayout

log = logging.getLogger(__name__)

_DEFAULT_EOS_TOKENS = ("</s>", "<|endoftext|>")  # for a tokenizer that names none
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and maps the others, in order, to U+0100 and up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {
    chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte
    for byte in range(256)
}


class _EosConfig(TypedDict, total=False):
    """The EOS field of generation_config.json and config.json."""

    eos_token_id: int | list[int | None] | None


class TokenSpan(Struct, gc=False):  # a million tuples would stall the loop in each collection
    """A token of a prompt, with the text that it covers. An inserted BOS or EOS covers none."""

    id: int
    text: str
    start: int
    stop: int


class Tokenizer:
    """A Hugging Face tokenizer, with the model's EOS ids and each token's bytes.

    It is safe to share between threads, and encoding releases the GIL.
    """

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
        self.added_tokens = {token.content: index for index, token in added.items()}
        named = (inner.token_to_id(text) for text in special_tokens(config))
        self.special_ids = frozenset(
            [index for index, token in added.items() if token.special]
            + [index for index in named if index in added]
        )
        self.eos_token_ids = self._find_eos_ids(files, config)

        decoder = str(inner.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self._anchor = self.encode("a", add_special_tokens=False)
        self._bytes: dict[int, bytes] = {}
        self._warn_of_contradictions(config)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, truncate: int | None = None
    ) -> list[int]:
        """The token ids of a text, cut to the last `truncate` if that is given.

        A rendered chat already has its special tokens: pass `add_special_tokens=False`.
        """
        _check_unicode(text)
        ids: list[int] = self._inner.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )[0].ids
        return ids if truncate is None else self.truncate(ids, truncate)

    def encode_texts(self, texts: list[str], with_offsets: bool) -> list[tokenizers.Encoding]:
        """Several texts at once, with no special tokens: `input_layouts` has those."""
        for text in texts:
            _check_unicode(text)
        encode = self._inner.encode_batch if with_offsets else self._inner.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))

    @cached_property
    def input_layouts(self) -> tuple[InputLayout, InputLayout]:
        """The special tokens around one text, and around a pair."""
        return InputLayout.of(self._inner.encode("a")), InputLayout.of(self._inner.encode("a", "a"))

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a text that follows other text: SentencePiece puts no space before it."""
        anchor = self.encode("\n", add_special_tokens=False)
        ids = self.encode("\n" + text, add_special_tokens=False)
        if ids[: len(anchor)] == anchor:
            return ids[len(anchor) :]
        return self.encode(text, add_special_tokens=False)

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """Drops tokens from the left until `length` remain, but keeps a leading BOS."""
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
        offsets: Sequence[int] = range(len(text) + 1)
        if in_bytes and not text.isascii():
            offsets = [at for at, byte in enumerate(text.encode() + b" ") if byte & 0xC0 != 0x80]
        return [
            TokenSpan(index, text[start:stop], offsets[start], offsets[stop])
            for index, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            ids = [index for index in ids if index not in self.special_ids]
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def token_bytes(self, index: int) -> bytes:
        """A token's bytes in the middle of a text. They are empty for an id past the vocabulary."""
        if (cached := self._bytes.get(index)) is None:
            cached = self._bytes[index] = self._compute_bytes(index)
        return cached

    def token_text(self, index: int) -> str:
        """`token_bytes` for display: part of a character shows as U+FFFD."""
        return self.token_bytes(index).decode(errors="replace")

    def _compute_bytes(self, index: int) -> bytes:
        token: str = self._inner.id_to_token(index) or ""
        if not token or index in self.special_ids:
            return token.encode()
        if self._byte_level:
            # An added token may be plain text, outside the byte-level alphabet.
            is_byte_level = all(char in _BYTE_OF for char in token)
            return bytes(map(_BYTE_OF.__getitem__, token)) if is_byte_level else token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # A decoder strips the space from the start of a text, so decode behind another token.
        before = self.decode(self._anchor)
        return self.decode([*self._anchor, index]).removeprefix(before).encode()

    def _warn_of_contradictions(self, config: Mapping[str, Any]) -> None:
        """TGI lets `add_bos_token` and `add_eos_token` override tokenizer.json; we do not."""
        ids, named = self.encode("a"), named_tokens(config)
        for end, edge in (("bos", ids[:1]), ("eos", ids[-1:])):
            asked, text = config.get(f"add_{end}_token"), named.get(f"{end}_token")
            index = self._inner.token_to_id(text) if text else None
            if asked is not None and index is not None and asked != (edge == [index]):
                log.warning(
                    "tokenizer_config.json has add_%s_token: %s, but tokenizer.json %s %r to a "
                    "prompt. tokenizer.json decides, as in transformers 5; TGI may differ",
                    end,
                    str(asked).lower(),
                    "does not add" if asked else "adds",
                    text,
                )

    def _find_eos_ids(self, files: Files, config: Mapping[str, Any]) -> tuple[int, ...]:
        """The EOS ids of the model's config and of its tokenizer.

        Both count, because a fine-tune's config often lacks its end-of-turn token.
        """
        named = named_tokens(config).get("eos_token")
        if named and self._inner.token_to_id(named) is None:
            log.warning("The eos_token %r is not in the vocabulary, so it ends no text", named)
        tokenizer_ids = map(self._inner.token_to_id, [named] if named else _DEFAULT_EOS_TOKENS)
        candidates: list[Any] = [
            index for index in tokenizer_ids if named or index in self.special_ids
        ]
        for name in ("generation_config.json", "config.json"):
            ids = read_object(files, name, _EosConfig).get("eos_token_id")
            if ids is not None:
                candidates += ids if isinstance(ids, list) else [ids]
                break
        eos_ids = {index for index in candidates if isinstance(index, int) and index >= 0}
        # An id past the vocabulary, copied from another model's config, can never be sampled and
        # would make every grammar fail to compile.
        config_vocab_size = read_object(files, "config.json").get("vocab_size")
        size = max(self.vocab_size, config_vocab_size if isinstance(config_vocab_size, int) else 0)
        for index in sorted(index for index in eos_ids if index >= size):
            log.warning("The eos_token_id %d is not in the vocabulary, so it ends no text", index)
        return tuple(sorted(index for index in eos_ids if index < size))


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
        from tgi_py.front.text import legacy, wordpiece

        if names[0] == "vocab.txt":
            return wordpiece.from_wordpiece(files, config), False
        if names[0] == "vocab.json":
            return legacy.from_merges(files, config), False
        if "tiktoken" in names[0]:
            return legacy.from_tiktoken(names[0], files, config), False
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
