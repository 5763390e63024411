"""`--mode openai`, and the fields and flags that vLLM's callers use, on a real model."""

import json
import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.server import serve
from tgi_py.front.api.notices import MAX_LOGGED_NAMES

COUNTING = "1, 2, 3, 4,"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """Its chat template passes the text through, so both routes see the same prompt."""
    folder = tmp_path_factory.mktemp("recommending")
    for path in smollm.iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    recommended = {"eos_token_id": 2, "temperature": 0.5, "top_k": 3, "top_p": 7, "min_p": 0.01}
    (folder / "generation_config.json").write_text(json.dumps(recommended))
    template = tmp_path_factory.mktemp("template") / "plain.jinja"
    template.write_text(TEMPLATE, "utf-16")
    flags = ["--mode", "openai", "--max-model-len", 256, "--chat-template", template]
    with serve(folder, *flags, "--served-model-name", "small", "alias") as server:
        yield server


def post(server, route, prompt=COUNTING, **fields):
    given = {"messages": [{"role": "user", "content": prompt}]} if route == CHAT else {}
    defaults = {"temperature": 0, "max_tokens": 9}
    return server.post(route, (given or {"prompt": prompt}) | defaults | fields)


def answer(server, route, prompt=COUNTING, **fields):
    reply = post(server, route, prompt, **fields)
    assert reply.status == 200, reply.text
    [choice] = reply.json["choices"]
    return choice["message"]["content"] if route == CHAT else choice["text"], choice[
        "finish_reason"
    ]


both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@both_routes
def test_stopping(server, tokenizer, route):
    seven = tokenizer.token_to_id("7")
    assert answer(server, route) == (" 5, 6, 7,", "length")
    assert answer(server, route, stop_token_ids=[seven], ignore_eos=True) == (" 5, 6, ", "stop")
    kept = {"include_stop_str_in_output": True}
    assert answer(server, route, stop_token_ids=[seven], **kept) == (" 5, 6, 7", "stop")
    assert answer(server, route, stop=[", 6"], **kept) == (" 5, 6", "stop")
    assert answer(server, route, stop=[","], min_tokens=4) == (" 5, 6", "stop")


@both_routes
def test_min_tokens_holds_back_the_end_token(server, route):
    usage = post(server, route, logit_bias={"2": 100}, min_tokens=5).json["usage"]
    assert usage["completion_tokens"] == 6


@both_routes
def test_bad_words_and_allowed_tokens(server, tokenizer, route):
    prompt = "The capital of France is"
    assert "Paris" in answer(server, route, prompt)[0]
    assert "Paris" not in answer(server, route, prompt, bad_words=["Paris"])[0]
    text, _ = answer(server, route, bad_words=["6, 7"])
    assert text.startswith(" 5, 6, ") and "6, 7" not in text
    allowed = [tokenizer.token_to_id(digit) for digit in "01"]
    assert re.fullmatch("[01]{9}", answer(server, route, allowed_token_ids=allowed)[0])


@both_routes
def test_min_p_and_typical_p_narrow_the_sampling(server, route):
    hot = {"temperature": 5, "top_k": -1, "min_p": 0, "seed": 1}
    greedy, wild = answer(server, route), answer(server, route, **hot)
    assert wild != greedy == answer(server, route, **hot | {"min_p": 1})
    narrowest = hot | {"typical_p": 1e-9}
    assert (
        wild
        != answer(server, route, **narrowest)
        == answer(server, route, **narrowest | {"seed": 2})
    )


@both_routes
@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("json", FLAG, r'\{\s*"a"\s*:\s*(true|false)\s*\}'),
        ("json", json.dumps(FLAG), r'\{\s*"a"\s*:\s*(true|false)\s*\}'),
        ("regex", r"x\d{2}", "x[0-9]{2}"),
        ("choice", ["a.b/\\d (é)\n", "[c]|$"], r"a\.b/\\d \(é\)\n|\[c\]\|\$"),
        ("grammar", 'root ::= "<" item ">"\nitem ::= [a-c] | "(" root ")"', r"[<(]+[a-c][>)]+"),
        ("grammar", 'start: "x" DIGIT\nDIGIT: /[0-9]/', "x[0-9]"),
    ],
)
def test_structured_outputs_and_their_older_spellings(server, route, name, value, pattern):
    text, finish = answer(server, route, structured_outputs={name: value}, max_tokens=40)
    assert re.fullmatch(pattern, text) and finish == "stop"
    assert answer(server, route, **{f"guided_{name}": value}, max_tokens=40) == (text, finish)


