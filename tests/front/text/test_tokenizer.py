import json

import pytest
import tokenizers
from msgspec.structs import astuple
from sentencepiece import SentencePieceProcessor

from tgi_py.errors import Fault, InvalidRequest
from tgi_py.front.text.tokenizer import Tokenizer

AWKWARD = [
    "héllo wörld 😀",
    "  two spaces  before",
    "tab\tand\nnewline ",
    "日本語 12345",
    "it's",
    "",
]


def with_json(files, **changes):
    return files | {f"{name}.json": json.dumps(value).encode() for name, value in changes.items()}


def test_a_lone_sentencepiece_model_gives_sentencepieces_ids(llama, llama_files, prose):
    oracle = SentencePieceProcessor(model_proto=llama_files["tokenizer.model"])
    for line in prose + AWKWARD:
        assert llama.encode(line) == oracle.encode(line, add_bos=True), line
        assert llama.decode(llama.encode(line)) == line


def test_a_unigram_model_with_normalisation_does_too(train, prose):
    options = {"model_type": "unigram", "byte_fallback": False, "vocab_size": 300}
    model = train(**options, normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    ours = Tokenizer({"spiece.model": model, "config.json": b'{"is_encoder_decoder": true}'})
    oracle = SentencePieceProcessor(model_proto=model)
    # Equal scores leave the split of a run of one character open.
    for line in [line for line in prose if line.replace(" ", "").isalpha()] + ["ﬁle   ｏbject "]:
        assert ours.encode(line) == oracle.encode(line, add_eos=True), line


def test_vocab_and_merges_give_the_ids_of_tokenizer_json(gpt2, prose):
    ours = Tokenizer({name: (gpt2 / name).read_bytes() for name in ("vocab.json", "merges.txt")})
    oracle = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    for line in [*prose, *AWKWARD, "a<|endoftext|>b"]:
        assert ours.encode(line) == oracle.encode(line).ids
    assert ours.eos_token_ids == (50256,)


def test_a_built_tokenizer_is_saved_for_the_shard(llama):
    assert Tokenizer({"tokenizer.json": llama.json}).encode("hé 😀") == llama.encode("hé 😀")


def test_added_tokens_keep_their_ids(llama_files):
    added = {"602": {"content": "<|end|>", "special": True}}
    config = {"added_tokens_decoder": added, "eos_token": "<|end|>", "add_bos_token": False}
    files = with_json(llama_files, tokenizer_config=config, added_tokens={"<PRE>": 600})
    tokenizer = Tokenizer(files)
    assert tokenizer.encode("<PRE><|end|>") == [600, 602]
    assert tokenizer.decode([600, 602]) == "<PRE>"
    assert 602 in tokenizer.eos_token_ids


def test_tokens_that_only_the_settings_add_are_known_to_the_shard_too(smollm_files):
    config = {"added_tokens_decoder": {"49152": {"content": "<tool>"}}}
    tokenizer = Tokenizer(with_json(smollm_files, tokenizer_config=config))
    assert Tokenizer({"tokenizer.json": tokenizer.json}).encode("<tool>") == [49152]
    assert Tokenizer(smollm_files).json is smollm_files["tokenizer.json"]


def test_opts_end_token_is_special_though_vocab_json_cannot_say_so():
    config = {"bos_token": "</s>", "eos_token": {"content": "</s>"}, "add_bos_token": True}
    files = with_json({"merges.txt": b""}, vocab={"a": 0, "</s>": 1}, tokenizer_config=config)
    tokenizer = Tokenizer(files)
    assert (tokenizer.encode("a</s>"), tokenizer.decode([0, 1])) == ([1, 0, 1], "a")


def test_an_early_llama_ends_on_its_real_end_token(llama):
    assert llama.token_text(2) == "</s>"
    assert 2 in llama.eos_token_ids


def test_end_ids_join_the_generation_config_and_the_tokenizers(smollm_files):
    files = with_json(smollm_files, generation_config={"eos_token_id": [0, 7]})
    assert Tokenizer(files).eos_token_ids == (0, 2, 7)


def test_truncation_drops_the_left_and_keeps_bos(llama, byte_level):
    text = "the quick brown fox jumps"
    ids = llama.encode(text)
    assert llama.encode(text, truncate=3) == [1, *ids[-2:]]
    assert llama.encode(text, truncate=1) == ids[-1:]
    assert llama.encode(text, truncate=1000) == ids
    assert byte_level.encode(text, truncate=3) == byte_level.encode(text)[-3:]


def test_truncation_saved_in_the_file_is_not_applied(smollm_files):
    saved = tokenizers.Tokenizer.from_buffer(smollm_files["tokenizer.json"])
    saved.enable_truncation(2)
    assert len(Tokenizer({"tokenizer.json": saved.to_str().encode()}).encode("a b c d")) == 4


def test_offsets_are_in_bytes_or_characters(byte_level):
    assert astuple(byte_level.locate("é cat")[-1])[1:] == (" cat", 2, 6)
    assert astuple(byte_level.locate("é cat", in_bytes=False)[-1])[1:] == (" cat", 1, 5)


def test_a_lone_surrogate_is_the_callers_mistake(byte_level):
    with pytest.raises(InvalidRequest, match="surrogate at offset 1"):
        byte_level.encode("a\ud800")


@pytest.mark.parametrize(
    ("files", "code", "named"),
    [
        ({"vocab.json": b"{}"}, "tokenizer-missing", "merges.txt"),
        ({"tokenizer.json": b"{}"}, "tokenizer-unreadable", "tokenizer.json"),
        (
            {"tokenizer.model": b"version https://git-lfs"},
            "tokenizer-unreadable",
            "tokenizer.model",
        ),
        ({"tokenizer.model": b""}, "tokenizer-unreadable", "tokenizer.model"),
        ({"vocab.json": b"{}", "merges.txt": b"a b"}, "tokenizer-unreadable", "merges.txt"),
        ({"tokenizer_config.json": b"[]"}, "tokenizer-unreadable", "tokenizer_config.json"),
    ],
)
def test_a_missing_or_broken_file_is_named(files, code, named):
    with pytest.raises(Fault, match=named) as raised:
        Tokenizer(files)
    assert raised.value.code == code


WORDS = {"vocab.json": b'{"a": 0, "<|endoftext|>": 1}', "merges.txt": b""}


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("tokenizer_config", {"additional_special_tokens": 5}, "additional_special_tokens"),
        ("tokenizer_config", {"added_tokens_decoder": {"2": {}}}, "content"),
        ("tokenizer_config", {"add_bos_token": "maybe"}, "add_bos_token"),
        ("special_tokens_map", {"eos_token": ["a"]}, "eos_token"),
        ("added_tokens", {"b": 10**7}, "far past"),
        ("generation_config", {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_named_with_its_own_file(name, content, named):
    with pytest.raises(Fault, match=f"^{name}.json cannot be read.*{named}"):
        Tokenizer(with_json(WORDS, **{name: content}))


@pytest.mark.parametrize(("word", "ids"), [("false", [0]), ("true", [1, 0])])
def test_quoted_and_null_settings_mean_what_they_say(word, ids):
    settings = {"add_bos_token": word, "added_tokens_decoder": None}
    files = with_json(WORDS, tokenizer_config=settings, generation_config={"eos_token_id": ["0"]})
    tokenizer = Tokenizer(files)
    assert (tokenizer.encode("a"), tokenizer.eos_token_ids) == (ids, (0, 1))


def test_an_end_token_outside_the_vocabulary_gets_a_warning(caplog):
    assert (
        Tokenizer(with_json(WORDS, tokenizer_config={"eos_token": "<|end|>"})).eos_token_ids == ()
    )
    assert "'<|end|>' is not in the vocabulary" in caplog.text


def test_an_end_id_from_another_model_is_dropped_with_a_warning(caplog):
    ends = {"eos_token_id": [0, 7, 128009]}
    files = with_json(WORDS, config={"vocab_size": 8}, generation_config=ends)
    assert Tokenizer(files).eos_token_ids == (0, 1, 7)
    assert "128009 is not in the vocabulary" in caplog.text


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("asked", [False, True, None])
def test_add_bos_token_that_contradicts_tokenizer_json_gets_a_notice(
    llama_files, caplog, saved, asked
):
    first = Tokenizer(with_json(llama_files, tokenizer_config={"add_bos_token": saved}))
    config = {"bos_token": "<s>", "add_bos_token": asked}
    tokenizer = Tokenizer(with_json({"tokenizer.json": first.json}, tokenizer_config=config))
    assert (tokenizer.encode("a")[0] == 1) == saved
    assert ("add_bos_token" in caplog.text) == (asked not in (None, saved))


@pytest.mark.parametrize("extras", [["<|tool|>"], {"tool_token": "<|tool|>"}], ids=str)
def test_extra_special_tokens_are_read_as_transformers_reads_them(tmp_path, extras):
    from transformers import PreTrainedTokenizerFast

    from tgi_py.front.text.files import named_tokens

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "<|tool|>": 1}, []))
    config = {"extra_special_tokens": extras}
    files = with_json({"tokenizer.json": inner.to_str().encode()}, tokenizer_config=config)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    oracle, tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path), Tokenizer(files)
    assert tokenizer.encode("a<|tool|>") == oracle.encode("a<|tool|>") == [0, 1]
    assert tokenizer.decode([0, 1]) == oracle.decode([0, 1], skip_special_tokens=True) == "a"
    assert named_tokens(config) == oracle.special_tokens_map  # what a chat template is given
