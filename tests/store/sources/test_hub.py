"""The Hub as the source, and the cache that it fills."""

import shutil

import pytest

from tests.store.starting import (
    REPO,
    REPO_FOLDER,
    WEIGHTS,
    assert_starts,
    edit_json,
    hub_cache,
    refusal,
    settings_for,
    snapshot_of,
    split,
    start,
    state_of,
    warnings,
    zero_some,
)
from tgi_py.errors import Fault
from tgi_py.store import files
from tgi_py.store.location import HubRepo
from tgi_py.store.open_repo import CallerToken, open_repo

DAMAGE = {
    "wrong-size": lambda path: path.write_bytes(path.read_bytes()[:-99]),
    "error-page": lambda path: path.write_text("<html><body>Bad gateway</body></html>"),
    "hash-mismatch": zero_some,
}


@pytest.mark.parametrize("lacks", [(), ("blobs",), ("blobs", "tree"), ("ranges",)], ids=str)
def test_a_hub_or_a_mirror_with_fewer_routes_serves(hub, large, lacks):
    commit = hub.add(REPO, large)
    hub.lacks = set(lacks)
    model = assert_starts(REPO, large)
    assert (model.commit, model.pipeline_tag) == (commit, "text-generation")


def test_only_the_files_needed_are_fetched(hub, folder, tiny):
    for name in ("pytorch_model.bin", "vocab.json", "merges.txt", "modeling.py", "README.md"):
        (folder / name).write_text("unwanted")
    hub.add(REPO, folder)
    assert_starts(REPO, tiny)
    assert hub.fetched() == {path.name for path in tiny.iterdir()}
    assert start(REPO, trust_remote_code=True).files["modeling.py"] == b"unwanted"


def test_the_cache_is_shared_with_huggingface_hub_both_ways(hub, tiny, cache, tmp_path):
    from huggingface_hub import scan_cache_dir, snapshot_download

    hub.add(REPO, tiny)
    start(REPO)
    theirs = snapshot_download(REPO, cache_dir=cache, local_files_only=True)
    assert_starts(theirs, tiny)
    assert scan_cache_dir(cache).warnings == []

    hub_cache(hub, tmp_path / "theirs")
    model = assert_starts(REPO, tiny, huggingface_hub_cache=str(tmp_path / "theirs"))
    assert "download" not in model.fetch.seconds


def test_a_warm_start_fetches_and_rehashes_nothing(hub, large, cache, monkeypatch):
    hub.add(REPO, large)
    start(REPO)
    hub.requests.clear()
    before, hashed, update = state_of(cache), [], files.Hasher.update
    monkeypatch.setattr(files.Hasher, "update", lambda *a: hashed.append(len(a[1])) or update(*a))
    assert_starts(REPO, large)
    assert len(hub.requests) == 1 and state_of(cache) == before
    assert 0 < sum(hashed) < 100_000  # the small files, which are read anyway


@pytest.mark.parametrize("outage", ["flag", "5xx", "refused"])
def test_a_full_cache_serves_without_the_hub(hub, folder, tiny, monkeypatch, outage):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    hub.add(REPO, folder)
    online = start(REPO)
    hub.down = True
    hub.requests.clear()
    if outage != "5xx":
        variable = {
            "flag": ("HF_HUB_OFFLINE", "1"),
            "refused": ("HF_ENDPOINT", "http://127.0.0.1:1"),
        }
        monkeypatch.setenv(*variable[outage])
    offline = assert_starts(REPO, tiny)
    assert (offline.files, offline.commit) == (online.files, online.commit)
    assert "additional_chat_templates/tools.jinja" in offline.files
    assert bool(hub.requests) == (outage == "5xx")


def test_an_empty_cache_without_the_hub_says_which(cache, monkeypatch):
    assert "127.0.0.1:1" in refusal(REPO, "hub-unreachable")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert str(cache) in refusal(REPO, "offline")


@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("code", DAMAGE)
def test_a_damaged_file_is_named_offline_and_fetched_alone_online(
    hub, folder, tiny, cache, monkeypatch, code, name
):
    split(folder)
    hub.add(REPO, folder)
    start(REPO)
    snapshot = snapshot_of(cache / REPO_FOLDER)
    blob = (snapshot / name).resolve()
    DAMAGE[code](blob)
    good = {p: p.stat().st_mtime_ns for p in blob.parent.iterdir() if p != blob}

    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        message = refusal(REPO, code)
    expected = blob.name if code == "hash-mismatch" else f"{(folder / name).stat().st_size:,}"
    assert name in message and expected in message and "HF_HUB_OFFLINE unset" in message

    hub.requests.clear()
    assert_starts(REPO, tiny)
    assert hub.fetched() == {name}
    assert (snapshot / name).read_bytes() == (folder / name).read_bytes()
    assert good == {path: path.stat().st_mtime_ns for path in good}


def test_bytes_that_fail_their_hash_never_enter_the_cache(hub, tiny, cache):
    hub.add(REPO, tiny)
    hub.served[WEIGHTS] = (tiny / WEIGHTS).read_bytes()[:-4] + b"oops"
    refusal(REPO, "hash-mismatch")
    refusal(REPO, "hash-mismatch", no_cache=True)
    refusal(REPO, "hash-mismatch", no_cache=True, shards=2)
    assert not [path for path in (cache / REPO_FOLDER / "blobs").iterdir() if len(path.name) > 40]
    hub.served.clear()
    assert_starts(REPO, tiny)


def test_a_new_commit_takes_over_only_once_it_is_whole(hub, folder, tiny, large, monkeypatch):
    old = hub.add(REPO, tiny)
    start(REPO)
    hub.add(REPO, large)
    hub.served[WEIGHTS] = (large / WEIGHTS).read_bytes()[:-4] + b"oops"
    refusal(REPO, "hash-mismatch")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert assert_starts(REPO, tiny).commit == old


