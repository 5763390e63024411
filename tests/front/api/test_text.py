"""How tokens become text on each route."""

import json

import pytest
from tokenizers import Tokenizer, processors

from tests.front.api.scripts import EMOJI, SCRIPTS, ask
from tests.support.fake_shard import Fake
from tests.support.server import serve


def chat(server, cue, **options):
    """The stream's pieces and its finish reason, once they are seen to match the whole reply."""
    asked = {"messages": ask(cue), **options}
    [whole] = server.post("/v1/chat/completions", asked).json["choices"]
    *chunks, _ = server.stream("/v1/chat/completions", asked | {"stream": True})
    pieces = [chunk["choices"][0]["delta"]["content"] for chunk in chunks]
    assert "".join(pieces) == whole["message"]["content"]
    assert chunks[-1]["choices"][0]["finish_reason"] == whole["finish_reason"]
    return pieces, whole["finish_reason"]


def test_a_character_over_four_tokens(faked):
    assert chat(faked, "emoji") == (["", "", "", EMOJI, ""], "stop")
    assert chat(faked, "emoji", max_tokens=2)[1] == "length"


@pytest.mark.parametrize("limit", [2, 9])
def test_native_tokens_join_to_the_text(faked, limit):
    asked = {"inputs": "Say emoji", "parameters": {"max_new_tokens": limit}}
    events = list(faked.stream("/generate_stream", asked))
    joined = "".join(event["token"]["text"] for event in events if not event["token"]["special"])
    assert joined == events[-1]["generated_text"]
    assert joined == faked.post("/generate", asked).json["generated_text"]


def test_openai_holds_back_what_may_be_a_stop_string(faked):
    assert chat(faked, "alphabet", stop="ABCDEF") == (["", "", "", ""], "stop")
    assert chat(faked, "partial", stop=["ABCDEF"]) == (["", "", "", "ABCDE"], "stop")
    assert chat(faked, "alphabet", stop=["BCD"]) == (["A", "", ""], "stop")


def test_native_text_ends_just_after_a_stop_string(faked):
    asked = {"inputs": "Say alphabet", "parameters": {"stop": ["BCD"], "details": True}}
    reply = faked.post("/generate", asked).json
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("ABCD", "stop_sequence")


def test_streams_are_ascii(faked):
    reply = faked.post("/generate_stream", {"inputs": "Say separator"})
    assert reply.text.isascii()
    assert reply.headers["x-accel-buffering"] == "no"
    last = json.loads(reply.text.split("data: ")[-1])
    assert last["generated_text"] == SCRIPTS["separator"]


def test_sentencepiece_spaces_and_a_single_bos(tmp_path, smollm, flan_t5):
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer.from_file(str(flan_t5 / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<pad> $A", None, [("<pad>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    config = {"bos_token": "<pad>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(smollm / name)
    answer = [tokenizer.token_to_id("▁world")]
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template(ask("hi"), return_dict=False)

    with serve(tmp_path, fake=Fake(scripts=[([], answer)])) as server:
        completion = server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).json
        tokens = server.post("/chat_tokenize", {"messages": ask("hi")}).json["tokenize_response"]
        usage = server.post("/v1/chat/completions", {"messages": ask("hi")}).json["usage"]

    together = tokenizer.decode(tokenizer.encode("Hello").ids + answer)
    assert "Hello" + completion["choices"][0]["text"] == together == "Hello world"
    assert [token["id"] for token in tokens] == expected
    assert (expected.count(0), usage["prompt_tokens"]) == (1, len(expected))