@both_routes
def test_the_whitespace_of_json(server, tokenizer, route):
    likes_spaces = {"logit_bias": {str(tokenizer.token_to_id("Ġ")): 100}, "max_tokens": 40}
    compact = {"json": FLAG, "disable_any_whitespace": True}
    assert " " not in answer(server, route, structured_outputs=compact, **likes_spaces)[0]
    text, _ = answer(
        server, route, guided_json=FLAG, guided_whitespace_pattern="[ ]{0,2}", **likes_spaces
    )
    assert list(json.loads(text)) == ["a"] and "  " in text and "   " not in text
    assert answer(server, route, structured_outputs={"json_object": True})[0].startswith("{")


def test_only_openais_form_without_strict_takes_a_schema_that_is_enforced_in_part(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": True}

    def ask(**named):
        shape = {"type": "json_schema", "json_schema": {"schema": schema, **named}}
        return post(server, COMPLETIONS, response_format=shape, max_tokens=40)

    assert len(json.loads(ask().json["choices"][0]["text"])) <= 2
    tgis_form = post(server, COMPLETIONS, response_format={"type": "json", "value": schema})
    for reply in (ask(strict=True), tgis_form, post(server, COMPLETIONS, guided_json=schema)):
        assert (reply.status, "`uniqueItems` at #" in reply.json["error"]) == (422, True)


@both_routes
def test_prompt_logprobs_are_those_of_transformers(server, smollm, tokenizer, route):
    prompt = "The capital of France is Rome."
    ids = tokenizer.encode(prompt).ids
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    for top_n in (0, 2):
        reply = post(server, route, prompt, prompt_logprobs=top_n, max_tokens=1).json
        first, *positions = (reply if route == CHAT else reply["choices"][0])["prompt_logprobs"]
        assert first is None
        for token, entries, row in zip(ids[1:], positions, expected[:-1], strict=True):
            assert list(map(int, entries)) == list(
                dict.fromkeys([token, *row.topk(top_n)[1].tolist()])
            )
            for key, entry in entries.items():
                logprob = row[int(key)]
                assert entry["logprob"] == pytest.approx(logprob.item(), abs=0.02)
                assert (row > logprob + 0.04).sum() < entry["rank"] <= (row > logprob - 0.04).sum()
                assert entry["decoded_token"] == tokenizer.decode([int(key)])


@both_routes
def test_a_prompt_is_truncated_from_the_left(server, tokenizer, route):
    long = "word " * 400 + "\n" + COUNTING
    length = len(tokenizer.encode(COUNTING).ids)
    assert post(server, route, long).status == 422
    assert answer(server, route, long, truncate_prompt_tokens=length) == answer(server, route)
    usage = post(server, route, long, truncate_prompt_tokens=-1).json["usage"]
    assert usage["prompt_tokens"] == 256 - 9


@both_routes
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"min_p": 1.5}, "`min_p` is not valid"),
        ({"min_tokens": 10}, "`min_tokens` must be <= `max_tokens`"),
        ({"allowed_token_ids": []}, "`allowed_token_ids` is not valid"),
        ({"allowed_token_ids": [10**6]}, "`allowed_token_ids` has the token id"),
        ({"stop_token_ids": [10**6]}, "`stop_token_ids` has the token id"),
        ({"bad_words": [" "]}, "`bad_words` cannot hold an empty"),
        ({"truncate_prompt_tokens": 0}, "`truncate_prompt_tokens`"),
        ({"prompt_logprobs": 21}, "`prompt_logprobs`"),
        ({"prompt_logprobs": 1, "stream": True}, "`prompt_logprobs`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structured_outputs` must have one"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "together with `guided_choice`"),
        ({"guided_regex": "a", "response_format": {"type": "json"}}, "with `response_format`"),
        ({"guided_grammar": "root ::= missing"}, "`guided_grammar` is not valid GBNF"),
        ({"guided_grammar": "start: %json {}"}, "cannot use `%json`"),
        ({"guided_grammar": "a: b\n" * 501}, "at most 500 rules"),
    ],
)
def test_a_bad_field_is_named(server, route, fields, message):
    reply = post(server, route, **fields)
    assert (reply.status, message in reply.json["error"]) == (422, True), reply.text