def test_revisions(hub, folder, tiny, monkeypatch):
    main = hub.add(REPO, tiny)
    edit_json(folder / "config.json", note="a pull request")
    other = hub.add(REPO, folder, revision="refs/pr/1")
    assert "'v9'" in refusal(REPO, "revision-not-found", revision="v9")
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert start(REPO, revision="refs/pr/1").commit == other
        assert start(REPO, revision=main).commit == main


def test_a_cached_pull_request_is_not_taken_for_main(hub, tiny, monkeypatch):
    hub.add(REPO, tiny, revision="v2")
    start(REPO, revision="v2")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "v2" in refusal(REPO, "revision-not-found")


def test_gated_and_misspelt_repositories_are_each_named(hub, tiny, monkeypatch):
    hub.add(REPO, tiny, token="hf_right", gated=True)
    assert "org/nmae" in refusal("org/nmae", "repo-not-found")
    assert "accept its terms" in refusal(REPO, "repo-gated")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf_wrong" not in refusal(REPO, "repo-gated")


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"])
def test_each_token_variable_works_and_hf_transfer_is_harmless(hub, tiny, monkeypatch, variable):
    hub.add(REPO, tiny, token="hf_right")
    monkeypatch.setenv(variable, "hf_right\n")
    monkeypatch.setenv("HF_HUB_ENABLE_HF_TRANSFER", "1")
    assert_starts(REPO, tiny)
    monkeypatch.delenv(variable)
    assert_starts(REPO, tiny)  # from the cache


def test_a_token_pasted_with_quotes_is_not_taken_for_an_outage(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "\u201chf_private\u201d")
    message = refusal(REPO, "bad-token")
    assert "stray character" in message and "hf_private" not in message


async def test_a_caller_gets_neither_the_servers_token_nor_its_cache(hub, tiny, cache, monkeypatch):
    hub.add(REPO, tiny)
    hub_cache(hub, cache)
    hub.repos[REPO].token = "hf_right"
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    opening = (HubRepo(REPO), settings_for(REPO), None)
    async with await open_repo(*opening, CallerToken("hf_right")) as repo:
        assert WEIGHTS in repo
    with pytest.raises(Fault, match="repo-not-found"):
        await open_repo(*opening, CallerToken(None))
    hub.down = True
    with pytest.raises(Fault, match="hub-unreachable"):
        await open_repo(*opening, CallerToken(None))


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("HF_HOME", "hub"), ("HUGGINGFACE_HUB_CACHE", ""), ("TRANSFORMERS_CACHE", "")],
)
def test_each_cache_variable_is_written_to(hub, tiny, tmp_path, monkeypatch, variable, inside):
    hub.add(REPO, tiny)
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv(variable, str(tmp_path / "data"))
    start(REPO)
    assert (snapshot_of(tmp_path / "data" / inside / REPO_FOLDER) / WEIGHTS).exists()


def test_a_volume_from_an_old_tgi_is_read(hub, tiny, tmp_path, monkeypatch):
    hub.add(REPO, tiny)
    hub_cache(hub, tmp_path / "data")
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "data"))
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert "download" not in assert_starts(REPO, tiny).fetch.seconds


def test_the_weights_override_replaces_only_the_weights(hub, tiny, tmp_path, caplog):
    hub.add(REPO, tiny)
    (override := tmp_path / "override").mkdir()
    shutil.copy(tiny / WEIGHTS, override)
    assert_starts(REPO, tiny, weights_cache_override=str(override))
    assert WEIGHTS not in hub.fetched() and "config.json" in hub.fetched()
    (override / WEIGHTS).unlink()
    assert_starts(REPO, tiny, weights_cache_override=str(override))
    assert "--weights-cache-override is not used" in warnings(caplog)[0]


def test_errors_of_the_cdn_are_retried_until_they_persist(hub, tiny):
    hub.add(REPO, tiny)
    hub.failures = [503] * 100
    assert "503" in refusal(REPO, "read-failed")
    hub.failures = [503, 429, 500]
    assert_starts(REPO, tiny)


def test_a_disk_too_small_is_refused_before_downloading(hub, large, cache, monkeypatch):
    hub.add(REPO, large)
    usage = shutil.disk_usage("/")._replace(free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    message = refusal(REPO, "disk-too-small")
    assert "needs 31" in message and "5.0 MB free" in message and "--no-cache" in message
    assert not list(cache.rglob("*.incomplete"))
    assert_starts(REPO, large, no_cache=True)


@pytest.mark.parametrize("call", ["fcntl.flock", "os.replace"])
def test_a_cache_with_no_locks_or_renames_is_done_without(hub, tiny, monkeypatch, caplog, call):
    def unsupported(*_):
        raise OSError(38, "Function not implemented")

    hub.add(REPO, tiny)
    monkeypatch.setattr(call, unsupported)
    assert_starts(REPO, tiny)
    assert "straight to memory" in warnings(caplog)[0]


@pytest.mark.parametrize("host", ["hf.co", "huggingface.co", "https://huggingface.co"])
def test_an_id_may_begin_with_the_hubs_host(hub, tiny, large, cache, tmp_path, monkeypatch, host):
    hub.add(REPO, tiny)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org").mkdir()
    (tmp_path / REPO).symlink_to(large)  # with the host, the id cannot mean this folder
    assert_starts(f"{host}/{REPO}", tiny)
    assert (cache / REPO_FOLDER / "refs/main").exists()


def test_a_folder_named_after_the_hubs_host_is_still_a_folder(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, tmp_path / "hf.co" / REPO)
    assert_starts(f"hf.co/{REPO}", tiny)
    assert hub.requests == []
