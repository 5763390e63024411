"""Rebuilds a model's tokenizer, chat templates and generation config from GGUF metadata."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tgi_py.front.text.files import TEMPLATE_FOLDER
from tgi_py.front.text.gguf_splits import SPLITTINGS, Splitting
from tgi_py.front.text.legacy import SPACE, PieceType, merges_by_score
from tgi_py.store.gguf.metadata import Metadata

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_MAX_TOKEN_CHARACTERS = 1024  # SentencePiece's merges take time by the square of this
_SPECIAL = (PieceType.UNKNOWN, PieceType.CONTROL)
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file keeps only one of generation_config.json's EOS ids, so the others are known by their text.
_END_TOKENS = frozenset((
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>",
    "<|eot|>", "<|eom|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>",
    "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "[EOS]", "[EOT]", "[e~[",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
))  # fmt: skip
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def tokenizer_files(metadata: Metadata) -> dict[str, bytes]:
    """The files that the original model has for its text. Raises `Fault`."""
    vocabulary = _Vocabulary(metadata)
    kind = metadata.get(f"{_KEY}model", str)
    if kind == "gpt2":
        splitting = _splitting(metadata)
        tokenizer, adds_bos = _byte_level(vocabulary, splitting), splitting.adds_bos
    elif kind in ("llama", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(vocabulary), True
    else:
        raise metadata.unsupported(f"has a tokenizer of the kind {kind!r:.40}, which is not read")
    # Phi-3's markers take the whitespace that follows them. GGUF has no key for that.
    strips = kind == "llama" and metadata.architecture == "phi3"
    added_tokens = list(vocabulary.added_tokens(strips))
    # Early Gemma 4 files deny that they need a BOS, which llama.cpp overrules too.
    adds_bos = kind == "gemma4" or metadata.get(f"{_KEY}add_bos_token", bool, adds_bos)
    tokenizer.post_processor = _post_processor(vocabulary, adds_bos)

    # The vocabulary goes straight into the JSON: building a large one twice would take seconds.
    document = json.loads(tokenizer.to_str()) | {"added_tokens": added_tokens}
    merges = vocabulary.derived_merges() if kind == "llama" else vocabulary.stored_merges()
    document["model"] |= {"vocab": vocabulary.ids, "merges": merges}

    named = {name: vocabulary.named(key) for name, key in _NAMED.items()}
    config = {name: vocabulary.tokens[index] for name, index in named.items() if index is not None}
    generation = {"eos_token_id": vocabulary.end_ids(), **_sampling_defaults(metadata)}
    return {
        "tokenizer.json": msgspec.json.encode(document),
        "tokenizer_config.json": json.dumps(config).encode(),
        "generation_config.json": json.dumps(generation).encode(),
        **_templates(metadata),
    }


class _Vocabulary:
    """The tokens and their types."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens = metadata.array(f"{_KEY}tokens", str)
        self.num_stored = len(self.tokens)
        self.types = [int(PieceType.NORMAL)] * self.num_stored
        if metadata.has(f"{_KEY}token_type"):
            self.types = metadata.array(f"{_KEY}token_type", int, self.num_stored)
        # The converter pads the vocabulary to the embedding's size.
        while self.tokens and self.types[-1] == PieceType.UNUSED:
            self.tokens.pop()
            self.types.pop()
        if not 0 < max(map(len, self.tokens), default=0) <= _MAX_TOKEN_CHARACTERS:
            raise metadata.damaged(f"has no tokens, or one over {_MAX_TOKEN_CHARACTERS} characters")
        self.ids: dict[str, int] = {}
        for index, text in enumerate(self.tokens):
            if not text or text in self.ids:  # each id needs a text of its own
                text, self.types[index] = f"<|unused_{index}|>", PieceType.UNUSED
            self.tokens[index], self.ids[text] = text, index

    def named(self, name: str) -> int | None:
        """The id of the BOS token, say. None if the file names none that exists."""
        index = self.metadata.get(f"{_KEY}{name}_token_id", int, -1)
        return index if 0 <= index < len(self.tokens) else None

    def added_tokens(self, strips: bool) -> Iterator[dict[str, Any]]:
        """The tokens that are matched whole before anything else, as tokenizer.json lists them."""
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for index, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            if kind in (*_SPECIAL, PieceType.USER_DEFINED):
                rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
                yield flags | {
                    "id": index,
                    "content": text,
                    "special": kind in _SPECIAL,
                    "rstrip": rstrip,
                }

    def end_ids(self) -> list[int]:
        texts = _END_TOKENS & self.ids.keys()
        if {"<|return|>", "<|call|>"} <= texts:  # gpt-oss writes <|end|> between its channels
            texts -= {"<|end|>"}
        if "<eos>" in texts:  # Gemma's </s> is HTML
            texts -= {"</s>"}
        ids = {self.ids[text] for text in texts if self.types[self.ids[text]] != PieceType.NORMAL}
        named = (self.named(name) for name in ("eos", "eot", "eom"))
        return sorted(ids | {index for index in named if index is not None})

    def stored_merges(self) -> list[tuple[str, str]]:
        """Less any that makes no token, which llama.cpp accepts and `tokenizers` does not."""
        lines, ids = self.metadata.array(f"{_KEY}merges", str), self.ids
        parts = (line.partition(" ") for line in lines)
        return [(a, b) for a, _, b in parts if a in ids and b in ids and a + b in ids]

    def derived_merges(self) -> list[tuple[str, str]]:
        """Those of a SentencePiece vocabulary, for which a file stores none."""
        scores = self.metadata.array(f"{_KEY}scores", float, self.num_stored)
        if len(set(scores)) == 1:  # converted from tokenizer.json; the ids are in the same order
            scores = [-index for index in range(len(scores))]
        return merges_by_score(zip(self.tokens, scores, self.types, strict=False), self.ids)


