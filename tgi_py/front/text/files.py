"""Names and parses the files that configure a model's tokenizer and chat template."""

import json
from collections.abc import Mapping
from typing import Any, Required, TypedDict

import msgspec

from tgi_py.errors import Fault

# File name to content, with JSON in UTF-8. A file that the model lacks is left out.
Files = Mapping[str, bytes]

# Alternative sets of vocabulary files, in order of preference. The first complete set is used.
VOCABULARIES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("vocab.json", "merges.txt"),
    ("tiktoken.model",),  # Kimi's
    ("qwen.tiktoken",),  # the first Qwen's
    ("vocab.txt",),  # BERT's
)
# Each is used if it is there, as is every `.jinja` file in TEMPLATE_FOLDER.
OPTIONAL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
TEMPLATE_FOLDER = "additional_chat_templates/"
_EXTRA_TOKENS = ("additional_special_tokens", "extra_special_tokens")  # transformers 4's and 5's


class _Token(TypedDict, total=False):
    """A token in the object form of tokenizer_config.json."""

    content: Required[str]
    special: bool | None
    lstrip: bool | None
    rstrip: bool | None


class _TokenizerSettings(TypedDict, total=False):
    """The fields of tokenizer_config.json whose types are validated."""

    bos_token: str | _Token | bool | None
    eos_token: str | _Token | bool | None
    added_tokens_decoder: dict[int, _Token] | None
    additional_special_tokens: list[str | _Token | None] | dict[str, Any] | None
    extra_special_tokens: list[str | _Token | None] | dict[str, Any] | None
    add_bos_token: bool | None
    add_eos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool | None


def unreadable(name: str, reason: object) -> Fault:
    """The fault for a tokenizer file that cannot be parsed."""
    return Fault(
        "tokenizer-unreadable",
        f"{name} cannot be read ({reason})",
        "fix it, or copy it again from the model's source",
    )


def read_object(files: Files, name: str, schema: Any = dict) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file.

    The fields in `schema` are validated. Numbers and booleans written as strings are converted.
    """
    try:
        value: dict[str, Any] = json.loads(files.get(name, b"{}"))
        checked: dict[str, Any] = msgspec.convert(value, schema, strict=False, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        raise unreadable(name, error) from None
    return value | checked


def tokenizer_config(files: Files) -> dict[str, Any]:
    """tokenizer_config.json, merged with special_tokens_map.json.

    As in transformers, the config wins if it has `added_tokens_decoder`, and otherwise the map
    does.
    """
    config = read_object(files, "tokenizer_config.json", _TokenizerSettings)
    named = read_object(files, "special_tokens_map.json", _TokenizerSettings)
    # Early LLaMA uploads leave the names empty in one file and give them in the other.
    named = {key: value for key, value in named.items() if _content(value) != ""}
    if "added_tokens_decoder" in config:
        return named | {key: value for key, value in config.items() if _content(value) != ""}
    return config | named


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, each with its text."""
    texts = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
    for extras in map(config.get, _EXTRA_TOKENS):
        if isinstance(extras, dict):  # tokens with names of the model's own
            texts |= {
                key: _content(value) for key, value in extras.items() if key.endswith("_token")
            }
    return {key: text for key, text in texts.items() if text}


def special_tokens(config: Mapping[str, Any]) -> list[str]:
    """The text of every special token in the config."""
    texts = list(named_tokens(config).values())
    for extras in map(config.get, _EXTRA_TOKENS):
        tokens = extras.values() if isinstance(extras, dict) else extras or ()
        texts += filter(None, map(_content, tokens))
    return list(dict.fromkeys(texts))


def _content(token: object) -> str | None:
    """A token's text. Configs save a token either as a string or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
