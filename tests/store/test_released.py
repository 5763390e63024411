"""What release f432175 stored still opens. released/write.py made the archive, with its code."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.store.starting import REPO, assert_starts, warnings
from tgi_py.store.sources.ranged_reads import PART_BYTES

ARCHIVE = Path(__file__).parent / "released/f432175.tar.xz"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="tar")
    return folder


@pytest.fixture
def model(stored):
    return stored / "model"


def test_its_cache_of_the_hub_needs_no_download_and_no_hash(stored, model, hub, cache, monkeypatch):
    shutil.copytree(stored / "cache", cache, symlinks=True)
    commit = hub.add(REPO, model)
    for offline in "10":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        started = assert_starts(REPO, model)
        assert (started.commit, started.fetch.seconds) == (commit, {})
    assert hub.fetched() == set()


def test_its_cache_of_s3_serves_while_s3_is_down(stored, model, cache, caplog):
    shutil.copytree(stored / "cache", cache, symlinks=True)
    assert_starts("s3://models/name", model)
    (warning,) = warnings(caplog)
    assert "the cached copy is used" in warning


def test_its_interrupted_download_resumes(stored, model, hub, cache):
    shutil.copytree(stored / "interrupted", cache, symlinks=True)
    hub.add(REPO, model)
    assert_starts(REPO, model)
    _header, *parts = hub.cdn_requests
    assert [part.partition("-")[0] for part in parts] == [f"bytes={PART_BYTES}"]


def test_its_mirror_serves_alone(stored, model, s3, bucket, hub, caplog):
    s3.upload(stored / "mirror", bucket)
    assert_starts(REPO, model, s3_mirror=f"s3://{bucket}")
    assert hub.requests == [] and warnings(caplog) == []


def test_its_conversion_loads(stored, model):
    assert len(assert_starts(stored / "conversion", model).fetch.manifest.files) > 1
