"""BERT's tokenizer, for a model that ships only vocab.txt."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tgi_py.front.text.added_tokens import add_tokens
from tgi_py.front.text.files import Files, named_tokens, read_object

_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")
}
_MPNET_TOKENS = {
    "cls_token": "<s>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
# Other classes read the same file, but split words in their own way, as with MeCab for Japanese.
_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer")


def from_wordpiece(files: Files, config: Mapping[str, Any]) -> Tokenizer:
    """vocab.txt has a token on each line, in the order of their ids."""
    name = str(config.get("tokenizer_class") or _CLASSES[0]).removesuffix("Fast")
    if name not in _CLASSES:
        raise ValueError(f"it is for a {name:.50}, which needs a tokenizer.json here")
    is_mpnet = read_object(files, "config.json").get("model_type") == "mpnet"
    named = _BERT_TOKENS | (_MPNET_TOKENS if is_mpnet else {}) | named_tokens(config)
    lines = files["vocab.txt"].decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
    ids = {token: index for index, token in enumerate(lines)}
    cls, sep, unk = (named[f"{role}_token"] for role in ("cls", "sep", "unk"))
    if missing := [token for token in (cls, sep, unk) if token not in ids]:
        raise ValueError(f"it lacks the token {missing[0]!r:.50}")

    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unk))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in named.values() if token in ids])
    add_tokens(tokenizer, files, config)
    processor = processors.RobertaProcessing if is_mpnet else processors.BertProcessing
    tokenizer.post_processor = processor((sep, ids[sep]), (cls, ids[cls]))
    return tokenizer
