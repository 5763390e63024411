"""Applies the added tokens that a fine-tune lists in its configs but not in its vocabulary."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tgi_py.front.text.files import Files, read_object, special_tokens, unreadable

_MAX_ID_GAP = 100_000  # between the vocabulary's end and an added id


def add_tokens(tokenizer: Tokenizer, files: Files, config: Mapping[str, Any]) -> bool:
    """Registers the added and special tokens that `tokenizer` lacks. Returns whether it did any."""
    legacy_ids = read_object(files, "added_tokens.json", dict[str, int])
    listed = {index: {"content": text} for text, index in legacy_ids.items()}
    listed |= config.get("added_tokens_decoder") or {}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    size, new = tokenizer.get_vocab_size(), []

    for index, token in sorted(listed.items()):
        text = token["content"]
        if index > size + _MAX_ID_GAP:
            source = (
                "added_tokens.json" if legacy_ids.get(text) == index else "tokenizer_config.json"
            )
            raise unreadable(source, f"the token {text!r} has the id {index}, far past the others")
        if text in known or (index < size and tokenizer.token_to_id(text) != index):
            continue
        # The tokenizer assigns consecutive ids, so placeholders fill any gap before this one.
        new += [AddedToken(f"<|unused_{gap}|>", special=True) for gap in range(size, index)]
        options = {key: bool(token.get(key)) for key in ("special", "lstrip", "rstrip")}
        new.append(AddedToken(text, normalized=False, **options))
        known.add(text)
        size = max(size, index + 1)

    named = (text for text in special_tokens(config) if tokenizer.token_to_id(text) is not None)
    new += [AddedToken(text, special=True, normalized=False) for text in named if text not in known]
    tokenizer.add_tokens(new)
    return bool(new)
