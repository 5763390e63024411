"""Tokenizers for models that ship no tokenizer.json."""

import base64
import struct
from collections.abc import Container, Iterable, Mapping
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
# vocab.json does not record the pre-tokenizer. GPT-2's is the default, and Qwen2 uses this pattern.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Nor does a tiktoken file. Kimi's pattern keeps Han apart, and splits other words at capitals.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The first Qwen lists these, which follow its vocabulary, only in its code.
_QWEN_SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{i}|>" for i in range(205)),
)


class PieceType(IntEnum):
    """`ModelProto.SentencePiece.Type`, from SentencePiece's protobuf schema."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _SentencePiece(NamedTuple):
    """One entry of a SentencePiece vocabulary."""

    text: str
    score: float
    kind: PieceType


def from_merges(files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """Byte-level BPE, from vocab.json and merges.txt."""
    lines = files["merges.txt"].decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    vocabulary = read_object(files, "vocab.json")
    tokenizer = Tokenizer(models.BPE(vocabulary, [(left, right) for left, right in pairs]))
    prefix = bool(config.get("add_prefix_space"))
    if str(config.get("tokenizer_class")).startswith("Qwen2"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = _split_to_bytes(QWEN_SPLIT, prefix)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.decoder = decoders.ByteLevel()
    if "<|endoftext|>" in vocabulary:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    add_tokens(tokenizer, files, config)
    if read_object(files, "config.json").get("model_type") == "roberta":
        tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>"])
        sep, cls = ((text, vocabulary[text]) for text in ("</s>", "<s>"))
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=prefix)
        return tokenizer
    _add_bos_eos(tokenizer, {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}, config)
    return tokenizer


def from_tiktoken(name: str, files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """Byte-level BPE, from a file whose lines are a token in base64 and its rank.

    tiktoken merges the pair whose concatenation ranks first, so every split of a token into two
    others is a merge.
    """
    # A byte is written as itself if it is printable, and otherwise as a character from 256 on.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    unprintable = (byte for byte in range(256) if chr(byte) not in alphabet)
    written = {byte: 256 + index for index, byte in enumerate(unprintable)}
    ids = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(written): int(rank)
        for token, rank in (line.split() for line in files[name].splitlines() if line.strip())
    }
    if not ids.keys() >= set(alphabet):
        raise ValueError("it lacks a token for some bytes")
    ranked = sorted(
        (rank, ids[text[:split]], text[:split], text[split:])
        for text, rank in ids.items()
        for split in range(1, len(text))
        if text[:split] in ids and text[split:] in ids
    )
    merges = [(left, right) for _, _, left, right in ranked]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    is_qwen = name == "qwen.tiktoken"
    tokenizer.pre_tokenizer = _split_to_bytes(QWEN_SPLIT if is_qwen else KIMI_SPLIT, False)
    tokenizer.decoder = decoders.ByteLevel()
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(list(_QWEN_SPECIAL))
    add_tokens(tokenizer, files, config)
    return tokenizer


def _split_to_bytes(pattern: str, add_prefix_space: bool) -> pre_tokenizers.PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def from_sentencepiece(model: bytes, files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """Converts a SentencePiece model, BPE or unigram.

    It is read by protobuf field number. `ModelProto`: 1 pieces, 2 trainer_spec, 3 normalizer_spec.
    `TrainerSpec`: 3 model_type. `NormalizerSpec`: 2 precompiled_charsmap, 3 add_dummy_prefix, 4
    remove_extra_whitespaces.
    """
    pieces = [_piece(data) for number, data in _fields(model) if number == 1]
    if not pieces:
        raise ValueError("it is not a SentencePiece model")
    parts = dict(_fields(model))
    trainer, normalizer_spec = (dict(_fields(parts.get(number, b""))) for number in (2, 3))
    is_bpe = trainer.get(3) == 2
    tokenizer = Tokenizer(_bpe(pieces) if is_bpe else _unigram(pieces))

    steps: list[Any] = (
        [normalizers.Precompiled(normalizer_spec[2])] if normalizer_spec.get(2) else []
    )
    if normalizer_spec.get(4, True):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    decoder_steps: list[Any] = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if normalizer_spec.get(3, True) and config.get("add_prefix_space") is not False:
        decoder_steps.append(decoders.Strip(" ", left=1))
        if config.get("legacy") is False:  # no space is put after a special token
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        else:
            steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(decoder_steps)

    for text, _, kind in pieces:
        if kind in (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED):
            special = kind != PieceType.USER_DEFINED
            tokenizer.add_tokens([AddedToken(text, special=special, normalized=False)])
    add_tokens(tokenizer, files, config)
    is_t5 = read_object(files, "config.json").get("is_encoder_decoder", False)
    defaults = {"bos_token": "<s>", "eos_token": "</s>"}
    _add_bos_eos(tokenizer, defaults | {"add_bos_token": not is_t5, "add_eos_token": is_t5}, config)
    return tokenizer


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """A protobuf message's (field number, value) pairs, parsed without its schema."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def _piece(data: bytes) -> _SentencePiece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", struct.pack("<I", fields.get(2, 0)))
    return _SentencePiece(fields[1].decode(), score, PieceType(fields.get(3, PieceType.NORMAL)))


def merges_by_score(
    pieces: Iterable[tuple[str, float, int]], vocabulary: Container[str]
) -> list[tuple[str, str]]:
    """BPE's merges, which SentencePiece does not store, from each piece's text, score and type.

    It merges the pair whose concatenation scores highest, so every split of a piece into two other
    pieces is a merge, ranked by the piece's score.
    """
    # Runs of spaces share one score. As in transformers, the longer parts then go first.
    ranked = sorted(
        (-score, -split, split - len(text), index, text[:split], text[split:])
        for index, (text, score, kind) in enumerate(pieces)
        if kind == PieceType.NORMAL
        for split in range(1, len(text))
        if text[:split] in vocabulary and text[split:] in vocabulary
    )
    return [merge[-2:] for merge in ranked]


def _bpe(pieces: list[_SentencePiece]) -> models.BPE:
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    return models.BPE(
        ids,
        merges_by_score(pieces, ids),
        unk_token=pieces[_unk_id(pieces)].text,
        fuse_unk=True,
        byte_fallback=_has_byte_fallback(pieces),
    )


def _unigram(pieces: list[_SentencePiece]) -> models.Unigram:
    scored = [(piece.text, piece.score) for piece in pieces]
    return models.Unigram(scored, _unk_id(pieces), _has_byte_fallback(pieces))


def _unk_id(pieces: list[_SentencePiece]) -> int:
    return [piece.kind for piece in pieces].index(PieceType.UNKNOWN)


def _has_byte_fallback(pieces: list[_SentencePiece]) -> bool:
    return any(piece.kind == PieceType.BYTE for piece in pieces)


def _add_bos_eos(tokenizer: Tokenizer, defaults: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Makes the tokenizer add BOS before a prompt and EOS after it, if the config asks for them."""
    options = defaults | dict(config)
    texts = defaults | named_tokens(config)
    parts, used = ["$A"], {}
    for end, position in (("bos", 0), ("eos", 2)):
        text = texts[f"{end}_token"]
        if options.get(f"add_{end}_token") and (index := tokenizer.token_to_id(text)) is not None:
            parts.insert(position, text)
            used[text] = index
    tokenizer.post_processor = processors.TemplateProcessing(parts, None, list(used.items()))
