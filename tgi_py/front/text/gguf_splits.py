"""The pre-tokenizers of byte-level BPE, by the name that a GGUF file has for one.

The patterns are those of the models' own tokenizer.json. llama.cpp approximates some of them.
"""

from typing import NamedTuple

from tgi_py.front.text.legacy import KIMI_SPLIT, QWEN_SPLIT


class Splitting(NamedTuple):
    """How text is cut into the pieces within which BPE merges."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    nfc: bool = False  # the text is normalised first
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # for a file that does not say


_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN3_5 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}",
)


def _by_case(suffix: str, digits: str) -> str:
    """The pattern of GPT-4o and of Mistral's Tekken, which end a word before a capital."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT4O = _by_case(f"{_SUFFIX}?", r"\p{N}{1,3}")
_BY_NAMES = {
    "gpt-2 phi-2 granite-docling": Splitting((_GPT2,)),
    "mpt olmo": Splitting((_GPT2,), nfc=True),
    "smollm starcoder refact": Splitting((r"\p{N}", _GPT2)),
    "command-r": Splitting((r"\p{N}", _GPT2), nfc=True),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "llama3 llama-v3 llama-bpe lfm2": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4": Splitting((_LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez": Splitting((QWEN_SPLIT,), nfc=True),
    "stablelm2 solar-open": Splitting((QWEN_SPLIT,)),
    "qwen35": Splitting((_QWEN3_5,), nfc=True),
    "tekken pixtral": Splitting((_by_case("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_GPT4O,), whole_words=True),
    "minimax-m2": Splitting((_GPT4O,), nfc=True),
    "tiny_aya": Splitting((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "deepseek-v3": Splitting(_DEEPSEEK3),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "kimi-k2": Splitting((KIMI_SPLIT,), whole_words=True),
}

# By `tokenizer.ggml.pre`.
SPLITTINGS = {name: value for names, value in _BY_NAMES.items() for name in names.split()}
