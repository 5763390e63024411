"""`priority`, `cache_salt` and the shared prefill budget, through a running server."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.caps import MIB, serve_capped
from tests.support.fake_shard import Fake
from tests.support.server import wait_for

PROMPT = "word " * 100
CHAT = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def server(smollm):
    fake = Fake(
        step_seconds=0.002, slots=2, max_length=2_000_000, blocks=250_000, max_step_tokens=64
    )
    with serve_capped(smollm, fake=fake, max_bytes=1000 * MIB) as server:
        yield server


def completion(prompt, max_tokens, **fields):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0} | fields


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", lambda salt: completion(PROMPT, 1, **salt)),
        ("/v1/chat/completions", lambda salt: {"messages": CHAT, "max_tokens": 1} | salt),
        ("/v1/messages", lambda salt: {"messages": CHAT, "max_tokens": 1} | salt),
        ("/v1/responses", lambda salt: {"input": CHAT, "max_output_tokens": 16} | salt),
        ("/generate", lambda salt: {"inputs": PROMPT, "parameters": {"max_new_tokens": 1} | salt}),
    ],
)
def test_callers_with_different_salts_share_nothing(server, path, body):
    def hits(salt):
        before = server.metrics()["tgi_prefix_cache_hit_tokens"]
        assert server.post(path, body({"cache_salt": salt + path})).status == 200
        return server.metrics()["tgi_prefix_cache_hit_tokens"] - before

    assert [hits(salt) > 0 for salt in "aba"] == [False, False, True]


def test_an_urgent_request_is_served_while_one_client_holds_every_slot(server):
    endless = completion(["a", "b", "c"], 1_000_000, stream=True)
    with closing(server.stream("/v1/completions", endless)) as events:
        next(events)
        reply = server.post("/v1/completions", completion("d", 3, priority=-1))
        assert reply.json["usage"]["completion_tokens"] == 3
        assert server.num_in_scheduler() == 3


def test_a_short_prompt_is_answered_while_a_long_one_is_computed(server):
    wait_for(lambda: not server.num_in_scheduler())
    connection = HTTPConnection("127.0.0.1", server.port)
    with closing(connection):
        # Thousands of steps, of which the short prompt takes a few.
        connection.request("POST", "/v1/completions", json.dumps(completion([7] * 600_000, 1)))
        wait_for(server.num_in_scheduler)
        assert server.post("/v1/completions", completion([8], 1)).status == 200
        assert server.num_in_scheduler() == 1
