import json

import pytest

from tests.support.fake_shard import Fake
from tests.support.server import Command, free_port, serve
from tgi_py.cli.bench.client import Client, _parse
from tgi_py.cli.bench.report import Level, percentile


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, "--api-key", "open-sesame", fake=Fake()) as server:
        yield server


def bench(*words):
    with Command("bench", *words) as command:
        return command.wait(), command.log


def test_it_reports_as_a_table_json_and_a_plot(server, tmp_path):
    sizes = ("--concurrency", "1,3", "--input-tokens", 300, "--output-tokens", 5)
    files = ("--json", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    status, log = bench(f"{server.url}/v1", "--api-key", "open-sesame", *sizes, *files)
    assert status == 0, log
    assert [line.split()[1] for line in log.splitlines()[-2:]] == ["1", "3"]
    _, level = json.loads((tmp_path / "run.json").read_text())["levels"]
    assert (level["requests"], level["mean_input_tokens"], level["mean_output_tokens"]) == (
        6,
        300,
        5,
    )
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_is_one_sentence(server, tmp_path):
    for words, said in [
        ([server.url], "--api-key"),
        ([f"127.0.0.1:{free_port()}"], "No answer came"),
        ([server.url, "--json", tmp_path / "absent" / "run.json"], "cannot be written"),
        ([server.url, "--api-key", "open-sesame\r"], "line break"),
        ([server.url.replace("://", "://me:secret@"), "--api-key", "open-sesame"], "only one"),
    ]:
        status, log = bench(*words)
        assert (status > 0, said in log, log.count("\n")) == (True, True, 1), log


def test_it_says_when_the_model_is_not_listed(server):
    words = (server.url, "--api-key", "open-sesame", "--concurrency", 1, "--output-tokens", 2)
    assert "does not list" not in bench(*words)[1]
    assert "does not list misspelt" in bench(*words, "--model", "misspelt")[1]


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_the_url_in_reports_has_no_route_and_no_login(path):
    assert Client(None, f"me:secret@host:80/llm{path}").url == "http://host:80/llm"


def event(**choice):
    return f"data: {json.dumps({'choices': [choice]})}\r\n\r\n".encode()


def test_figures_follow_from_when_events_arrive():
    last = event(delta={"content": "c"}, finish_reason="length")
    pieces = [
        (10.1, event(delta={"role": "assistant"}) + b": ping\n\n"),
        (10.5, event(delta={"content": "a"})),
        (10.6, event(delta={"content": "b"}) + last[:9]),
        (11.0, last[9:] + b"data: [DONE]\n\n"),
    ]
    level = Level.of(1, [_parse(10.0, pieces)])
    assert level.cells() == ["1", "3.0", "500.0", "500.0", "250.0", "100.0", "400.0"]


@pytest.mark.parametrize("ending", [b"", b'data: {"error": {"message": "overloaded"}}\n\n'])
def test_a_cut_or_failed_stream_is_not_counted(ending):
    with pytest.raises(ValueError, match=r"finish_reason|overloaded"):
        _parse(0, [(1, event(text="a") + ending)])


def test_percentiles_are_values_that_were_seen():
    assert [percentile(range(1, 201), rank) for rank in (50, 99)] == [100, 198]
