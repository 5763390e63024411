import json
import logging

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
