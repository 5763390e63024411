"""A draft model comes from the same places as a model, through the same cache."""

import shutil

import pytest

from tests.store.starting import REPO, assert_same, read_all, settings_for
from tests.support.loading import prepare_load
from tgi_py.cli.doctor import examine
from tgi_py.cli.download import download

DRAFT = "org/draft"


@pytest.mark.parametrize("no_cache", [False, True])
def test_from_the_hub_at_its_own_revision(hub, tiny, no_cache):
    hub.add(DRAFT, tiny, revision="v2")
    flags = {"draft_model": DRAFT, "draft_revision": "v2", "no_cache": no_cache}
    load, _ = prepare_load(tiny, speculate=None, **flags)
    assert_same(read_all(load.draft_checkpoint), tiny)


def test_download_fetches_it_for_an_offline_start(hub, tiny, monkeypatch):
    hub.add(REPO, tiny)
    hub.add(DRAFT, tiny)
    download(settings_for(REPO, draft_model=DRAFT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    load, _ = prepare_load(REPO, speculate=None, draft_model=DRAFT)
    assert_same(read_all(load.draft_checkpoint), tiny)


@pytest.mark.parametrize(("draft", "num_models"), [(DRAFT, 2), (REPO, 1)])
async def test_doctor_counts_it_in_the_download(hub, tiny, draft, num_models):
    hub.add(REPO, tiny)
    hub.add(DRAFT, tiny)
    report = await examine(settings_for(REPO, speculate=None, draft_model=draft), deep=True)
    assert (report.faults, report.warnings) == ([], [])
    assert report.download_bytes == num_models * (tiny / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("draft", "codes"), [(DRAFT, ["disk-too-small"]), (REPO, [])])
async def test_doctor_needs_disk_room_for_both(hub, tiny, monkeypatch, draft, codes):
    hub.add(REPO, tiny)
    hub.add(DRAFT, tiny)
    usage = shutil.disk_usage("/")._replace(free=(tiny / "model.safetensors").stat().st_size + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    report = await examine(settings_for(REPO, speculate=None, draft_model=draft))
    assert [fault.code for fault in report.faults] == codes
