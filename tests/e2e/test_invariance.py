"""On the CPU, nothing that the server does around a request changes a bit of its answer."""

import pytest

from tests.e2e.prompts import LONG, SHORT
from tests.support.server import serve

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
SHARED = LONG[0][0][:400]
PROMPTS = [
    *SHORT[1:4],
    SHORT[10],
    SHORT[12],
    SHARED + " In short,",
    SHARED + " For example",
    SHARED,
]
BODIES = [
    {
        "inputs": prompt,
        "parameters": {"max_new_tokens": 64, "details": True, "top_n_tokens": 2}
        | (SAMPLED | {"seed": index} if index % 2 else {}),
    }
    for index, prompt in enumerate(PROMPTS)
]
PLAIN = ("--speculate", 0, "--prefix-caching", "false")


def answer(server, body):
    reply = server.post("/generate", body)
    assert reply.status == 200, reply.text
    body = reply.json
    del body["details"]["skipped_tokens"]  # it counts the accepted drafts
    return body


def answers_in_a_batch(server):
    return server.together(lambda body: answer(server, body), BODIES)


@pytest.fixture(scope="module")
def alone(smollm):
    with serve(smollm, "--device", "cpu", *PLAIN) as server:
        return [answer(server, body) for body in BODIES]


def test_the_answer_is_sensible(alone):
    assert "blue" in alone[1]["generated_text"].lower()
    assert alone[0]["generated_text"].startswith(" Paris")


def test_in_a_batch_with_drafts_and_cached_prefixes(smollm, alone):
    with serve(smollm, "--device", "cpu") as server:
        assert answers_in_a_batch(server) == alone
        assert [answer(server, body) for body in BODIES[3:6]] == alone[3:6]
        metrics = server.metrics()
    assert metrics["tgi_prefix_cache_hit_tokens"] > 0
    # Both outcomes of a draft were compared: accepted, and rejected and rolled back.
    accepted = metrics["tgi_speculation_accepted_tokens"]
    assert 0 < accepted < metrics["tgi_speculation_drafted_tokens"]


def test_chunked_and_preempted_on_one_thread(smollm, alone):
    tight = ("--max-batch-prefill-tokens", 23, "--max-batch-total-tokens", 192, "--threads", 1)
    with serve(smollm, "--device", "cpu", *PLAIN, *tight) as server:
        assert answers_in_a_batch(server) == alone
        assert server.metrics()["tgi_preemption_count"] > 0
