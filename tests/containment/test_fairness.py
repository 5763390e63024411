"""`priority`, `cache_salt` and the shared prefill budget, through a running server."""

from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.caps import MIB, kill_shard, restarts, serve_capped
from tests.support.completions import body, send
from tests.support.fake_shard import Fake
from tests.support.server import wait_for

pytestmark = pytest.mark.timeout(400)

HANGS = 40_000  # a token that the shard never gets past, so an order needs no clock to show it
PROMPT = "word " * 100
CHAT = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def server(smollm):
    fake = Fake(step_seconds=0.002, slots=2, max_length=2_000_000, blocks=250_000, hang_on=HANGS)
    with serve_capped(smollm, "--shard-timeout", 600, fake=fake, max_bytes=1000 * MIB) as server:
        yield server


def completion(prompt, max_tokens, **fields):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0} | fields


@pytest.mark.parametrize(
    ("path", "request_with"),
    [
        ("/v1/completions", lambda salt: completion(PROMPT, 1, **salt)),
        ("/v1/chat/completions", lambda salt: {"messages": CHAT, "max_tokens": 1} | salt),
        ("/v1/messages", lambda salt: {"messages": CHAT, "max_tokens": 1} | salt),
        ("/v1/responses", lambda salt: {"input": CHAT, "max_output_tokens": 16} | salt),
        ("/generate", lambda salt: {"inputs": PROMPT, "parameters": {"max_new_tokens": 1} | salt}),
        ("/", lambda salt: {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}} | salt),
    ],
)
def test_callers_with_different_salts_share_nothing(server, path, request_with):
    def hits(salt):
        before = server.metrics()["tgi_prefix_cache_hit_tokens"]
        assert server.post(path, request_with({"cache_salt": salt + path})).status == 200
        return server.metrics()["tgi_prefix_cache_hit_tokens"] - before

    assert [hits(salt) > 0 for salt in "aba"] == [False, False, True]


def test_an_urgent_request_is_served_while_one_client_holds_every_slot(server):
    endless = completion(["a", "b", "c"], 1_000_000, stream=True)
    with closing(server.stream("/v1/completions", endless)) as events:
        next(events)
        reply = server.post("/v1/completions", completion("d", 3, priority=-1))
        assert reply.json["usage"]["completion_tokens"] == 3
        assert server.num_in_scheduler() == 3


@contextmanager
def queued(server, *bodies):
    """Gives their callers. All are queued in order before any runs. The shard ends up hung."""
    wait_for(lambda: not server.num_in_scheduler())
    with ExitStack() as open_sockets:
        with server.paused():
            callers = []
            for each in bodies:
                callers.append(open_sockets.enter_context(send(server, "/v1/completions", each)))
                wait_for(lambda: server.num_in_scheduler() == len(callers))
        yield callers
    wait_for(lambda: not server.num_in_scheduler())
    kill_shard(server)


def test_a_short_prompt_is_answered_before_a_tenth_of_a_long_one_is_computed(server):
    long = [7] * 2400 + [HANGS] + [7] * 21_599
    with queued(server, completion(long, 1), completion([8], 1)) as (_, short):
        assert short.recv(12) == b"HTTP/1.1 200"


def test_a_request_is_not_starved_by_more_urgent_ones(server):
    urgent = [completion([7], 2)] * 30 + [completion([HANGS], 2)]
    with queued(server, *urgent[:4], completion([8], 2, priority=9), *urgent[4:]) as callers:
        assert callers[4].recv(12) == b"HTTP/1.1 200"


def test_a_waiting_request_keeps_its_grammar_while_others_flood_the_cache(server):
    """The fake shard dies at a request whose grammar it does not hold."""

    def with_grammar(pattern):
        return send(server, "/generate", body("a", 1, grammar={"type": "regex", "value": pattern}))

    before = restarts(server)
    with send(server, "/v1/completions", completion(["a", "b"], 1_000_000)):
        wait_for(lambda: server.num_in_scheduler() == 2)
        waiting = with_grammar("kept")
        for batch in range(3):
            wait_for(lambda: server.num_in_scheduler() == 3)
            with ExitStack() as others:
                for number in range(100):
                    others.enter_context(with_grammar(f"{batch} {number}"))
                wait_for(lambda: server.num_in_scheduler() == 103)
    with waiting:
        assert waiting.recv(12) == b"HTTP/1.1 200" and restarts(server) == before
