import msgspec
import pytest

from tests.support import fake_shard
from tgi_py.front.shards import process


@pytest.fixture
def use_fake_shard(monkeypatch):
    """Makes the engines that this process starts run on shards with no model."""

    def use(**behaviour):
        monkeypatch.setattr(process, "SHARD_MODULE", fake_shard.__name__)
        fake = msgspec.json.encode(fake_shard.Fake(**behaviour)).decode()
        monkeypatch.setenv(fake_shard.VARIABLE, fake)

    return use
