import json
import socket
import subprocess
import sys

import pytest

from tests.support.collector import grpc_collector, http_collector
from tests.support.fake_shard import Fake
from tests.support.hub import fake_hub
from tests.support.server import serve, wait_for
from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.telemetry import tracing

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROMPT = "a confidential prompt"


def paths(spans):
    """Each span, under the names from its root down."""
    by_id = {span.id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent])}/{span.name}" if span.parent in by_id else span.name

    return {path(span): span for span in spans}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The spans and log of a real server."""
    from tests.support.tiny import make_tiny

    with grpc_collector() as collector, fake_hub() as hub:
        hub.add("org/tiny", make_tiny(tmp_path_factory.mktemp("tiny")))
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path_factory.mktemp("cache")}
        variables |= {"HF_HUB_OFFLINE": None, "API_KEY": "hush-hush", "OTEL_BSP_SCHEDULE_DELAY": 50}
        flags = ("--otlp-endpoint", collector.endpoint, "--json-output", "--max-batch-size", 1)
        with serve("org/tiny", *flags, env=variables) as server:
            key = {"Authorization": "Bearer hush-hush"}
            body = {"prompt": PROMPT, "max_tokens": 400, "ignore_eos": True, "stream": True}
            ahead = server.stream("/v1/completions", body, key)
            next(ahead)  # it holds the one slot, so the next has to queue
            chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1}
            joined = key | {"traceparent": f"00-{TRACE}-{CALLER}-01", "X-Request-Id": "order-7"}
            assert server.post("/v1/chat/completions", chat, joined).status == 200
            list(ahead)
            bad = {"inputs": PROMPT, "parameters": {"temperature": -1}}
            assert server.post("/generate", bad, key).status == 422
            adapted = {"inputs": PROMPT, "parameters": {"adapter_id": "org/absent"}}
            assert server.post("/generate_stream", adapted, key).status >= 400
            # Each process's last span. A stop waits only a second for the collector.
            last = {"generate_stream", "chat_completions/infer/batch"}
            wait_for(lambda: last <= paths(collector.spans()).keys())
        yield collector, server.log


def test_a_request_is_one_tree_across_both_processes(traced):
    tree = paths([span for span in traced[0].spans() if span.trace == TRACE])
    root = tree["chat_completions"]
    assert root.parent == CALLER
    for below in ("validate", "queued", "infer/prefill", "infer/decode", "infer/batch"):
        assert f"chat_completions/{below}" in tree
    assert any(path.endswith("/tokenize") for path in tree)
    shard = tree["chat_completions/infer/batch"].resource
    assert shard["process.pid"] != root.resource["process.pid"]
    assert shard["service.name"] == "text-generation-inference.router"
    assert root.attributes["gen_ai.usage.output_tokens"] == 1
    assert root.attributes["queue_time"] > 0


def test_start_up_is_one_trace_with_its_downloads_and_the_shard(traced):
    tree = paths(traced[0].spans())
    assert tree["start/load"].resource["process.pid"] != tree["start"].resource["process.pid"]
    assert not tree["start"].parent
    downloads = [span for span in traced[0].spans() if span.name == "download"]
    assert "model.safetensors" in [span.attributes["file.name"] for span in downloads]
    assert {span.trace for span in downloads} == {tree["start"].trace}


def test_a_failure_marks_its_span(traced):
    failed = paths(traced[0].spans())["generate"]
    assert (failed.failed, failed.attributes["error.type"]) == (True, "validation")


def test_logs_carry_the_trace_id(traced):
    events = [json.loads(line) for line in traced[1].splitlines()]
    assert [event["message"] for event in events if event.get("trace_id") == TRACE] == ["Success"]


def test_the_ids_and_the_adapter_reach_the_log_and_the_trace(traced):
    lines = {line.get("route"): line for line in map(json.loads, traced[1].splitlines())}
    spans = paths(traced[0].spans())
    line, span = lines["chat_completions"], spans["chat_completions"].attributes
    assert line["request_id"] == span["request_id"] == "order-7"
    assert line["reply_id"] == span["gen_ai.response.id"]
    assert line["reply_id"].startswith("chatcmpl-")
    line, span = lines["generate_stream"], spans["generate_stream"].attributes
    assert (line["message"], line["adapter"], span["adapter"]) == ("Failure", *["org/absent"] * 2)


def test_prompts_and_keys_reach_no_span_or_log(traced):
    output = b"".join(traced[0].payloads) + traced[1].encode()
    assert b"confidential" not in output
    assert b"hush" not in output


@pytest.mark.parametrize("by", ["flag", "general variable", "traces variable"])
def test_spans_go_over_http(by, monkeypatch):
    with http_collector() as collector:
        if by == "general variable":
            base = collector.endpoint.removesuffix("/v1/traces")
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", base)
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        elif by == "traces variable":
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.endpoint)
        tracing.configure(Settings(otlp_endpoint=collector.endpoint if by == "flag" else None))
        with tracing.span("outer", parent="not a traceparent"):
            tracing.start("inner", {"kept": 1, "left out": None}).end()
        with tracing.span("unsampled", parent=f"00-{TRACE}-{CALLER}-00"):
            pass
        tracing.shutdown()
        tree = wait_for(lambda: paths(collector.spans()))
    assert {path: span.attributes for path, span in tree.items()} == {
        "outer": {},
        "outer/inner": {"kept": 1},
    }


def test_an_unknown_protocol_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(Fault, match="grpc or http/protobuf"):
        tracing.configure(Settings(otlp_endpoint="127.0.0.1:4318"))


def test_a_silent_collector_holds_up_neither_requests_nor_shutdown(smollm):
    # An export would wait for ten minutes, far beyond the deadlines here.
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": 600, "OTEL_BSP_SCHEDULE_DELAY": 1}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ("--otlp-endpoint", f"127.0.0.1:{silent.getsockname()[1]}")
        with serve(smollm, *flags, fake=Fake(), env=variables) as server:
            body = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}
            assert {server.post("/generate", body).status for _ in range(5)} == {200}
            server.process.terminate()
            assert server.wait(60) == 0


def test_with_no_collector_the_sdk_is_not_imported():
    program = """
import sys, tgi_py.front.api.server, tgi_py.cli.main as cli
cli.tracing.configure(cli.Settings())
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
