"""Vocabularies in tiktoken's format, against tiktoken. GPT-2's ranks stand in for the real ones."""

import base64
import json

import pytest
import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tgi_py.errors import Fault
from tgi_py.front.text import legacy
from tgi_py.front.text.tokenizer import Tokenizer

TEXTS = [
    "The quick brown fox's 12345 jumps.\r\n\n  They'LL wait   here ",
    "camelCaseHTTPServer 你好，世界abc汉字 naïve Ελληνικά 🙂\x00\t",
    "def f(x):\n        return x**2  # ====================\n",
]


@pytest.fixture(scope="module")
def ranks(gpt2):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads((gpt2 / "vocab.json").read_bytes()).items()
    return {bytes(map(byte_of.get, text)): rank for text, rank in vocabulary if rank < 20_000}


@pytest.mark.parametrize(
    ("name", "pattern"), [("qwen.tiktoken", "QWEN_SPLIT"), ("tiktoken.model", "KIMI_SPLIT")]
)
def test_ids_are_those_of_tiktoken(ranks, name, pattern):
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    special = {"<|im_end|>": len(ranks) + 2}
    listed = {len(ranks) + 2: {"content": "<|im_end|>", "special": True}}
    config = {"added_tokens_decoder": listed} if name == "tiktoken.model" else {}
    ours = Tokenizer({name: lines, "tokenizer_config.json": json.dumps(config).encode()})
    oracle = tiktoken.Encoding(
        name, pat_str=getattr(legacy, pattern), mergeable_ranks=ranks, special_tokens=special
    )
    for text in [*TEXTS, "a<|im_end|>b"]:
        assert ours.encode(text) == oracle.encode(text, allowed_special="all")


@pytest.mark.parametrize("content", [b"", b"IQ== 0\n", b"<html>Not found</html>"])
def test_a_damaged_file_is_named(content):
    with pytest.raises(Fault, match=r"tiktoken\.model cannot be read"):
        Tokenizer({"tiktoken.model": content})