@both_routes
def test_a_grammar_that_the_shard_refuses_is_named_and_the_longest_is_served(server, route):
    assert "`guided_regex` is not valid" in post(server, route, guided_regex="(").json["error"]
    chain = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(498)) + 'r498 ::= "b"\nroot ::= r0'
    assert set(answer(server, route, guided_grammar=chain)[0]) == {"a"}


def test_a_sampled_request_takes_what_it_leaves_unset_from_the_model(server):
    assert "default to temperature 0.5, top_k 3, min_p 0.01, from generation_config" in server.log
    assert "has a top_p that is not used" in server.log

    def texts(**fields):
        body = {"prompt": "Once", "max_tokens": 6, "seed": 1, "n": 8, **fields}
        return [choice["text"] for choice in server.post(COMPLETIONS, body).json["choices"]]

    assert texts() == texts(temperature=0.5, top_k=3, min_p=0.01)
    assert texts(temperature=2) == texts(temperature=2, top_k=3) != texts(temperature=2, top_k=-1)

    def first_alternatives(**parameters):
        asked = {"max_new_tokens": 1, "details": True, "top_n_tokens": 20, **parameters}
        reply = server.post("/generate", {"inputs": "Once I", "parameters": asked})
        return reply.json["details"]["top_tokens"][0]

    sampled = first_alternatives(do_sample=True)
    assert sum(math.exp(token["logprob"]) for token in sampled[:3]) == pytest.approx(1, abs=1e-4)
    assert len(first_alternatives()) == 20


def test_the_limits_admit_what_openais_callers_send(server):
    stops = [f"stop {n}" for n in range(16)]
    reply = post(server, COMPLETIONS, [[5, 6]] * 256, max_tokens=1, stop=stops, logprobs=20)
    assert (reply.status, len(reply.json["choices"])) == (200, 256)


def test_alternatives_that_are_parts_of_a_character_stay_apart(server, tokenizer):
    prompt = tokenizer.encode("😀😃😄😁").ids[:-1]
    [choice] = post(server, COMPLETIONS, prompt, max_tokens=1, logprobs=20).json["choices"]
    [token], [top] = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    assert re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", token)
    assert (len(top), top[token]) == (20, choice["logprobs"]["token_logprobs"][0])


def test_the_routes_of_a_remote_tokenizer(server, tokenizer):
    text = "é😀 a<|im_end|>"
    ids = tokenizer.encode(text).ids
    reply = server.post("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert reply.json == {"count": len(ids), "max_model_len": 256, "tokens": ids}
    chat = {"messages": [{"role": "user", "content": COUNTING}]}
    assert server.post("/tokenize", chat).json["tokens"] == tokenizer.encode(COUNTING).ids
    assert server.post("/detokenize", {"tokens": ids}).json == {"prompt": text}
    refusal = server.post("/detokenize", {"tokens": [10**6]})
    assert (refusal.status, "`tokens` has the token id" in refusal.json["error"]) == (422, True)
    info = server.get("/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", TEMPLATE)


def test_the_served_names(server):
    listed = server.get("/v1/models").json["data"]
    assert [(each["id"], each["max_model_len"]) for each in listed] == [
        ("small", 256),
        ("alias", 256),
    ]
    assert post(server, CHAT).json["model"] == server.get("/info").json["model_id"] == "small"
    # With `adapter_source`, any other name would be an adapter to fetch.
    assert post(server, CHAT, model="alias", adapter_source="local").json["model"] == "alias"


def test_unknown_fields_are_logged_once_and_within_a_bound(server):
    for _ in range(2):
        post(server, CHAT, use_beam_search="secret", unset=None, **{"two\nlines": 1})
    assert server.log.count("unknown field 'use_beam_search'") == 1
    assert "'two\\nlines'" in server.log
    assert "secret" not in server.log and "unset" not in server.log
    post(server, CHAT, user="me", prompt_cache_key="chat-1", client_metadata={"turn": 1})
    assert server.log.count("have the unknown field") == 2
    for start in (0, 1000):
        post(server, COMPLETIONS, **{f"field_{start + n}": 1 for n in range(1000)})
    assert server.log.count("have the unknown field") == MAX_LOGGED_NAMES
