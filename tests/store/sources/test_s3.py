"""S3 as the source, against a real server."""

import os
import shutil

import pytest
from safetensors.torch import save_file

from tests.store.starting import (
    REPO,
    REPO_FOLDER,
    WEIGHTS,
    assert_starts,
    hub_cache,
    refusal,
    require_trees,
    settings_for,
    snapshot_of,
    split,
    start,
    take_weights,
    warnings,
    zero_some,
)
from tests.support.proxy import proxy_to
from tests.support.s3 import SECRET
from tgi_py.errors import Fault
from tgi_py.store.identity import WeightIdentities
from tgi_py.store.location import S3Prefix
from tgi_py.store.open_repo import open_repo
from tgi_py.store.open_s3 import S3ClientPool


@pytest.fixture
def strict(s3):
    if not s3.checks_credentials:
        pytest.skip("only MinIO checks credentials")
    return s3


@pytest.fixture
def repo(hub, tiny, tmp_path):
    hub.add(REPO, tiny)
    return hub_cache(hub, tmp_path / "theirs")


def forget_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_flat_prefix_is_cached_and_follows_a_new_upload(s3, bucket, tiny, large, monkeypatch):
    s3.upload(tiny, bucket, "models/a b+c")
    url = f"s3://{bucket}/models/a b+c/"
    assert "download" in assert_starts(url, tiny).fetch.seconds
    assert "download" not in assert_starts(url, tiny).fetch.seconds
    s3.upload(large, bucket, "models/a b+c")
    assert_starts(url, large)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert_starts(url, large)


def test_a_second_listing_is_held_to_the_first(s3, bucket, tiny, large):
    s3.upload(tiny, bucket)
    first = WeightIdentities(start(url := f"s3://{bucket}").fetch.manifest)
    first.check_same_objects(start(url).fetch.manifest)
    s3.upload(large, bucket)
    with pytest.raises(Fault, match=f"{WEIGHTS} has been replaced in S3"):
        first.check_same_objects(start(url).fetch.manifest)


def test_the_cache_follows_a_new_upload_to_a_bucket_that_forbids_listing(
    strict, bucket, folder, tiny, monkeypatch
):
    """The snapshot is named after the config, which stays, so only the record shows the change."""
    strict.upload(tiny, bucket, "name")
    strict.make_public(bucket, "s3:GetObject")
    forget_credentials(monkeypatch)
    start(url := f"s3://{bucket}/name")
    tensors = {name: tensor.half() for name, tensor in take_weights(folder).items()}
    save_file(tensors, folder / WEIGHTS)
    strict.put(bucket, f"name/{WEIGHTS}", (folder / WEIGHTS).read_bytes())
    assert_starts(url, folder)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert_starts(url, folder)


def test_a_damaged_copy_of_an_object_with_no_hash_is_fetched_again(s3, bucket, tiny, cache):
    s3.upload(tiny, bucket)
    start(f"s3://{bucket}")
    zero_some(next(cache.glob(f"*/snapshots/*/{WEIGHTS}")))
    assert_starts(f"s3://{bucket}", tiny)


@pytest.mark.parametrize("follow_links", [True, False])
def test_a_synced_hub_cache_starts_at_each_level(s3, bucket, repo, tiny, follow_links):
    require_trees(repo)
    s3.upload(repo.parent, bucket, "hub", follow_links=follow_links)
    commit = snapshot_of(repo).name
    for prefix in ("", f"hub/{REPO_FOLDER}", f"hub/{REPO_FOLDER}/snapshots/{commit}"):
        assert assert_starts(f"s3://{bucket}/{prefix}", tiny).commit == commit


@pytest.mark.parametrize("no_cache", [False, True])
def test_a_damaged_object_in_a_synced_cache_fails_its_hash(s3, bucket, repo, no_cache):
    zero_some(snapshot_of(repo) / WEIGHTS)
    s3.upload(repo, bucket)
    assert f"s3://{bucket}/" in refusal(f"s3://{bucket}", "hash-mismatch", no_cache=no_cache)


