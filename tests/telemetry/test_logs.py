import json
import logging
import subprocess
import sys

import pytest

from tgi_py.settings import Settings
from tgi_py.telemetry import logs

log = logging.getLogger("tgi_py.example")


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.captureWarnings(False)
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("tgi_py").setLevel(logging.NOTSET)


def test_a_callers_text_stays_on_its_line(capsys):
    logs.configure(Settings(), "shard 1")
    log.warning("No adapter %s", "a\nINFO Connected\x1b[2J", extra={"fields": {"rank": 8}})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r"WARN  [shard 1] No adapter a\nINFO Connected\x1b[2J rank=8")


def test_json_has_one_object_an_event(capsys):
    logs.configure(Settings(json_output=True))
    log.error("Two\nlines", exc_info=ValueError("why"), extra={"fields": {"tokens": 3}})
    event = json.loads(capsys.readouterr().err)
    assert event.items() >= {"level": "ERROR", "message": "Two\nlines", "tokens": 3}.items()
    assert "ValueError: why" in event["traceback"]


@pytest.mark.parametrize("as_json", [False, True])
def test_secrets_are_masked(capsys, monkeypatch, as_json):
    monkeypatch.setenv("HF_TOKEN", "hush-hub")
    logs.configure(Settings(json_output=as_json, api_key="hush-api", shard_secret="hush-shard"))
    log.error("hush-api", exc_info=OSError("hush-hub"), extra={"fields": {"x": "hush-shard"}})
    output = capsys.readouterr().err
    assert output.count("***") == 3
    assert "hush" not in output


def test_debug_does_not_reach_the_libraries(capsys):
    logs.configure(Settings(log_level="debug"))
    logging.getLogger("botocore").debug("a signed request")
    log.debug("ours")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("ours")


STALLED_DISK = """
import logging, os, sys, threading
from tgi_py.settings import Settings
from tgi_py.telemetry import logs

def written():
    return [line.split()[-1] for line in open(sys.argv[1])]

logs._FILE_WAIT_SECONDS = logs._EXIT_FLUSH_SECONDS = 3600
logs.configure(Settings())
logs.never_block()
logging.warning("one")
assert written() == ["one"]

disk, write = threading.Event(), os.write
os.write = lambda *arguments: disk.wait() and write(*arguments)
for word, logs._writer._wait_seconds in (("two", 0.01), ("three", 3600)):
    logging.warning(word)
assert written() == ["one"]
disk.set()
"""


def test_a_file_gets_each_line_at_once_and_a_stalled_disk_is_waited_for_only_once(tmp_path):
    with (path := tmp_path / "log").open("w") as file:
        subprocess.run([sys.executable, "-c", STALLED_DISK, path], stderr=file, timeout=300)
    assert [line.split()[-1] for line in path.read_text().splitlines()] == ["one", "two", "three"]
