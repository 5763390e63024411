"""Seeded property tests: whatever a header, index or listing says stays within bounds."""

import io
import json
import os
import random
import re
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from tests.store.starting import settings_for
from tgi_py.errors import Fault
from tgi_py.store.cache.snapshot import folder_name
from tgi_py.store.cache.trees import decode_tree
from tgi_py.store.documents import parse_json
from tgi_py.store.files import is_safe_name
from tgi_py.store.formats.pickles import UnsafePickle
from tgi_py.store.formats.safetensors import read_safetensors
from tgi_py.store.formats.tensors import MalformedHeader, SparseFile, Truncated
from tgi_py.store.formats.torch_bin import read_torch
from tgi_py.store.location import HubRepo, S3Prefix, locate

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
paths = st.lists(
    st.sampled_from(
        ["..", ".", "/", "//", "a", "b.bin", "\\", "\0", "\n", "--", "~", "é", "s3://"]
    ),
    max_size=6,
).map("".join)
numbers = st.sampled_from([-1, 0, 1, 4, 24, 2**31, 2**63, 2**64, 1.5, None, "4", True])
TENSORS = {"a": torch.ones(2, 3), "b": torch.ones(4, 2, dtype=torch.bfloat16).t().contiguous()}


def saved(tensors=TENSORS, **options):
    torch.save(tensors | {"view": TENSORS["a"][1:].t()}, stream := io.BytesIO(), **options)
    return stream.getvalue()


def saved_in_the_legacy_format():
    """It names a storage by its address, which would give each run other mutants."""
    data = saved({"a": TENSORS["a"]}, _use_new_zipfile_serialization=False)
    return re.sub(rb"X.\0\0\0\d{6,}", b"X\1\0\0\0" + b"0", data, flags=re.DOTALL)


def in_memory(data):
    file = SparseFile(len(data))
    file.ranges.append((0, data))
    return file


def assert_bounded(read, data):
    """The parser refuses in its own words, or every tensor lies inside the file."""
    with suppress(MalformedHeader, Truncated, UnsafePickle):
        for stored in read(in_memory(data)).values():
            assert 0 <= (stored.record or 0) + stored.offset <= len(data) - stored.span
            assert 0 <= stored.nbytes <= len(data)


def stays_inside(name):
    return os.path.normpath(os.path.join("/cache", name)).startswith("/cache/")


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize(
    ("read", "data"),
    [
        (read_safetensors, save(TENSORS)),
        (read_torch, saved()),
        (read_torch, saved(pickle_protocol=4)),
        (read_torch, saved_in_the_legacy_format()),
    ],
    ids=["safetensors", "zip", "protocol 4", "legacy"],
)
def test_mutated_files(read, data):
    assert "a" in read(in_memory(data))
    draw = random.Random(0)
    for _ in range(2000):
        mutant = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            at, value = draw.randrange(len(mutant)), draw.choice([0, 255, draw.randrange(256)])
            mutant[at : at + draw.choice([0, 1, 1, 1, 4])] = [value] * draw.choice([1, 1, 1, 4])
        assert_bounded(read, bytes(mutant[: draw.choice([None, None, draw.randrange(len(data))])]))


@seeded
@given(
    dtype=st.sampled_from(["F32", "U8", "F99", 4]),
    shape=st.lists(numbers, max_size=3),
    offsets=st.lists(numbers, min_size=2, max_size=2),
)
def test_safetensors_entries(dtype, shape, offsets):
    header = json.dumps({"t": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    assert_bounded(read_safetensors, len(header).to_bytes(8, "little") + header + bytes(4))


@seeded
@given(paths)
def test_a_safe_name_stays_inside_its_folder(name):
    assert not is_safe_name(name) or (stays_inside(name) and "\0" not in name)


@seeded
@given(name=paths, blob=paths | st.just("a" * 40), xet=paths | st.none(), size=numbers)
def test_tree_records(name, blob, xet, size):
    files = {name: {"size": size, "blob_id": blob, "xet_hash": xet}}
    data = json.dumps({"format_version": 1, "files": files}).encode()
    for kept, record in decode_tree(data).items():
        assert stays_inside(kept) and stays_inside(record.blob) and not record.xet_hash
        assert 0 <= record.size <= 1 << 40


def test_a_tree_of_a_later_format_is_not_read():
    files = {"a": {"size": 1, "blob_id": "a" * 40}}
    read = [decode_tree(json.dumps({"format_version": n, "files": files}).encode()) for n in (1, 2)]
    assert list(map(len, read)) == [1, 0]


@seeded
@given(paths, st.sampled_from(["hub", "s3"]))
def test_ids(name, source):
    with suppress(Fault):
        match locate(name, source, settings_for(name), guess=False):
            case HubRepo(repo_id):
                assert "/" not in folder_name(repo_id) and ".." not in repo_id
            case S3Prefix(bucket, prefix):
                assert ".." not in [bucket, *prefix.split("/")]
            case other:
                raise AssertionError(other)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"[" * 100_000, b"9" * 10_000, b"\xff\xfe\x00"], ids=len
)
def test_json_that_is_no_object_is_a_fault(data):
    with pytest.raises(Fault, match=r"config\.json is not valid JSON"):
        parse_json(data, "config.json")