@pytest.mark.parametrize("layout", ["plain", "cache"])
def test_lorax_ids_find_either_layout_and_never_a_longer_name(
    s3, bucket, repo, tiny, monkeypatch, layout
):
    monkeypatch.setenv("PREDIBASE_MODEL_BUCKET", bucket)
    monkeypatch.setenv("PREDIBASE_MODEL_FOLDER", "prod")
    monkeypatch.setenv("S3_ENDPOINT_URL", s3.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    source, prefix = (tiny, f"prod/{REPO}") if layout == "plain" else (repo, f"prod/{REPO_FOLDER}")
    s3.upload(source, bucket, f"{prefix}-v2")
    message = refusal(REPO, "s3-wrong-prefix", source="s3")
    assert f"prod/{REPO}/ or prod/{REPO_FOLDER}/" in message
    assert f"near misses: {prefix}-v2/" in message
    s3.upload(source, bucket, prefix)
    assert_starts(REPO, tiny, source="s3")


def test_without_lorax_variables_the_id_begins_with_the_bucket(s3, bucket, tiny):
    s3.upload(tiny, bucket, f"{REPO_FOLDER}/snapshots")  # as LoRAX's own cache has it
    assert_starts(f"{bucket}/{REPO}", tiny, source="s3")


def test_five_ways_to_fail_give_five_messages(strict, bucket, tiny, monkeypatch):
    strict.upload(tiny, bucket, "name")
    url = f"s3://{bucket}/name"
    messages = [
        refusal(f"s3://{bucket}x/name", "s3-no-bucket"),
        refusal(f"s3://{bucket}/nane", "s3-wrong-prefix"),
    ]
    powerless = strict.client_of("sts").assume_role(
        RoleArn="arn:aws:iam::000000000000:role/none",
        RoleSessionName="test",
        Policy='{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Action":["s3:GetObject"],'
        '"Resource":["arn:aws:s3:::elsewhere/*"]}]}',
    )["Credentials"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}-typo")
    messages.append(refusal(url, "s3-wrong-secret"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    messages.append(refusal(url, "s3-unknown-key"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", powerless["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", powerless["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", powerless["SessionToken"])
    messages.append(refusal(url, "s3-access-denied"))
    assert all("credentials from AWS_ACCESS_KEY_ID" in message for message in messages)
    forget_credentials(monkeypatch)
    messages.append(refusal(url, "s3-no-credentials"))

    assert "near misses: name/" in messages[1]
    for message in messages:
        assert strict.url in message and bucket in message
        assert SECRET not in message and powerless["SecretAccessKey"] not in message


def test_bad_aws_settings_and_a_dead_endpoint_are_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert "127.0.0.1:1" in refusal("s3://bucket/name", "s3-unreachable")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "absent" in refusal("s3://bucket/name", "s3-bad-settings")


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"])
def test_a_newline_in_a_credential_is_not_taken_for_an_outage(s3, monkeypatch, variable):
    monkeypatch.setenv(variable, "private\n")
    message = refusal("s3://bucket/name", "s3-bad-settings")
    assert f"{variable} holds a newline" in message and "private" not in message


def test_the_address_of_a_file_leads_to_its_prefix(s3, bucket):
    s3.put(bucket, f"name/{WEIGHTS}", b"weights")
    message = refusal(f"s3://{bucket}/name/{WEIGHTS}", "s3-wrong-prefix")
    assert f"pass its prefix, s3://{bucket}/name." in message


def test_a_profile_gives_the_credentials(s3, bucket, tiny, tmp_path, monkeypatch):
    s3.upload(tiny, bucket)
    forget_credentials(monkeypatch)
    path = tmp_path / "credentials"
    path.write_text(f"[ml]\naws_access_key_id=testkey\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    monkeypatch.setenv("AWS_PROFILE", "ml")
    assert_starts(f"s3://{bucket}", tiny)


@pytest.mark.parametrize("rights", [("s3:GetObject", "s3:ListBucket"), ("s3:GetObject",)], ids=str)
def test_a_public_bucket_needs_no_credentials_and_no_listing(
    strict, bucket, folder, tiny, monkeypatch, rights
):
    split(folder)
    strict.upload(folder, bucket, "name")
    strict.make_public(bucket, *rights)
    forget_credentials(monkeypatch)
    assert_starts(f"s3://{bucket}/name", tiny)


def test_a_listing_goes_past_its_first_page(s3, bucket, tiny, monkeypatch):
    monkeypatch.setattr("tgi_py.store.sources.s3.PAGE_SIZE", 2)
    s3.upload(tiny, bucket, "name")
    assert_starts(f"s3://{bucket}/name", tiny)


def test_pointers_uploaded_from_a_clone_are_named(s3, bucket, folder):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid x\nsize 77\n")
    s3.upload(folder, bucket, "name")
    assert f"s3://{bucket}/name/{WEIGHTS}" in refusal(f"s3://{bucket}/name", "lfs-pointer")


class TestMirror:
    @pytest.fixture
    def mirror(self, hub, bucket, large):
        hub.add(REPO, large)
        return {"s3_mirror": f"s3://{bucket}"}

    @pytest.mark.parametrize("no_cache", [False, True])
    def test_it_is_filled_from_the_hub_and_then_serves_alone(
        self, mirror, hub, large, cache, caplog, no_cache
    ):
        commit = assert_starts(REPO, large, **mirror, no_cache=no_cache).commit
        (warning,) = warnings(caplog)
        assert "The Hub is used instead" in warning
        shutil.rmtree(cache, ignore_errors=True)
        hub.requests.clear()
        assert assert_starts(REPO, large, **mirror).commit == commit
        assert hub.requests == [] and warnings(caplog) == [warning]

    def test_a_missing_bucket_costs_one_warning(self, mirror, large, caplog):
        assert_starts(REPO, large, s3_mirror="s3://absent")
        (warning,) = warnings(caplog)
        assert "no bucket 'absent'" in warning

    def test_a_half_filled_one_is_never_taken_for_whole(self, hub, s3, bucket, tiny):
        commit, mirror = hub.add(REPO, tiny), f"s3://{bucket}/deep"
        whole = start(REPO, s3_mirror=mirror).files
        keys = s3.keys(bucket)
        assert f"deep/{REPO_FOLDER}/refs/main" in keys
        for name in (WEIGHTS, "tokenizer_config.json", "generation_config.json"):
            key = f"deep/{REPO_FOLDER}/snapshots/{commit}/{name}"
            s3.client.delete_object(Bucket=bucket, Key=key)
            hub.requests.clear()
            assert assert_starts(REPO, tiny, s3_mirror=mirror).files == whole
            assert hub.requests and s3.keys(bucket) == keys

    def test_a_damaged_object_is_replaced_from_the_hub(self, hub, s3, bucket, tiny, cache):
        commit, mirror = hub.add(REPO, tiny), f"s3://{bucket}"
        start(REPO, s3_mirror=mirror)
        shutil.rmtree(cache)
        key, data = f"{REPO_FOLDER}/snapshots/{commit}/{WEIGHTS}", (tiny / WEIGHTS).read_bytes()
        s3.put(bucket, key, data[:-64] + bytes(64))
        assert_starts(REPO, tiny, s3_mirror=mirror)
        assert s3.client.get_object(Bucket=bucket, Key=key)["Body"].read() == data

    def test_one_made_by_aws_s3_sync_is_read(self, hub, s3, bucket, repo, tiny, monkeypatch):
        shutil.rmtree(repo / "trees", ignore_errors=True)
        s3.upload(repo.parent, bucket)
        with proxy_to(s3.url) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
            assert_starts(REPO, tiny, s3_mirror=f"s3://{bucket}")
        assert hub.requests == []
        assert proxy.sent < 2 * (tiny / WEIGHTS).stat().st_size  # not both copies


def test_a_cache_moved_with_its_mtimes_in_seconds_is_still_trusted(
    s3, bucket, tiny, cache, tmp_path
):
    s3.upload(tiny, bucket)
    start(f"s3://{bucket}")
    moved = cache.rename(tmp_path / "image")
    for path in moved.glob("*/blobs/*"):
        os.utime(path, (0, int(path.stat().st_mtime)))
    assert start(f"s3://{bucket}", huggingface_hub_cache=str(moved)).fetch.seconds == {}


async def test_repositories_can_share_a_client(s3, bucket, tiny):
    s3.upload(tiny, bucket)
    buckets, clients = S3ClientPool(), set()
    for _ in range(2):
        async with await open_repo(
            S3Prefix(bucket, ""), settings_for(bucket), buckets=buckets
        ) as repo:
            assert (await repo.read_json("config.json"))["model_type"] == "llama"
            clients.add(repo.source.client)
    await buckets.close()
    assert len(clients) == 1
