"""Unread logs, huge bodies, idle connections and a drain, against a real front."""

import json
import os
import re
import socket
import sys
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from tests.support import agent_model
from tests.support.adapters import write_random
from tests.support.caps import MIB, restarts, serve_capped
from tests.support.completions import at_once, body, generate, send
from tests.support.fake_shard import Fake
from tests.support.server import wait_for
from tests.support.tiny import CONFIGS

pytestmark = pytest.mark.timeout(400)

KEY = {"Authorization": "Bearer the-secret"}
HUGE_CHAT = {"messages": [{"role": "user", "content": "7" * 1_990_000}]}
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
MAX_FILES = 128
WITH_FEW_FILES = (
    *(sys.executable, "-c"),
    f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, ({MAX_FILES},) * 2);"
    "os.execv(sys.argv[1], sys.argv[1:])",
)


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    """It has a key, few files, and a folder of adapters that is allowed through a symlink."""
    root = tmp_path_factory.mktemp("adapters")
    write_random(root / "real/a", CONFIGS["llama"] | {"model_type": "llama"})
    for name in ("allowed", "other"):
        (root / name).symlink_to(root / "real")
    flags = ("--api-key", "the-secret", "--allow-adapters-from", root / "allowed")
    flags += ("--lora-adapters", f"sql={root / 'real/a'}", "--max-concurrent-requests", 4)
    options = {"fake": Fake(adapter_slots=1), "prefix": WITH_FEW_FILES, "grpc": True}
    with serve_capped(tiny_llama, *flags, **options, max_bytes=500 * MIB) as server:
        server.root = root
        yield server
        assert "Traceback" not in server.log


def answer(server, **fields):
    reply = server.post("/v1/chat/completions", HI | {"logprobs": True} | fields, KEY)
    assert reply.status == 200, reply.text
    return reply.json["choices"]


def test_an_unread_log_loses_lines_counts_them_and_stops_nothing(tiny_llama):
    (reader, writer), fake = os.pipe(), Fake(adapter_slots=1)
    with (
        open(reader, "rb") as log,
        serve_capped(tiny_llama, fake=fake, stderr=writer, max_bytes=500 * MIB) as server,
    ):
        os.close(writer)
        wordy = body("a", 1, adapter_id="🙂" * 1000)  # its line in the log has this name

        def overflow():
            before = server.metrics()["tgi_log_dropped_lines"]
            while server.metrics()["tgi_log_dropped_lines"] == before:
                for _ in range(100):
                    assert server.post("/generate", wordy).status == 424

        overflow()
        assert generate(server, "a", 3)
        assert next(line for line in log if re.search(rb"\d+ log lines were dropped", line))
        overflow()
        server.process.terminate()
        assert server.wait(60) == 0


def test_keyless_callers_are_answered_from_a_small_budget_of_their_own(server):
    assert server.post("/chat_tokenize", HI).json["tokenize_response"]
    data = json.dumps(HUGE_CHAT).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as caller:  # refused by its headers
        caller.sendall(b"POST /chat_tokenize HTTP/1.1\r\nHost: a\r\n")
        caller.sendall(b"Content-Length: %d\r\n\r\n" % len(data))
        assert caller.recv(12) == b"HTTP/1.1 413"
    largest = {"messages": [{"role": "user", "content": "7" * 250_000}]}
    wait_for(lambda: server.post("/chat_tokenize", largest).status == 429)
    assert server.get("/live").status == server.post("/chat_tokenize", HI, KEY).status == 200
    assert answer(server)


def test_huge_chats_are_refused_before_they_are_tokenised(server):
    replies = at_once(lambda _: server.post("/v1/chat/completions", HUGE_CHAT, KEY), range(4))
    for reply in replies:
        assert reply.status == 422 and "maximum context length" in reply.text
        assert int(re.search(r"Given: (\d+) or more", reply.text)[1]) < 100_000


@pytest.mark.slow
def test_four_huge_chats_to_tokenise_stay_within_the_cap_on_memory(server):
    replies = at_once(lambda _: server.post("/chat_tokenize", HUGE_CHAT, KEY), range(4))
    assert all(reply.status == 422 and "1048576 tokens" in reply.text for reply in replies)


def test_a_large_reply_is_whole(server):
    reply = server.post("/tokenize", {"inputs": "7é" * 10_000}, KEY).json
    assert len(reply) >= 30_000 and reply[-1]["stop"] == 30_000


@pytest.mark.parametrize("port", ["port", "grpc_port"])
def test_idle_connections_leave_a_reserve_for_probes_and_a_restart(server, port):
    expected, before = answer(server), restarts(server)
    with ExitStack() as idle:
        for _ in range(2 * MAX_FILES):
            idle.enter_context(socket.create_connection(("127.0.0.1", getattr(server, port))))
        wait_for(lambda: server.front.num_fds() > MAX_FILES // 2)
        server.shards()[0].kill()
        wait_for(lambda: server.get("/live").status == 200 and restarts(server) > before)
        assert answer(server) == expected
    assert "Too many open files" not in server.log


def test_model_names_an_adapter_through_any_symlink_and_a_misspelt_one_is_warned_of(server):
    adapted = answer(server, model="sql")
    assert adapted != answer(server)
    for folder in ("allowed", "real", "other"):
        assert answer(server, model=str(server.root / folder / "a")) == adapted
    assert answer(server, model="sqll") == answer(server)
    assert server.log.count("the model 'sqll', which is no adapter") == 1


def test_a_strict_server_refuses_a_model_that_it_does_not_have(tiny_llama):
    flags = ("--strict-model-name", "--served-model-name", "tiny")
    with serve_capped(tiny_llama, *flags, fake=Fake(), max_bytes=500 * MIB) as server:
        assert answer(server, model="tiny") == answer(server)
        for path in ("/v1/chat/completions", "/v1/messages"):
            reply = server.post(path, HI | {"model": "tinny"})
            assert reply.status == 404 and "'tinny' does not exist" in reply.text


@pytest.mark.slow
def test_sigterm_lets_an_auto_tool_request_finish(tmp_path):
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": agent_model.CITY}}
    chat = {"messages": [{"role": "user", "content": "Say think"}], "tools": [tool]}
    model, flags = agent_model.write(tmp_path), ("--kernels", "reference", "--max-batch-size", 4)
    with serve_capped(model, *flags, max_bytes=1500 * MIB) as server:
        with server.paused():  # so its grammar is not even compiled yet
            caller = send(server, "/v1/chat/completions", chat)
            wait_for(lambda: server.metrics()["tgi_request_count"])
            server.process.terminate()
            wait_for(lambda: server.get("/health").status == 503)
        with caller, HTTPResponse(caller) as reply:
            reply.begin()
            [call] = json.load(reply)["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == agent_model.ARGUMENTS
        assert server.wait() == 0
