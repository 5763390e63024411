"""The tokenizer that is rebuilt from GGUF metadata, against the original."""

import json
import random

import pytest

from tests.support import llama_cpp
from tests.support.gguf_files import tiny_vocabulary
from tests.support.tiny import CHAT_TEMPLATE
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.text.gguf import tokenizer_files
from tgi_py.front.text.gguf_splits import SPLITTINGS
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.store.formats.gguf import read_gguf
from tgi_py.store.gguf.metadata import Metadata

KEY = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PIECES = (
    "Hello", " world", "it's", "I'M", "camelCaseURL", "1234567", "3.14", " ", "   ", "\n", "\n\n",
    "\t", "\r\n", "naïve", "e\u0301", "Привет", "你好，世界", "مرحبا", "नमस्ते", "🦙", "👩‍👩‍👧",
    "?!...", "def f(x):\n    return x", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "</s>",
    "\xa0", "½",
)  # fmt: skip


def varied_texts(count=300):
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PIECES, k=rng.randint(1, 9))) for _ in range(count))]


def files_of(architecture="llama", others=None, **keys):
    values = {KEY + key: value for key, value in keys.items()} | (others or {})
    return tokenizer_files(Metadata({"general.architecture": architecture, **values}, "a.gguf"))


def assert_tokenizes_like(tokenizer, original):
    for text in varied_texts():
        ids = original.encode(text)
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == original.decode(ids), text


def original_of(folder):
    return Tokenizer({path.name: path.read_bytes() for path in folder.glob("*.json")})


@pytest.mark.parametrize(("model", "pre"), [("smollm", "smollm"), ("gpt2", "gpt-2")])
def test_byte_level_bpe(request, model, pre):
    folder = request.getfixturevalue(model)
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, added = saved["model"]["vocab"], {each["id"] for each in saved["added_tokens"]}
    files = files_of(
        model="gpt2",
        pre=pre,
        tokens=[*sorted(vocabulary, key=vocabulary.get), "[PAD]"],
        token_type=[*(CONTROL if i in added else NORMAL for i in range(len(vocabulary))), UNUSED],
        merges=[m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]],
    )
    tokenizer = Tokenizer(files)
    assert_tokenizes_like(tokenizer, original_of(folder))
    assert tokenizer.token_bytes(len(vocabulary)) == b""


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece(tmp_path, prefix):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied_texts(100)[1:]), model_prefix=tmp_path / "model",
        model_type="bpe", vocab_size=500, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, add_dummy_prefix=prefix, num_threads=1, minloglevel=2,
    )  # fmt: skip
    original = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "model.model"))
    ids = range(original.vocab_size())
    kinds = {UNKNOWN: original.is_unknown, CONTROL: original.is_control, BYTE: original.is_byte}
    files = files_of(
        model="llama",
        tokens=list(map(original.id_to_piece, ids)),
        scores=list(map(original.get_score, ids)),
        token_type=[next((k for k, test in kinds.items() if test(i)), NORMAL) for i in ids],
        add_space_prefix=prefix,
        bos_token_id=1,
    )
    tokenizer = Tokenizer(files)
    for text in (text for text in varied_texts() if "</s>" not in text):
        assert tokenizer.encode(text) == original.encode(text, add_bos=True), text
        assert tokenizer.decode(tokenizer.encode(text)) == text


def with_markers(*markers, architecture="llama", others=None, **keys):
    tokens = ["<unk>", "<s>", "a", "▁", "▁a", "<|im_end|>", *markers]
    types = [UNKNOWN, CONTROL, *[NORMAL] * 4, *[CONTROL] * len(markers)]
    keys |= {"tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)}
    return files_of(architecture, others, model="llama", **keys)


def test_the_space_after_a_special_token_is_each_familys_own():
    assert Tokenizer(with_markers("<x>")).encode("a<x> a") == [4, 6, 3, 4]
    assert Tokenizer(with_markers("[INST]")).encode("a[INST] a[INST]a") == [4, 6, 4, 6, 2]
    assert Tokenizer(with_markers("<x>", architecture="phi3")).encode("a<x> a") == [4, 6, 4]


@pytest.mark.parametrize(
    ("markers", "keys", "expected"),
    [
        (["</s>", "<|end|>"], {"eos_token_id": 6}, (6, 7)),
        (["<|end|>", "<|return|>", "<|call|>"], {"eos_token_id": 7}, (7, 8)),
        (["<eos>", "</s>", "<end_of_turn>"], {"eos_token_id": 6}, (6, 8)),
        (["<a>", "<b>", "<c>"], {"eos_token_id": 6, "eom_token_id": 8, "eot_token_id": 99}, (6, 8)),
    ],
)
def test_end_ids(markers, keys, expected):
    assert Tokenizer(with_markers(*markers, **keys)).eos_token_ids == expected


def test_templates_and_sampling_defaults():
    others = {
        "tokenizer.chat_template": CHAT_TEMPLATE,
        "tokenizer.chat_template.tool_use": "{{ messages }}",
        "tokenizer.chat_template.../../x": "{{ messages }}",
        "general.sampling.temp": 0.6000000238418579,
        "general.sampling.top_k": 20,
    }
    files = with_markers(others=others, bos_token_id=1)
    assert set(ChatTemplate(files).names) == {"default", "tool_use"}
    assert json.loads(files["tokenizer_config.json"]) == {"bos_token": "<s>"}
    generation = json.loads(files["generation_config.json"])
    assert (generation["temperature"], generation["top_k"]) == (0.6, 20)


def test_every_pre_tokenizer_compiles_and_loses_no_text(tiny_llama):
    text = "".join(piece for piece in PIECES if piece not in ("e\u0301", "</s>"))
    for name in SPLITTINGS:
        tokenizer = Tokenizer(files_of(others=tiny_vocabulary(tiny_llama) | {f"{KEY}pre": name}))
        assert tokenizer.decode(tokenizer.encode(text)) == text, name


@pytest.mark.slow
@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe",
        "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder",
    ],
)  # fmt: skip
def test_the_ids_that_llama_cpp_recorded_from_the_original_tokenizers(name):
    path = llama_cpp.BUILD / f"src/models/ggml-vocab-{name}.gguf"
    data = path.read_bytes()
    values = read_gguf(data, len(data)).metadata
    if name == "qwen35":  # its ids were recorded without the NFC that transformers applies
        values[f"{KEY}normalizer.nfc"] = False
    tokenizer = Tokenizer(tokenizer_files(Metadata(values, name)))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts if texts[-1] else texts[:-1], lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), (
            text
        )
