"""A hybrid model with Qwen3.5's chat template behind the real server, on two shards."""

import json
from itertools import islice

import pytest
from tokenizers import Tokenizer

from tests.models.rows.table import ROWS
from tests.support.caps import kill_shard, restarts
from tests.support.completions import at_once, generate, stream, tokens_of
from tests.support.server import serve
from tests.support.tiny import VOCAB_SIZE, make_tiny

pytestmark = pytest.mark.slow

BLOCK = 32
QUESTION = "Once upon a time there was a small model that counted one, two, three. "
SPECIAL = ["<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared):
    family, changes, _ = ROWS["qwen3_5"]
    changes = changes | {"vocab_size": VOCAB_SIZE + len(SPECIAL + MARKERS)}
    folder = make_tiny(tmp_path_factory.mktemp("hybrid"), family, **changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = (shared / "data/templates/Qwen3.5-4B.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--num-shard", 2, "--state-cache-size", 12, "--max-best-of", 4)
    with serve(folder, "--device", "cpu", *flags) as server:
        yield server


def post(server, path, **body):
    reply = server.post(path, {"model": "tgi", "temperature": 0} | body)
    assert reply.status == 200, reply.text
    return reply.json


def complete(server, messages, **fields):
    fields = {"max_tokens": 40, "logprobs": True, "ignore_eos": True} | fields
    return post(server, "/v1/chat/completions", messages=messages, **fields)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


# Each route's way of asking. It returns the prompt's length, and how much of it was cached.
def chat(server, messages, **fields):
    reply = complete(server, messages, max_tokens=2, **fields)
    return reply["usage"]["prompt_tokens"], cached_tokens(reply)


def chat_without_thinking(server, messages):
    return chat(server, messages, chat_template_kwargs={"enable_thinking": False})


def responses(server, messages):
    usage = post(server, "/v1/responses", input=messages, max_output_tokens=16)["usage"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def anthropic(server, messages):
    usage = post(server, "/v1/messages", messages=messages, max_tokens=2)["usage"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


@pytest.mark.parametrize("ask", [chat, chat_without_thinking, responses, anthropic])
def test_a_second_turn_hits_although_the_history_drops_the_think_tag(server, ask):
    def opening(mark, padding):
        return [{"role": "user", "content": f"{mark}{ask.__name__} {QUESTION}#{'#' * padding}"}]

    # The worst case: the prompt's last block boundary lies after `<think>`.
    messages = opening("2", (1 - ask(server, opening("1", 0))[0]) % BLOCK)
    length, cached = ask(server, messages)
    assert (length % BLOCK, cached) == (1, 0)
    messages += [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Why?"}]
    assert ask(server, messages)[1] == length - 1 - BLOCK > 0


def test_a_continued_answer_hits_at_its_end(server):
    text = "#" * 40
    ids = [token["id"] for token in server.post("/tokenize", {"inputs": text}).json]
    ids += [token for token, _ in generate(server, text, 90)]
    reply = post(server, "/v1/completions", prompt=[*ids, 5, 6], max_tokens=1)
    assert cached_tokens(reply) == 128


def test_a_system_prompt_is_hit_once_two_chats_have_branched_after_it(server):
    def ask(question):
        system = {"role": "system", "content": 6 * QUESTION}
        return chat(server, [system, {"role": "user", "content": 50 * question}])

    before = server.metrics()["tgi_prefix_cache_recomputed_tokens"]
    (_, first), (length, second), (_, third) = map(ask, "123")
    assert (first, second) == (0, 0) and length - 70 - BLOCK < third < length - 50
    assert server.metrics()["tgi_prefix_cache_recomputed_tokens"] - before == third


def test_choices_and_more_requests_than_states_get_their_own_answers(server):
    messages = [{"role": "user", "content": f"4{4 * QUESTION}"}]
    [alone] = complete(server, messages)["choices"]
    for reply in at_once(lambda _: complete(server, messages, n=4), range(4)):
        assert [choice["logprobs"] for choice in reply["choices"]] == 4 * [alone["logprobs"]]
    assert "up to 9 sequences run at once" in server.log


def test_a_hit_answers_as_a_shard_with_an_empty_cache_does(server):
    messages = [{"role": "user", "content": f"5{5 * QUESTION}"}]
    complete(server, messages)
    messages += [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Why?"}]
    warm = complete(server, messages)

    kill_shard(server, rank=1)
    cold = complete(server, messages)
    assert cached_tokens(warm) > cached_tokens(cold) == 0
    assert warm["choices"] == cold["choices"]


def test_a_stream_carries_on_through_a_killed_shard(server):
    expected, before = generate(server, QUESTION, 400), restarts(server)
    events = stream(server, QUESTION, 400)
    head = list(islice(events, 10))
    kill_shard(server)
    assert tokens_of([*head, *events]) == expected
    assert restarts(server) == before + 1
