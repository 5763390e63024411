import random

import pytest

from tgi_py.front.text.detokenizer import Detokenizer
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import FinishReason


def run(tokenizer, ids, prompt=(5,), finish=FinishReason.LENGTH, **options):
    detokenizer, tokens = Detokenizer(tokenizer, prompt, **options), []
    for count, index in enumerate(ids, 1):
        tokens.append(detokenizer.push(index, 0.0, finish if count == len(ids) else None))
        if tokens[-1].finish:
            break
    return tokens


def deltas(tokens):
    return [token.delta for token in tokens]


def scripted(tokenizer, *texts):
    ids = [tokenizer.encode(text) for text in texts]
    assert all(len(each) == 1 for each in ids)
    return [index for (index,) in ids]


def test_an_emoji_comes_whole_with_its_last_byte(llama):
    ids = llama.encode("😀")[-4:]
    assert [token.text for token in run(llama, ids)] == ["", "", "", "😀"]
    assert deltas(run(llama, ids)) == ["", "", "", "😀"]


def test_a_limit_inside_a_character_gives_the_unstreamed_text(byte_level):
    ids = byte_level.encode("a😀")[:-1]
    assert "".join(deltas(run(byte_level, ids))) == byte_level.decode(ids) == "a\ufffd"


def test_a_character_begun_in_the_prompt_is_completed(byte_level):
    ids = byte_level.encode("a😀")
    assert deltas(run(byte_level, ids[-1:], prompt=ids[:-1])) == ["😀"]


@pytest.fixture(scope="module")
def t5(flan_t5):
    return Tokenizer({"tokenizer.json": (flan_t5 / "tokenizer.json").read_bytes()})


@pytest.mark.parametrize("kind", ["llama", "byte_level", "t5"])
def test_prompt_and_completion_read_as_all_ids_do(kind, request):
    tokenizer = request.getfixturevalue(kind)
    ids = tokenizer.encode("The object is a string , isn't it ?\n  Yes: 42.")
    for cut in range(len(ids)):
        completion = "".join(deltas(run(tokenizer, ids[cut:], prompt=ids[:cut])))
        assert tokenizer.decode(ids[:cut]) + completion == tokenizer.decode(ids)


def test_any_ids_stream_to_their_decode(byte_level):
    draw = random.Random(0)
    for _ in range(300):  # low ids are single bytes; the highest are past the vocabulary
        ids = [draw.randrange(draw.choice([300, 49_300])) for _ in range(12)]
        assert "".join(deltas(run(byte_level, ids))) == byte_level.decode(ids)


def test_a_special_token_has_text_and_adds_none(byte_level):
    (token,) = run(byte_level, [2], finish=FinishReason.EOS, stop=["<|im_end|>"])
    assert (token.text, token.delta, token.special) == ("<|im_end|>", "", True)
    assert token.finish is FinishReason.EOS


def test_a_special_token_can_be_a_stop(byte_level):
    tokens = run(byte_level, [*scripted(byte_level, "A"), 1, 100], stop=["<|im_start|>"])
    assert (deltas(tokens), tokens[-1].finish) == (["A", ""], FinishReason.STOP)


def test_a_possible_stop_is_held_then_dropped_or_flushed(byte_level):
    ids = scripted(byte_level, "AB", "C", "DE", "F", "G")
    matched = run(byte_level, ids, stop=["ABCDEF"])
    assert (deltas(matched), matched[-1].finish) == (["", "", "", ""], FinishReason.STOP)
    cut_short = run(byte_level, ids[:3], stop=["ABCDEF"])
    assert (deltas(cut_short), cut_short[-1].finish) == (["", "", "ABCDE"], FinishReason.LENGTH)


def test_a_kept_stop_ends_the_text_inside_a_token(byte_level):
    tokens = run(byte_level, scripted(byte_level, "AB", "C", "DE"), stop=["CD"], keep_stop=True)
    assert deltas(tokens) == [token.text for token in tokens] == ["AB", "C", "D"]


@pytest.mark.parametrize("keep", [False, True])
def test_stops_match_on_text_wherever_tokens_end(byte_level, keep):
    draw = random.Random(1)
    pieces = scripted(byte_level, "a", "b", "ab", "ba", "aa", "c")
    for _ in range(500):
        ids = draw.choices(pieces, k=8)
        stops = ["".join(draw.choices("abc", k=draw.randint(2, 5))) for _ in range(2)]
        text = expected = byte_level.decode(ids)
        for end in range(len(text), 0, -1):
            if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end if keep else end - max(ending)]
        assert "".join(deltas(run(byte_level, ids, stop=stops, keep_stop=keep))) == expected


@pytest.mark.parametrize("finish", [FinishReason.EOS, FinishReason.LENGTH])
@pytest.mark.parametrize(("keep_stop", "text"), [(False, " one"), (True, " one two")])
def test_a_stop_token_ends_the_text_as_a_stop_string_does(byte_level, finish, keep_stop, text):
    ids = scripted(byte_level, " one", " two")
    tokens = run(byte_level, ids, finish=finish, stop_token_ids=ids[1:], keep_stop=keep_stop)
    assert ("".join(deltas(tokens)), tokens[-1].finish) == (text, FinishReason.STOP)


@pytest.mark.parametrize(
    ("min_tokens", "text"), [(0, " "), (1, " one two "), (3, " one two one two")]
)
def test_a_stop_string_counts_only_after_min_tokens(byte_level, min_tokens, text):
    ids = scripted(byte_level, " one", " two", " one", " two")
    # The longer one holds back text in which the shorter has already been passed over.
    tokens = run(byte_level, ids, stop=["one", " one three"], min_tokens=min_tokens)
    assert "".join(deltas(tokens)) == text
