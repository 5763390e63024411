"""Reading a file on disk in pieces, on several threads."""

import random

import pytest

from tgi_py.errors import FileChanged
from tgi_py.store.readers import local

DATA = random.Random(0).randbytes(10_000)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_PIECE_BYTES", 256)
    (tmp_path / "weights").write_bytes(DATA)
    reader = local.FileReader(tmp_path / "weights", len(DATA))
    yield reader
    reader.close()


@pytest.mark.parametrize(("start", "size"), [(0, 10_000), (7, 256), (7, 257), (1001, 8192), (5, 0)])
def test_a_range_is_read_whole_and_in_order(reader, start, size):
    out = bytearray(size)
    reader.read_into(start, memoryview(out))
    reader.finish()
    assert out == DATA[start : start + size]


def test_a_fault_in_any_piece_is_raised(reader, tmp_path):
    (tmp_path / "weights").write_bytes(DATA[:-1])
    with pytest.raises(FileChanged, match="changed while it was being read"):
        reader.read_into(0, memoryview(bytearray(len(DATA))))