def _splitting(metadata: Metadata) -> Splitting:
    # llama.cpp guesses for a file that names none, and warns that the output will be worse.
    name = metadata.get(f"{_KEY}pre", str, "default")
    if name == "default":
        raise metadata.damaged("does not name its pre-tokenizer, like files from before May 2024")
    if name not in SPLITTINGS:
        raise metadata.unsupported(f"has the pre-tokenizer {name!r:.40}, which is not known")
    return SPLITTINGS[name]


def _byte_level(vocabulary: _Vocabulary, splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=splitting.whole_words))
    if vocabulary.metadata.get(f"{_KEY}normalizer.nfc", bool, splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary.ids else None
    tokenizer = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_gemma = vocabulary.metadata.architecture.startswith("gemma")
    if vocabulary.metadata.get(f"{_KEY}add_space_prefix", bool, not is_gemma):
        decoding.append(decoders.Strip(" ", left=1))
        if _is_mistrals(vocabulary):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        else:
            steps.insert(0, normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _is_mistrals(vocabulary: _Vocabulary) -> bool:
    """Mistral's tokenizers put no space after a special token, so its templates write their own.

    Llama 2's does, as llama.cpp assumes of all. The file does not say which kind it has.
    """
    return "[INST]" in vocabulary.ids or " [INST]" in vocabulary.metadata.get(_TEMPLATE, str, "")


def _post_processor(vocabulary: _Vocabulary, adds_bos: bool) -> processors.PostProcessor:
    adds_eos = vocabulary.metadata.get(f"{_KEY}add_eos_token", bool, False)
    parts, tokens = ["$A"], []
    for name, is_added, position in (("bos", adds_bos, 0), ("eos", adds_eos, 2)):
        if is_added and (index := vocabulary.named(name)) is not None:
            parts.insert(position, name)  # not its text, which could read as a template's syntax
            tokens.append({"id": name, "ids": [index], "tokens": [vocabulary.tokens[index]]})
    return processors.TemplateProcessing(parts, None, tokens)


def _templates(metadata: Metadata) -> dict[str, bytes]:
    files = {}
    for key in metadata.values:
        name = key.removeprefix(f"{_TEMPLATE}.")
        if key == _TEMPLATE:
            files["chat_template.jinja"] = metadata.get(key, str).encode()
        elif name != key and name.isidentifier():
            files[f"{TEMPLATE_FOLDER}{name}.jinja"] = metadata.get(key, str).encode()
    return files


def _sampling_defaults(metadata: Metadata) -> dict[str, float]:
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
    return {name: metadata.number(key) for name, key in keys.items() if metadata.has(key)}
