"""Tokenizers for models that ship no tokenizer.json."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tgi_py.front.text.added_tokens import add_tokens
from tgi_py.front.text.files import Files, named_tokens, read_object

SPACE = "▁"
# vocab.json does not say how text is split. GPT-2's way is the default; these families differ.
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Piece(NamedTuple):
    text: str
    score: float
    kind: _Kind


def from_merges(files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """Byte-level BPE, from vocab.json and merges.txt."""
    lines = files["merges.txt"].decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    vocabulary = read_object(files, "vocab.json")
    tokenizer = Tokenizer(models.BPE(vocabulary, [(left, right) for left, right in pairs]))
    prefix = bool(config.get("add_prefix_space"))
    if str(config.get("tokenizer_class")).startswith("Qwen2"):
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(_QWEN_SPLIT), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.decoder = decoders.ByteLevel()
    if "<|endoftext|>" in vocabulary:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    add_tokens(tokenizer, files, config)
    _add_ends(tokenizer, {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}, config)
    return tokenizer


def from_sentencepiece(model: bytes, files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """BPE or unigram, from a SentencePiece model. Numbers are fields of its `ModelProto`."""
    pieces = [_piece(data) for number, data in _fields(model) if number == 1]
    if not pieces:
        raise ValueError("it is not a SentencePiece model")
    parts = dict(_fields(model))
    trainer, rules = (dict(_fields(parts.get(number, b""))) for number in (2, 3))
    is_bpe = trainer.get(3) == 2
    tokenizer = Tokenizer(_bpe(pieces) if is_bpe else _unigram(pieces))

    steps: list[Any] = [normalizers.Precompiled(rules[2])] if rules.get(2) else []
    if rules.get(4, True):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    undo: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.get(3, True) and config.get("add_prefix_space") is not False:
        undo.append(decoders.Strip(" ", left=1))
        if config.get("legacy") is False:  # no space is put after a special token
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        else:
            steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(undo)

    for text, _, kind in pieces:
        if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED):
            special = kind != _Kind.USER_DEFINED
            tokenizer.add_tokens([AddedToken(text, special=special, normalized=False)])
    add_tokens(tokenizer, files, config)
    is_t5 = read_object(files, "config.json").get("is_encoder_decoder", False)
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    _add_ends(tokenizer, ends | {"add_bos_token": not is_t5, "add_eos_token": is_t5}, config)
    return tokenizer


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """A protobuf message by field number, which needs no schema."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def _piece(data: bytes) -> _Piece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", struct.pack("<I", fields.get(2, 0)))
    return _Piece(fields[1].decode(), score, _Kind(fields.get(3, _Kind.NORMAL)))


def _bpe(pieces: list[_Piece]) -> models.BPE:
    """SentencePiece joins the pair whose union scores best, so each split of a piece is a merge."""
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    ranked = sorted(
        (-score, ids[text[:cut]], text[:cut], text[cut:])
        for text, score, kind in pieces
        if kind == _Kind.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    return models.BPE(
        ids,
        [(left, right) for _, _, left, right in ranked],
        unk_token=pieces[_unknown(pieces)].text,
        fuse_unk=True,
        byte_fallback=_has_bytes(pieces),
    )


def _unigram(pieces: list[_Piece]) -> models.Unigram:
    scored = [(piece.text, piece.score) for piece in pieces]
    return models.Unigram(scored, _unknown(pieces), _has_bytes(pieces))


def _unknown(pieces: list[_Piece]) -> int:
    return [piece.kind for piece in pieces].index(_Kind.UNKNOWN)


def _has_bytes(pieces: list[_Piece]) -> bool:
    return any(piece.kind == _Kind.BYTE for piece in pieces)


def _add_ends(tokenizer: Tokenizer, defaults: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Has the tokenizer put BOS before a prompt and EOS after it, where the model wants them."""
    wanted = defaults | dict(config)
    texts = defaults | named_tokens(config)
    parts, used = ["$A"], {}
    for end, place in (("bos", 0), ("eos", 2)):
        text = texts[f"{end}_token"]
        if wanted.get(f"add_{end}_token") and (index := tokenizer.token_to_id(text)) is not None:
            parts.insert(place, text)
            used[text] = index
    tokenizer.post_processor = processors.TemplateProcessing(parts, None, list(used.items()))
