"""A restart is a start: the same weights or none, whatever has happened to the disk meanwhile."""

import os
import shutil

import pytest

from tests.support.adapters import write_random
from tests.support.caps import MIB, kill_shard, restarts, serve_capped
from tests.support.completions import body, generate, send, stream, tokens_of
from tests.support.fake_shard import Fake
from tests.support.hub import fake_hub
from tests.support.server import wait_for
from tests.support.tiny import CONFIGS
from tgi_py.front.engine.supervisor import MAX_FUTILE_RUNS

pytestmark = pytest.mark.timeout(400)

SMALL = ("--max-batch-total-tokens", 1024, "--max-batch-size", 4, "--kernels", "reference")


def zero_weights(path):
    """In place, keeping the header, the size and the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size - file.tell()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("fake", [Fake(), pytest.param(None, marks=pytest.mark.slow)])
def test_a_damaged_or_deleted_cache_is_fetched_again_at_the_same_commit(tiny_llama, tmp_path, fake):
    weights, cache = (tiny_llama / "model.safetensors").read_bytes(), tmp_path / "cache"

    def blob():
        [path] = cache.glob("models--*/snapshots/*/model.safetensors")
        return path.resolve()

    with fake_hub() as hub:
        hub.add("org/tiny", tiny_llama)
        options = {"env": {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None}, "fake": fake}
        flags = ("--huggingface-hub-cache", cache, *SMALL)
        with serve_capped("org/tiny", *flags, **options, max_bytes=1500 * MIB) as server:
            expected = generate(server, "Hello", 8)
            newer = shutil.copytree(tiny_llama, tmp_path / "newer")
            zero_weights(newer / "model.safetensors")
            hub.add("org/tiny", newer)
            for damage in (lambda: zero_weights(blob()), lambda: shutil.rmtree(cache)):
                damage()
                kill_shard(server)
                assert generate(server, "Hello", 8) == expected
                assert blob().read_bytes() == weights
            assert "Traceback" not in server.log


def test_changed_weights_that_have_no_hash_are_not_served(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    with serve_capped(model, fake=Fake(), max_bytes=600 * MIB) as server:
        zero_weights(model / "model.safetensors")
        with server.paused():
            caller = send(server, "/generate", body("a", 5))
            wait_for(server.num_in_scheduler)
            server.front.children()[0].kill()
            assert server.wait() == 1
        with caller:
            assert caller.recv(12) == b"HTTP/1.1 503"
        assert "[weights-changed]" in server.log and "Traceback" not in server.log


@pytest.fixture(scope="module")
def fragile(tiny_llama, tmp_path_factory):
    """A shard that dies at the token 7, or at a grammar that says `crash` or names a file."""
    root, temporary = tmp_path_factory.mktemp("adapters"), tmp_path_factory.mktemp("t")
    write_random(root / "a", CONFIGS["llama"] | {"model_type": "llama"})
    options = {"env": {"TMPDIR": temporary}, "max_bytes": 600 * MIB}
    fake = Fake(
        crash_on=7, adapter_slots=1, step_seconds=0.002, max_length=2_000_000, blocks=250_000
    )
    flags = ("--allow-adapters-from", root, "--shard-timeout", 6000)  # so no heartbeat sees a death
    with serve_capped(tiny_llama, *flags, fake=fake, **options) as server:
        server.adapter, server.temporary = str(root / "a"), temporary
        yield server


def test_a_cleaned_temporary_folder_harms_neither_adapters_nor_a_restart(fragile):
    socket_path = next(
        each.laddr for each in fragile.shards()[0].net_connections("unix") if each.laddr
    )
    shutil.rmtree(os.path.dirname(socket_path))
    shutil.rmtree(fragile.temporary)
    expected = generate(fragile, "a", 5, adapter_id=fragile.adapter)
    kill_shard(fragile)
    assert generate(fragile, "a", 5, adapter_id=fragile.adapter) == expected


def test_callers_who_crash_the_shard_and_hang_up_cannot_end_the_server(fragile):
    for _ in range(MAX_FUTILE_RUNS + 1):
        before = restarts(fragile)
        with send(fragile, "/v1/completions", {"prompt": [7], "max_tokens": 1}):
            wait_for(lambda: restarts(fragile) > before)  # noqa: B023
        wait_for(fragile.healthy)
    assert generate(fragile, "a", 3)


def test_a_control_call_that_crashes_the_shard_gets_no_bystander_blamed(fragile):
    expected = generate(fragile, "a", 300)
    events = stream(fragile, "a", 300)
    first = next(events)
    reply = fragile.post("/generate", body("a", 1, grammar={"type": "regex", "value": "crash"}))
    assert reply.status == 424
    assert tokens_of([first, *events]) == expected


def test_a_grammar_that_kills_each_new_shard_ends_only_its_own_request(fragile, tmp_path):
    def endless(pattern):
        grammar = {"type": "regex", "value": str(pattern)}
        return send(fragile, "/generate", body("a", 1_000_000, grammar=grammar))

    with endless("a"), endless(tmp_path / "fatal") as culprit:
        wait_for(lambda: fragile.num_in_scheduler() == 2)
        (tmp_path / "fatal").touch()
        kill_shard(fragile)
        assert culprit.recv(12) == b"HTTP/1.1 424"
        assert fragile.num_in_scheduler() == 1
