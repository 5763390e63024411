"""Keys, CORS, overload, and callers that are slow or gone."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import islice

import psutil
import pytest

from tests.front.api.scripts import ask
from tests.support.server import PATIENCE, wait_for

SHORT = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
ENDLESS = {"inputs": "Hi", "parameters": {"max_new_tokens": 4000}}


def connect(server, data):
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    sock.sendall(data)
    return sock


def begin(server, path, body):
    """A connection whose request has been sent, and whose reply is unread."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", path, json.dumps(body), server.key)
    return closing(connection)


def read_reply(sock):
    with closing(http.client.HTTPResponse(sock)) as response:
        response.begin()
        return response.status, json.load(response)


def running_and_queued(server):
    metrics = server.metrics()
    return metrics["tgi_batch_current_size"], metrics["tgi_queue_size"]


def test_every_route_that_generates_needs_the_key(guarded):
    paths = guarded.get("/api-doc/openapi.json").json["paths"]
    posts = {path for path in paths if "post" in paths[path]} - {"/chat_tokenize", "/adapters"}
    for path in posts:
        for wrong in ["", "Bearer", "Bearer the-api-secre", "Basic the-api-secret", "Bearer é"]:
            reply = guarded.post(path.replace("{", "").replace("}", ""), SHORT, auth(wrong))
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert guarded.post("/generate", SHORT, auth("bearer the-api-secret")).status == 200
    for path in ("/health", "/live", "/info", "/metrics", "/v1/models", "/docs"):
        reply = guarded.get(path)
        assert (reply.status, "the-api-secret" in reply.text) == (200, False)


def auth(value):
    return {"Authorization": value}


def test_secrets_and_prompts_reach_no_log(guarded):
    private = {"inputs": "private words", "parameters": {"api_token": "private-token"}}
    for change in ({"max_new_tokens": 1}, {"grammar": {"type": "private"}}):
        guarded.post(
            "/generate", private | {"parameters": private["parameters"] | change}, guarded.key
        )
    with connect(guarded, b"GET / HTTP/1.1\r\nAuthorization: private\0key\r\n\r\n") as sock:
        status, body = read_reply(sock)
    assert (status, body["error_type"]) == (400, "malformed_request")
    for word in ("private", "the-api-secret", "Traceback"):
        assert word not in guarded.log + str(body)


def test_cors_allows_any_origin_or_those_listed(guarded, faked):
    def preflight(server, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asked["Access-Control-Request-Headers"] = "authorization"
        return server.request("OPTIONS", "/generate", None, asked).headers

    assert preflight(faked, "https://any.example")["Access-Control-Allow-Origin"] == "*"
    assert preflight(guarded, "https://any.example")["Access-Control-Allow-Origin"] is None
    allowed = preflight(guarded, "https://app.example")
    assert allowed["Access-Control-Allow-Headers"] == "authorization"
    reply = guarded.post("/generate_stream", SHORT, guarded.key | {"Origin": "https://app.example"})
    assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert "x-compute-type" in reply.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    ("field", "value"),
    [("response_format", {"type": "json_object"}), ("tools", [{"function": {"name": "f"}}])],
)
def test_grammars_can_be_turned_off(guarded, field, value):
    body = {"messages": ask("hi"), "max_tokens": 1, field: value}
    reply = guarded.post("/v1/chat/completions", body, guarded.key)
    assert (reply.status, "grammar" in reply.json["error"]) == (422, True)


def test_a_large_body_is_refused_before_it_is_sent(guarded):
    head = b"POST /chat_tokenize HTTP/1.1\r\nHost: x\r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + b" " * 0xFFFF
    for rest in (b"Content-Length: 50001\r\n\r\n", chunked):
        with connect(guarded, head + rest) as sock:
            status, body = read_reply(sock)
        assert (status, "50000 bytes" in body["error"]) == (413, True)


def test_a_large_body_counts_as_a_failed_validation(guarded):
    name = 'tgi_request_failure{err="validation"}'
    before = guarded.metrics().get(name, 0)
    assert guarded.post("/generate", {"inputs": "a" * 50_000}, guarded.key).status == 413
    assert guarded.metrics()[name] == before + 1


