import fcntl
import json
import tracemalloc

import pytest

from tests.support.fake_shard import Fake
from tests.support.server import Command, wait_for
from tgi_py import Fault
from tgi_py.library.batch.run import run_batch
from tgi_py.settings import Settings


def line(name, url="/v1/completions", **body):
    body = {"prompt": f"Say {name}", "max_tokens": 3, "temperature": 0} | body
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def texts(records):
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in records]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(smollm, use_fake_shard, source, out):
    use_fake_shard()

    def run(*lines, **flags):
        if lines:
            source.write_bytes(b"\n".join(t if isinstance(t, bytes) else t.encode() for t in lines))
        run_batch(Settings(**{"model_id": str(smollm)} | flags), source, out)
        return read(out)

    return run


def test_each_bad_line_gets_an_error_record_and_stops_nothing(run):
    bad = [
        ("{", None, 400, "malformed"),
        ("[]", None, 400, "one whole JSON object"),
        (line("get").replace("POST", "GET"), "get", 422, "`method` must be POST"),
        (b'{"custom_id": "\xe9"}', None, 400, "UTF-8"),
        ('{"url": "/v1/completions", "body": {}}', None, 422, "`custom_id` is required"),
        ('{"custom_id": "a", "url": "/v1/completions"}', "a", 422, "`body` is required"),
        (line("b", url="/v1/images"), "b", 404, "/v1/chat/completions"),
        (line("c", stream=True), "c", 422, "`stream`"),
        (line("d", temperature=-1), "d", 422, "`temperature`"),
        (line("e", prompt="x" * 3000), None, 413, "--payload-limit"),
        (line("first", prompt="again"), "first", 422, "already used by line 1"),
    ]
    limits = {"payload_limit": 999, "image_payload_limit": 999}  # --payload-limit sets both
    first, *errors, last = run(line("first"), *(row[0] for row in bad), line(7), **limits)
    for record, name in ((first, "first"), (last, 7)):
        assert (record["custom_id"], record["error"]) == (name, None)
        assert record["response"]["body"]["usage"]["completion_tokens"] == 3
    for number, (record, (_, name, status, words)) in enumerate(zip(errors, bad, strict=True), 2):
        found = record["custom_id"], record["response"]["status_code"], record["error"]["line"]
        assert found == (name, status, number)
        assert words in record["error"]["message"]


def test_an_error_has_the_code_that_http_gives(run):
    [record] = run(line("long", prompt=" a" * 5000))
    assert record["response"]["body"]["error"]["code"] == "context_length_exceeded"


def test_a_file_from_a_windows_editor_gives_the_same_answers(run, source, out):
    lines = [line("é"), line("a\u2028b")]
    clean = texts(run(*lines))
    out.unlink()
    source.write_bytes(("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"))
    assert texts(run()) == clean
    assert texts(run(*(text.encode("utf-8-sig") for text in lines))) == clean  # two, joined


def test_after_a_kill_it_runs_only_what_is_missing(smollm, run, source, out):
    lines = [line(str(index), max_tokens=1 + index % 9) for index in range(40)]
    lines[3] = line("too long to end before the kill", max_tokens=4000, ignore_eos=True)
    whole = texts(run(*lines))
    out.unlink()
    flags = ("--model-id", smollm, "--mode", "tgi", "--max-concurrent-requests", 4, source, out)
    with Command("batch", *flags, fake=Fake(step_seconds=0.05)) as command:
        wait_for(lambda: out.exists() and out.read_text().count("\n") >= 10)
        command.process.kill()
    kept = read(out)
    assert len(kept) < len(lines)
    out.write_text(out.read_text() + out.read_text()[:70])  # a write that the kill cut short
    resumed = run()
    assert texts(resumed) == whole
    assert all(record in resumed for record in kept)  # with the same random reply ids


def test_a_finished_run_is_left_as_it_is_without_loading_the_model(run, out, use_fake_shard):
    run(line("a"), "{", line("b"))
    before = out.read_bytes()
    use_fake_shard(load_signal=9)
    run()
    assert out.read_bytes() == before


def test_an_edited_input_keeps_its_answers_and_retries_its_errors(run, out):
    a, _, gone = run(line("a"), line("b", temperature=-1), line("gone"))
    out.write_text(out.read_text().rstrip())
    new, b, *kept = run(line("new"), line("b"), line("a"))
    assert kept == [a, gone] and (new["error"], b["error"], b["custom_id"]) == (None, None, "b")


def test_answers_to_another_request_or_model_are_never_mixed_in(run, out, gpt2):
    before = run(line("a"))
    assert run(revision="main") == before
    for lines, flags in (
        ([line("a")], {"model_id": str(gpt2)}),
        ([line("a")], {"quantize": "int8"}),
        ([line("a")], {"dtype": "float32"}),
        ([line("a", seed=1)], {}),
        ([line("a", stream=True)], {}),
    ):
        with pytest.raises(Fault, match="answers the custom_id 'a' for another model, or"):
            run(*lines, **flags)
        assert read(out) == before


@pytest.mark.parametrize("content", ["My thesis", "My thesis\n", line("a") + "\n"])
def test_another_file_is_never_overwritten(run, out, content):
    out.write_text(content)
    with pytest.raises(Fault, match="not written by `tgi-py batch`"):
        run(line("a"))
    assert out.read_text() == content


def test_files_that_cannot_be_used_are_named(source, out, tmp_path):
    with pytest.raises(Fault, match=r"in.jsonl cannot be read \(No such file"):
        run_batch(Settings(), source, out)
    assert not out.exists()
    source.write_text(line("a"))
    for destination, message in (
        (source, "both input and output"),
        (tmp_path, "not a regular file"),
        (tmp_path / "absent" / "out", "cannot be written"),
    ):
        with pytest.raises(Fault, match=message):
            run_batch(Settings(), source, destination)
    with out.open("w") as other_run, pytest.raises(Fault, match="Another `tgi-py batch`"):
        fcntl.flock(other_run, fcntl.LOCK_EX)
        run_batch(Settings(), source, out)


def test_memory_does_not_grow_with_the_file(tiny_llama, use_fake_shard, source, out):
    use_fake_shard()
    peaks = []
    for count in (20, 200, 2000):
        source.write_text("\n".join(line(f"{i:10000}", prompt=[5]) for i in range(count)))
        tracemalloc.start()
        run_batch(Settings(model_id=str(tiny_llama), max_concurrent_requests=8), source, out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert out.stat().st_size > 20e6 and peaks[2] < peaks[1] + 2e6
