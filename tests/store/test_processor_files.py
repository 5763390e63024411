"""A vision model's processor files travel with it, through a cache and through a mirror."""

import shutil

import pytest

from tests.store.starting import REPO, settings_for, start
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer
from tgi_py.cli.download import download

NAMES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


@pytest.fixture
def published(hub, tmp_path):
    folder, _ = make_tiny_vision(tmp_path / "upload", "idefics3")
    write_vision_tokenizer(folder, "idefics3")
    (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    hub.add(REPO, folder)
    return {name: (folder / name).read_bytes() for name in NAMES}


def test_download_fetches_them(hub, published):
    download(settings_for(REPO))
    assert hub.fetched() >= published.keys()


def test_a_mirror_holds_them(hub, published, s3, bucket, cache):
    start(REPO, s3_mirror=f"s3://{bucket}")
    shutil.rmtree(cache)
    hub.requests.clear()
    assert start(REPO, s3_mirror=f"s3://{bucket}").files.items() >= published.items()
    assert hub.requests == []
