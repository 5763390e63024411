"""A hybrid model behind the real server, on two shards: a chat's turns, and a crash."""

from itertools import islice

import pytest

from tests.models.rows.table import ROWS
from tests.support.completions import generate, stream, tokens_of
from tests.support.server import serve, wait_for
from tests.support.tiny import CHAT_TEMPLATE, make_tiny

pytestmark = pytest.mark.slow

# As Qwen3.5's, its generation prompt ends in tokens that the history leaves out.
TEMPLATE = CHAT_TEMPLATE + "{% if add_generation_prompt %}<pad>\n{% endif %}"
QUESTION = "Once upon a time there was a small model that counted one, two, three. "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    family, changes, _ = ROWS["qwen3_5"]
    folder = make_tiny(tmp_path_factory.mktemp("hybrid"), family, **changes)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--device", "cpu", "--num-shard", 2) as server:
        yield server


def ask(server, messages):
    """The answer with its logprobs, the prompt's length, and how much of that was cached."""
    body = {"messages": messages, "max_tokens": 40, "temperature": 0, "logprobs": True}
    reply = server.post("/v1/chat/completions", body | {"ignore_eos": True})
    assert reply.status == 200, reply.text
    usage = reply.json["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return reply.json["choices"][0], usage["prompt_tokens"], cached


def test_a_second_turn_skips_the_first_and_answers_as_if_it_had_not(server):
    chat = [{"role": "user", "content": 5 * QUESTION}]
    _, first_length, _ = ask(server, chat)
    chat += [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Why?"}]
    answer, _, cached = ask(server, chat)
    assert cached == (first_length - 8) // 32 * 32 > 0

    server.shards()[1].kill()  # which empties the cache
    wait_for(lambda: not server.healthy())
    uncached_answer, _, cached = ask(server, chat)
    assert (uncached_answer, cached) == (answer, 0)


def test_a_stream_carries_on_through_a_killed_shard(server):
    expected, before = generate(server, QUESTION, 400), server.metrics()["tgi_shard_restart_count"]
    events = stream(server, QUESTION, 400)
    head = list(islice(events, 10))
    server.shards()[0].kill()
    assert tokens_of([*head, *events]) == expected
    assert server.metrics()["tgi_shard_restart_count"] == before + 1
