"""Fixtures for the store's tests: an empty cache, tiny models, a fake Hub and a local S3."""

import os
import shutil
import tempfile

import pytest

from tests.support.hub import fake_hub
from tests.support.s3 import s3_server
from tests.support.tiny import make_tiny
from tgi_py.store.sources import ranged_reads

OURS = ("HF_", "HUGGING", "TRANSFORMERS_", "AWS_", "S3_", "R2_", "PREDIBASE_")
NETWORK = ("_PROXY", "_CA_BUNDLE")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, no credentials, and a Hub and an S3 that refuse the connection."""
    for name in [name for name in os.environ if name.startswith(OURS)]:
        monkeypatch.delenv(name)
    for name in [name for name in os.environ if name.upper().endswith(NETWORK)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("HF_ENDPOINT", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HF_TOKEN_PATH"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(ranged_reads, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    # A busy machine must not be taken for a Hub that is down.
    monkeypatch.setattr("tgi_py.store.open_repo.HUB_TIMEOUT_SECONDS_IF_CACHED", 60)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Only to be read."""
    return make_tiny(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=False)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Four parts of a download, and only to be read."""
    return make_tiny(tmp_path_factory.mktemp("large"), vocab_size=60_000, tie_word_embeddings=False)


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny` to damage."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def hub(monkeypatch):
    with fake_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture(scope="package")
def s3_process():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_process, monkeypatch):
    for name, value in s3_process.env.items():
        monkeypatch.setenv(name, value)
    return s3_process


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()
