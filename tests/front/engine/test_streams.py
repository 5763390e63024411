"""Limits, cancellation and metrics, through a real server on a fake shard."""

import threading
from contextlib import contextmanager

import pytest

from tests.support.completions import at_once, body, generate, send
from tests.support.fake_shard import Fake, continuation
from tests.support.server import serve, wait_for

DOLLAR = 3  # GPT-2's id for "$"


@pytest.fixture(scope="module")
def server(gpt2):
    """It runs one request at a time, and keeps a result back as a GPU does."""
    fake = Fake(max_step_tokens=32, slots=1, holds_back=True, fail_on=DOLLAR)
    flags = ("--max-concurrent-requests", 2, "--max-input-tokens", 900, "--max-total-tokens", 1000)
    with serve(gpt2, *flags, fake=fake) as server:
        yield server


def is_idle(server):
    metrics = server.metrics()
    names = ("tgi_kv_cache_usage", "tgi_queue_size", "tgi_batch_current_size")
    return not any(metrics[name] for name in names)


def steps(server):
    metrics = server.metrics()
    return sum(metrics[f'tgi_batch_inference_count{{method="{m}"}}'] for m in ("prefill", "decode"))


@contextmanager
def running(server, path, payload):
    """A request that has a batch slot, and cannot finish since the shard is frozen. It hangs up."""
    generate(server, "!", 1)  # which leaves room for a step in flight
    with server.paused():
        with send(server, path, payload):
            wait_for(lambda: server.metrics()["tgi_batch_current_size"])
            yield
        wait_for(lambda: is_idle(server))


def test_tokens_are_the_shards(server):
    assert [id for id, _ in generate(server, "!", 20)] == continuation([0], 20)


@pytest.mark.parametrize(
    ("words", "count", "message"),
    [
        (
            10,
            995,
            "`inputs` tokens + `max_new_tokens` must be <= 1000. "
            "Given: 10 `inputs` tokens and 995 `max_new_tokens`",
        ),
        (901, 1, "`inputs` must have less than 900 tokens. Given: 901"),
        (0, 1, "`inputs` cannot be empty"),
    ],
)
def test_lengths_are_refused_in_tgis_words(server, words, count, message):
    reply = server.post("/generate", body(" a" * words, count))
    assert (reply.status, reply.json["error"]) == (422, f"Input validation error: {message}")


def test_a_very_large_max_new_tokens_is_cut_to_what_fits(server):
    assert len(generate(server, " a" * 900, 5000)) == 100


@pytest.mark.parametrize(
    "fields", [{"prompt": [1, 50257]}, {"prompt": "a", "logit_bias": {"50257": 1}}]
)
def test_an_id_outside_the_vocabulary_is_refused(server, fields):
    reply = server.post("/v1/completions", {"max_tokens": 1, **fields})
    assert reply.status == 422 and "50257" in reply.text


def test_a_number_too_large_for_the_wire_is_refused(server):
    reply = server.post("/generate", body("a", 1, top_k=1 << 70))
    assert (reply.status, reply.json["error_type"]) == (422, "validation")
    assert "top_k" in reply.json["error"] and "2147483647" in reply.json["error"]
    assert [id for id, _ in generate(server, "!", 3)] == continuation([0], 3)


def test_a_row_that_fails_fails_only_its_request(server):
    bad, good = at_once(lambda text: server.post("/generate", body(text, 5)), ["$", "!"])
    assert (bad.status, bad.json["error_type"], good.status) == (424, "generation", 200)


def test_overload_is_refused_at_once(server):
    with running(server, "/generate", body("a", 9)), send(server, "/generate", body("b", 9)):
        wait_for(lambda: server.metrics()["tgi_queue_size"])
        for reply in at_once(lambda _: server.post("/generate", body("c", 1)), range(8)):
            assert reply.status == 429 and reply.headers["Retry-After"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize("prompt", ["a", " b" * 899], ids=["decode", "prefill"])
def test_work_stops_when_the_client_leaves(server, path, prompt):
    with running(server, path, body(prompt, 100)):
        finished = server.metrics()["tgi_request_generated_tokens_count"]
    generate(server, "!", 1)  # it would wait for the one slot
    assert server.metrics()["tgi_request_generated_tokens_count"] == finished + 1


def test_a_client_that_leaves_the_queue_is_never_run(server):
    with running(server, "/generate", body("a", 9)):
        admitted = server.metrics()["tgi_request_input_length_count"]
        with send(server, "/generate", body("b", 10)):
            wait_for(lambda: server.metrics()["tgi_queue_size"])
        wait_for(lambda: not server.metrics()["tgi_queue_size"])
    generate(server, "!", 1)
    assert server.metrics()["tgi_request_input_length_count"] == admitted + 1


def test_health_answers_through_a_long_prefill(server):
    worker = threading.Thread(target=generate, args=(server, " c" * 900, 50))
    with server.paused():
        worker.start()
        wait_for(server.num_in_scheduler)
        assert server.get("/health").status == 200 and worker.is_alive()
    worker.join()


def test_metrics_count_tokens_and_prefix_hits(server):
    before = server.metrics()
    for _ in range(2):
        generate(server, " d" * 40, 5)
    after = server.metrics()
    grown = {
        "request_input_length_sum": 80,
        "request_generated_tokens_sum": 10,
        "request_time_to_first_token_duration_count": 2,
        "request_inter_token_duration_count": 8,
        "prefix_cache_query_tokens": 80,
        "prefix_cache_hit_tokens": 32,
    }
    assert {name: after[f"tgi_{name}"] - before[f"tgi_{name}"] for name in grown} == grown


def test_a_reader_that_never_reads_is_cut_off_and_stalls_nobody(gpt2):
    fake = Fake(max_length=2_000_000, blocks=125_000, max_drafts=15)
    with serve(gpt2, fake=fake) as server, send(server, "/generate_stream", body("a", 1_900_000)):
        wait_for(lambda: steps(server))
        assert len(generate(server, "b", 10)) == 10
        wait_for(lambda: is_idle(server))
        assert server.metrics()["tgi_request_generated_tokens_count"] == 1
