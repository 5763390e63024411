"""Real weights: two shards against one, a killed shard, and a link that is cut."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest

from tests.support.completions import at_once, body, generate, stream, tokens_of
from tests.support.server import Command, Server, is_alive, serve, wait_for

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "One, two, three, four, five, six. " * 6,
]
TOLERANCE = 0.02
CLONE_NEWNET = 0x40000000


def scores(server):
    """For each prompt, its tokens and a greedy answer's, as (id, logprob)."""

    def score(prompt):
        reply = server.post("/generate", body(prompt, 8, decoder_input_details=True))
        details = reply.json["details"]
        return [(t["id"], t["logprob"]) for t in details["prefill"][1:] + details["tokens"]]

    return [pair for tokens in at_once(score, PROMPTS) for pair in tokens]


def assert_close(got, expected):
    assert [id for id, _ in got] == [id for id, _ in expected]
    assert [p for _, p in got] == pytest.approx([p for _, p in expected], abs=TOLERANCE)


@pytest.fixture(scope="module")
def gpt2_scores(gpt2):
    with serve(gpt2, "--device", "cpu") as server:
        return scores(server)


@pytest.fixture(scope="module")
def smollm_server(smollm):
    with serve(smollm, "--device", "cpu") as server:
        yield server


def test_two_shards_of_gpt2_match_one(gpt2, gpt2_scores):
    with serve(gpt2, "--device", "cpu", "--num-shard", 2) as server:
        assert len(server.shards()) == 2
        assert_close(scores(server), gpt2_scores)


def test_two_uneven_shards_of_smollm_match_one(smollm, smollm_server):
    with serve(smollm, "--device", "cpu", "--num-shard", 2) as server:
        assert_close(scores(server), scores(smollm_server))


def test_streams_resume_with_the_very_tokens_after_a_kill(smollm_server):
    server = smollm_server
    sampled = {"do_sample": True, "seed": 7, "temperature": 1.2, "repetition_penalty": 1.2}
    kinds = [{}, sampled, {"grammar": {"type": "regex", "value": "([a-z]+ ){200}"}}]
    expected = at_once(lambda kind: generate(server, "Once upon a time", 120, **kind), kinds)
    streams = [stream(server, "Once upon a time", 8000, **kind) for kind in kinds]
    heads = at_once(lambda events: list(islice(events, 3)), streams)
    server.shards()[0].kill()
    got = [[*head, *islice(events, 117)] for head, events in zip(heads, streams, strict=True)]
    wait_for(lambda: server.metrics()['tgi_batch_inference_failure{method="decode"}'])
    for events in streams:
        events.close()
    assert list(map(tokens_of, got)) == expected


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextmanager
def two_hosts():
    """The names of two new network namespaces, at 10.77.0.1 and .2 on a link named `wire`."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"tgi-py-{os.getpid()}-{side}" for side in "ab"]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
        except subprocess.CalledProcessError:
            pytest.skip("this machine does not allow network namespaces")
        peer = ("peer", "name", "wire", "netns", names[1])
        ip("-n", names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", name, "link", "set", "dev", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def inside(namespace, function):
    """Runs it on a thread whose sockets, threads and children are in the namespace."""

    def enter():
        with open(f"/run/netns/{namespace}") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) == 0
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(enter).result()


@pytest.mark.slow
def test_two_hosts_match_one_and_a_cut_link_fails_requests_clearly(gpt2, gpt2_scores):
    env = {"MASTER_ADDR": "10.77.0.1", "WORLD_SIZE": 2, "SHARD_SECRET": "a secret of the test"}
    flags = ("--num-shard", 1, "--shard-timeout", 10)

    def scenario():
        there = {"env": env | {"RANK": 1}, "prefix": ("ip", "netns", "exec", far)}
        with (
            Command("shard", *flags, **there) as other,
            Server(gpt2, "--device", "cpu", *flags, env=env) as server,
        ):
            wait_for(server.healthy)
            assert_close(scores(server), gpt2_scores)
            shards = server.shards() + other.shards()
            events = stream(server, "Once upon a time", 1000)
            next(events)
            ip("-n", far, "link", "set", "dev", "wire", "down")
            assert "did not join again" in list(events)[-1]["error"]
            assert server.wait() == 1 and "[hosts-missing]" in server.log
            wait_for(lambda: not any(map(is_alive, shards)))

    with two_hosts() as (near, far):
        inside(near, scenario)
