"""Tokens that a model's settings add to its vocabulary, as fine-tuning leaves them."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tgi_py.front.text.files import Files, read_object, special_tokens, unreadable

_WIDEST_GAP = 100_000  # between the vocabulary's end and an added id


def add_tokens(tokenizer: Tokenizer, files: Files, config: Mapping[str, Any]) -> bool:
    """Adds those that the tokenizer does not yet keep whole, and says whether there were any."""
    older = read_object(files, "added_tokens.json", dict[str, int])
    listed = {index: {"content": text} for text, index in older.items()}
    listed |= config.get("added_tokens_decoder") or {}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    size, new = tokenizer.get_vocab_size(), []

    for index, token in sorted(listed.items()):
        text = token["content"]
        if index > size + _WIDEST_GAP:
            source = "added_tokens.json" if older.get(text) == index else "tokenizer_config.json"
            raise unreadable(source, f"the token {text!r} has the id {index}, far past the others")
        if text in known or (index < size and tokenizer.token_to_id(text) != index):
            continue
        # Ids are given out in order, so a gap must be filled.
        new += [AddedToken(f"<|unused_{gap}|>", special=True) for gap in range(size, index)]
        options = {key: bool(token.get(key)) for key in ("special", "lstrip", "rstrip")}
        new.append(AddedToken(text, normalized=False, **options))
        known.add(text)
        size = max(size, index + 1)

    named = (text for text in special_tokens(config) if tokenizer.token_to_id(text) is not None)
    new += [AddedToken(text, special=True, normalized=False) for text in named if text not in known]
    tokenizer.add_tokens(new)
    return bool(new)
