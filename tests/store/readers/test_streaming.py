"""Bytes on their way: bad links, resuming, two processes, and loading while they arrive."""

import asyncio
import logging
import math
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from aiohttp import web
from safetensors.torch import load_file

from tests.store.starting import (
    REPO,
    REPO_FOLDER,
    WEIGHTS,
    assert_same,
    assert_starts,
    prepared,
    read_all,
    refusal,
)
from tests.support.aws import aws_front
from tests.support.proxy import proxy_to
from tests.support.server import PATIENCE, Command, wait_for
from tgi_py.errors import Fault
from tgi_py.store import progress
from tgi_py.store.cache.partial import PartialBlob, downloaded_parts
from tgi_py.store.files import RepoFile, TransientError
from tgi_py.store.sources import ranged_reads
from tgi_py.store.sources.ranged_reads import PART_BYTES
from tgi_py.weights.checkpoint import open_checkpoint


@pytest.fixture
def proxy(s3, monkeypatch):
    with proxy_to(s3.url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def url(s3, bucket, large):
    s3.upload(large, bucket, "name")
    return f"s3://{bucket}/name"


@pytest.fixture
def size(large):
    return (large / WEIGHTS).stat().st_size


@pytest.fixture
def one_by_one(monkeypatch):
    """Parts land in order, so that a limit on the proxy lets a known number through."""
    monkeypatch.setattr("tgi_py.store.fetch.CONNECTIONS", 1)


def num_downloaded(cache, size):
    blobs = (path.with_name(path.name.partition(".")[0]) for path in cache.rglob("*.incomplete"))
    return max((len(downloaded_parts(blob, size)) for blob in blobs), default=0)


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


@pytest.mark.parametrize("no_cache", [False, True])
def test_cut_stalled_and_dripping_connections_are_retried(proxy, url, large, monkeypatch, no_cache):
    monkeypatch.setattr(ranged_reads, "STALL_SECONDS", 0.5)
    # A busy machine stalls too: in a read, and in a listing, which has only botocore's attempts.
    monkeypatch.setattr(ranged_reads, "MAX_ATTEMPTS", 100)
    monkeypatch.setattr("tgi_py.store.sources.s3.stall_seconds", lambda: 300)
    proxy.mishaps = ["cut", "stall", "drip", "cut", "cut"]
    assert_starts(url, large, no_cache=no_cache)
    assert proxy.mishaps == []


async def test_a_retry_asks_only_for_the_bytes_that_are_missing():
    data, asked = bytes(range(100)), []
    endings = [TransientError("cut"), TimeoutError(), None, None]  # None ends with no error

    async def read(file, start, end):
        asked.append((start, end))
        yield data[start : min(start + 20, end)]
        if error := endings.pop(0):
            raise error

    file = RepoFile(name="a", size=len(data), key="a")
    assert await ranged_reads.read_range(SimpleNamespace(read=read), file, 5, 80) == data[5:80]
    assert asked == [(5, 80), (25, 80), (45, 80), (65, 80)]


async def test_the_shard_reads_what_has_arrived_and_finishes_only_at_the_end(
    proxy, url, large, one_by_one
):
    expected, proxy.limit = load_file(large / WEIGHTS), PART_BYTES + (2 << 20)
    async with prepared(url) as model:
        checkpoint = open_checkpoint(model.checkpoint)
        first, *_, last = sorted(checkpoint.names, key=checkpoint.position)
        early = await asyncio.to_thread(checkpoint.read, first, slice(0, 1000))
        assert torch.equal(early, expected[first][:1000])
        late = asyncio.create_task(asyncio.to_thread(checkpoint.read, last))
        await until(lambda: proxy.sent > proxy.limit)
        assert not late.done()
        proxy.limit = math.inf
        assert torch.equal(await late, expected[last])
        await asyncio.to_thread(checkpoint.finish)
        await model.wait()
        assert torch.equal(checkpoint.read(last), expected[last])


async def test_a_shard_that_read_bad_bytes_never_finishes(hub, large, one_by_one, monkeypatch):
    has_read, write = threading.Event(), PartialBlob.write

    def write_later_parts_after_the_read(self, part, data):
        assert part == 0 or has_read.wait(PATIENCE)
        write(self, part, data)

    monkeypatch.setattr(PartialBlob, "write", write_later_parts_after_the_read)
    hub.add(REPO, large)
    hub.served[WEIGHTS] = (large / WEIGHTS).read_bytes()[:-4] + b"oops"
    async with prepared(REPO) as model:
        checkpoint = open_checkpoint(model.checkpoint)
        first = min(checkpoint.names, key=checkpoint.position)
        await asyncio.to_thread(checkpoint.read, first, slice(0, 1))
        has_read.set()
        with pytest.raises(Fault, match="hash-mismatch"):
            await model.wait()
        with pytest.raises(Fault, match="file-changed"):
            checkpoint.finish()


async def test_an_object_replaced_meanwhile_is_refused(s3, bucket, proxy, url, large, one_by_one):
    proxy.limit = 2 << 20
    async with prepared(url) as model:
        await until(lambda: proxy.sent > proxy.limit)
        s3.put(bucket, f"name/{WEIGHTS}", (large / WEIGHTS).read_bytes()[:-4] + b"news")
        proxy.limit = math.inf
        with pytest.raises(Fault, match="file-changed"):
            await model.wait()


@pytest.mark.parametrize(
    ("no_cache", "change"), [(True, "replaced"), (True, "deleted"), (False, "replaced")]
)
async def test_a_restart_that_needs_a_changed_object_names_it(
    s3, bucket, tiny, cache, no_cache, change
):
    s3.upload(tiny, bucket)
    async with prepared(f"s3://{bucket}", no_cache=no_cache) as model:
        await model.wait()
        s3.client.delete_object(Bucket=bucket, Key=WEIGHTS)
        if change == "replaced":
            s3.put(bucket, WEIGHTS, (tiny / WEIGHTS).read_bytes()[:-4] + b"news")
        if not no_cache:
            await model.verify_again()  # the cache still has the weights that were loaded
            shutil.rmtree(cache)
        with pytest.raises(Fault, match=f"s3://{bucket}/{WEIGHTS} has been .*weights-changed"):
            await model.verify_again()


async def test_a_restart_does_not_take_an_outage_or_a_denial_for_a_change(
    s3, bucket, tiny, monkeypatch
):
    s3.upload(tiny, bucket)
    with aws_front(s3) as aws:
        monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
        async with prepared(f"s3://{bucket}", no_cache=True) as model:
            await model.wait()
            for aws.read_error in ((503, "SlowDown", "Wait"), (403, "ExpiredToken", "Expired")):
                await model.verify_again()
        aws.read_error = None
        assert_same(await asyncio.to_thread(read_all, model.checkpoint), tiny)


def test_a_resume_keeps_the_sound_parts_and_drops_those_lost_in_a_power_cut(
    proxy, url, large, cache, size, one_by_one
):
    async def interrupted():
        async with prepared(url):
            await until(lambda: num_downloaded(cache, size) == 3)

    proxy.limit = 3 * PART_BYTES + (2 << 20)
    asyncio.run(interrupted())
    (partial,) = cache.rglob("*.tgi-py.incomplete")
    with partial.open("r+b") as file:
        file.seek(PART_BYTES + 100)
        file.write(bytes(100))
    proxy.limit, proxy.sent = math.inf, 0
    assert_starts(url, large)
    assert size - 2 * PART_BYTES < proxy.sent < size - PART_BYTES
    assert not list(cache.rglob("*.incomplete"))


async def test_when_one_of_two_is_killed_the_other_finishes(hub, large, cache, size, caplog):
    caplog.set_level(logging.INFO)
    hub.add(REPO, large)
    content, put_off = hub._content, []

    def first_part_only(request, *rest):
        if not request.http_range.start:
            return content(request, *rest)
        put_off.append(request.http_range)
        return web.Response(status=429, headers={"Retry-After": "900"})

    hub._content = first_part_only
    with Command("download", "--model-id", REPO) as first:
        await until(lambda: len(put_off) == size // PART_BYTES and num_downloaded(cache, size))
        hub._content = content
        async with prepared(REPO) as second:
            reading = asyncio.create_task(asyncio.to_thread(read_all, second.checkpoint))
            await until(lambda: "Another process is downloading" in caplog.text)
            first.process.kill()
            await second.wait()
            assert_same(await reading, large)
    assert f"Resuming {WEIGHTS} with 1 of 4 parts" in caplog.text


def test_a_crash_after_any_write_leaves_a_cache_that_starts(hub, tiny, tmp_path, monkeypatch):
    """`kill -9` leaves the disk as it is at that moment, so each such state is copied and tried."""
    hub.add(REPO, tiny)
    cache, states = tmp_path / "cache", []

    def recording(function):
        def record(*arguments, **options):
            result = function(*arguments, **options)
            if cache.exists():
                states.append(shutil.copytree(cache, tmp_path / f"state{len(states)}", True))
            return result

        return record

    with monkeypatch.context() as patch:
        for target in ("pathlib.Path.replace", "pathlib.Path.symlink_to", "pathlib.Path.touch"):
            patch.setattr(target, recording(getattr(type(cache), target.rpartition(".")[2])))
        patch.setattr(PartialBlob, "write", recording(PartialBlob.write))
        assert_starts(REPO, tiny)
    assert len(states) > 15
    for state in states:
        assert_starts(REPO, tiny, huggingface_hub_cache=str(state))
        assert (state / REPO_FOLDER / "refs/main").exists()


def test_no_cache_reads_the_file_once_and_writes_nothing(proxy, url, large, size, tmp_path):
    assert_starts(url, large, no_cache=True)
    assert size < proxy.sent < size + (1 << 20)
    assert list(tmp_path.iterdir()) == []


async def test_with_no_cache_a_shard_reads_only_its_own_rows(proxy, url, large, size):
    expected = load_file(large / WEIGHTS)
    async with prepared(url, shards=2, no_cache=True) as model:
        await model.wait()
    with open_checkpoint(model.checkpoint) as checkpoint:
        for name, tensor in expected.items():
            rows = slice(len(tensor) // 2, None)
            assert torch.equal(checkpoint.read(name, rows), tensor[rows])
        checkpoint.finish()
    assert size / 2 < proxy.sent < size / 2 + (1 << 20)
    with pytest.raises(Fault, match="weights-not-kept"):
        checkpoint.read(name)


async def test_a_stream_serves_tensors_in_any_order_and_still_hashes(hub, large, monkeypatch):
    monkeypatch.setattr("tgi_py.weights.checkpoint._WINDOW_BYTES", 8 << 20)
    hub.add(REPO, large)
    async with prepared(REPO, no_cache=True) as model:
        checkpoint = open_checkpoint(model.checkpoint)
    names = sorted(checkpoint.names, key=checkpoint.position)
    assert_same({name: checkpoint.read(name) for name in [*names[::-1], *names]}, large)
    checkpoint.finish()


def test_a_link_that_never_recovers_is_named(proxy, url, monkeypatch):
    monkeypatch.setattr(ranged_reads, "_PROGRESS_BYTES", 4 << 20)
    proxy.mishaps = ["cut"] * 1000
    monkeypatch.setattr(ranged_reads, "MAX_ATTEMPTS", 2)
    assert f"{url}/{WEIGHTS}" in refusal(url, "read-failed")


def test_progress_comes_in_lines_and_ends_with_the_phase_times(
    proxy, url, large, caplog, monkeypatch
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.05)
    proxy.rate = 100e6
    assert_starts(url, large).log_ready(load=1.5)
    assert any(f"Downloading {url}: " in line and "of 31.0 MB" in line for line in caplog.messages)
    assert caplog.messages[-1].startswith("Ready in ")
    assert all(word in caplog.messages[-1] for word in ("check ", "download ", "load 1.5 s"))


def test_progress_is_a_bar_on_a_terminal(proxy, url, large, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)  # without colours, an empty bar is blank
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0.01)
    proxy.rate = 100e6
    assert_starts(url, large)
    assert "━" in capsys.readouterr().err