def test_overload_is_refused_at_once(guarded):
    def send(_):
        return guarded.post("/generate_stream", SHORT, guarded.key)

    before = guarded.metrics()
    with ThreadPoolExecutor(10) as pool:
        with guarded.paused():
            finished = as_completed([pool.submit(send, index) for index in range(10)], PATIENCE)
            replies = [future.result() for future in islice(finished, 8)]
        replies += [future.result() for future in finished]
    assert [reply.status for reply in replies] == [429] * 8 + [200] * 2
    assert replies[0].headers["Retry-After"] == "1"
    assert replies[0].json == {"error": "Model is overloaded", "error_type": "overloaded"}
    grown = {name: value - before[name] for name, value in guarded.metrics().items()}
    assert grown["tgi_request_count"] == 10
    assert grown["tgi_request_success"] == grown["tgi_request_duration_count"] == 2
    assert grown['tgi_request_failure{err="overloaded"}'] == 8


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}),
        ("/vertex", {"instances": [{"inputs": "a", "parameters": {"best_of": 2}}] * 2}),
        ("/vertex", {"instances": [SHORT] * 4}),
    ],
)
def test_what_could_never_fit_is_not_told_to_try_again(guarded, path, body):
    reply = guarded.post(path, body, guarded.key)
    assert (reply.status, reply.json["error_type"]) == (422, "batch size exceeded")
    assert "at most 2 sequences" in reply.json["error"]
    assert reply.json["error"].endswith("Given: 4")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queue", "prefill", "decode"])
def test_a_caller_who_leaves_stops_the_work(guarded, phase, stream):
    dropped = 'tgi_request_failure{err="dropped"}'
    steps = f'tgi_batch_inference_success{{method="{phase}"}}'
    prompt = f"{stream} " * 3000 if phase == "prefill" else "Hi"
    before = guarded.metrics()
    with begin(guarded, "/", {"inputs": prompt, "stream": stream}):
        wait_for(lambda: running_and_queued(guarded) == (1, 0))
        if phase == "queue":
            with begin(guarded, "/v1/chat/completions", {"messages": ask("hi"), "stream": stream}):
                wait_for(lambda: running_and_queued(guarded) == (1, 1))
            wait_for(lambda: running_and_queued(guarded) == (1, 0))
        else:
            wait_for(lambda: guarded.metrics()[steps] > before[steps])
        assert guarded.get("/health").status == 200
    wait_for(lambda: guarded.metrics()[dropped] == before[dropped] + 1 + (phase == "queue"))
    left = guarded.metrics()
    wait_for(lambda: guarded.metrics()["tgi_kv_cache_usage"] == 0)
    begun = [name for name in left if name.startswith("tgi_batch_inference_count")]
    assert sum(guarded.metrics()[name] - left[name] for name in begun) <= 2
    assert running_and_queued(guarded) == (0, 0)


def test_a_reader_who_reads_nothing_stalls_nobody(faked):
    big = {"prompt": "Hi", "max_tokens": 200, "logprobs": 5, "stream": True}
    body = json.dumps(big).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    admitted = "tgi_prefix_cache_query_tokens"
    before = faked.metrics()[admitted]
    with connect(faked, head + body):
        wait_for(lambda: faked.metrics()[admitted] > before)
        assert faked.post("/generate", SHORT).status == 200
        wait_for(lambda: running_and_queued(faked) == (0, 0))


def test_memory_and_open_files_level_off_over_5000_requests(faked):
    front = psutil.Process(faked.process.pid)

    def send(index):
        body = {"inputs": f"Request {index}", "stream": bool(index % 2)}
        if index % 5:
            return faked.post("/", body | {"parameters": {"max_new_tokens": 2}}).status
        body["parameters"] = {"max_new_tokens": 4000}
        with closing(faked.stream("/generate_stream", body)) as events:
            return next(events) and 200  # and hangs up

    def settle_after(indexes):
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(send, indexes)) == {200}
        wait_for(lambda: running_and_queued(faked) == (0, 0))
        wait_for(lambda: faked.metrics()["tgi_kv_cache_usage"] == 0)
        return front.memory_info().rss

    files = front.num_fds()
    warm = settle_after(range(1000))
    assert settle_after(range(1000, 5000)) - warm < 4000 * 1000  # under 1 kB a request
    wait_for(lambda: front.num_fds() <= files)
