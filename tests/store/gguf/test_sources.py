"""The ways to name a GGUF model: on a disk, on the Hub and in S3."""

import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.store.starting import (
    REPO,
    assert_same,
    assert_starts,
    refusal,
    settings_for,
    start,
    warnings,
    zero_some,
)
from tests.store.test_commands import codes, examine
from tests.support.gguf_files import write
from tgi_py.cli.download import download

PARTS = [f"F32/tiny-F32-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    """A repository as quantisers publish one: many files, and a config that is not for them."""
    folder = tmp_path_factory.mktemp("published")
    (folder / "F32").mkdir()
    write(folder / "F32/tiny-F32.gguf", llama.metadata, llama.tensors, split_max_tensors=8)
    for name in ("Q8_0", "UD-Q8_0", "Q4_K_M", "UD-Q4_K_XL", "BF16"):
        write(folder / f"tiny-{name}.gguf", llama.metadata, llama.tensors, lambda _: Type.Q8_0)
    write(folder / "mmproj-F16.gguf", {"general.architecture": "clip"}, {})
    write(folder / "imatrix_unsloth.gguf", {"general.architecture": "imatrix"}, {})
    (folder / "config.json").write_text('{"model_type": "stale"}')
    return folder


def chosen(model_id, **flags):
    return [each.file.name for each in start(model_id, **flags).fetch.manifest.files]


def test_a_file_under_any_name_or_the_folder_that_has_it(llama, tmp_path, monkeypatch):
    shutil.copy(llama.file, tmp_path / "sha256-0123")
    monkeypatch.chdir(llama.file.parent)
    for model_id in (llama.file, llama.file.name, llama.file.parent, tmp_path / "sha256-0123"):
        assert_same(start(model_id).tensors, llama.folder)


def test_split_files_by_any_of_them_or_their_folder(llama, published, tmp_path):
    for model_id in (published / PARTS[0], published / PARTS[2], published / "F32"):
        assert_same(start(model_id).tensors, llama.folder)
    shutil.copytree(published / "F32", tmp_path / "F32")
    (tmp_path / PARTS[1]).unlink()
    assert "00002-of-00003" in refusal(tmp_path / "F32", "file-missing")
    shutil.copy(published / PARTS[2], tmp_path / PARTS[1])
    refusal(tmp_path / "F32", "index-mismatch")
    shutil.copy(published / PARTS[0], tmp_path / "renamed.gguf")
    assert "one of 3 files" in refusal(tmp_path / "renamed.gguf", "index-mismatch")
    shutil.copy(published / PARTS[1], tmp_path / "renamed.gguf")
    assert "and not its first" in refusal(tmp_path / "renamed.gguf", "index-mismatch")


def test_a_copy_of_a_repository_offers_the_files_in_its_subfolders(llama, published, s3, bucket):
    assert_same(start(f"{published}:F32").tensors, llama.folder)
    assert "models: BF16, F32, Q4_K_M" in refusal(published, "gguf-choice")
    s3.upload(published / "F32", bucket, "tiny/F32")
    s3.upload(published / "F32", bucket, "tiny/old")
    s3.put(bucket, "tiny/tiny-Q8_0.gguf", (published / "tiny-Q8_0.gguf").read_bytes())
    listed = f"models: {PARTS[0]}, tiny-Q8_0.gguf: choose"
    assert listed in refusal(f"s3://{bucket}/tiny", "gguf-choice")


def test_a_file_that_is_cut_short_has_the_same_remedy_by_its_folder(llama, tmp_path):
    (tmp_path / "tiny.gguf").write_bytes(llama.file.read_bytes()[:-1000])
    for model_id in (tmp_path, tmp_path / "tiny.gguf"):
        assert "copy it again" in refusal(model_id, "wrong-size")


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("q4_k_m", "tiny-Q4_K_M.gguf"),
        ("Q8_0", "tiny-Q8_0.gguf"),
        ("UD-Q8_0", "tiny-UD-Q8_0.gguf"),
        ("Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("tiny-BF16.gguf", "tiny-BF16.gguf"),
    ],
)
def test_a_tag_chooses_one_file(published, tag, name):
    assert chosen(f"{published}:{tag}") == [name]


def test_several_models_are_listed(published, hub):
    hub.add(REPO, published)
    listed = "BF16, F32, Q4_K_M, Q8_0, UD-Q4_K_XL, UD-Q8_0: choose one"
    assert f"several GGUF models: {listed}" in refusal(REPO, "gguf-choice")
    for tag in ("Q4_K", "F16", "main"):
        assert f"matches '{tag}'; it has: {listed}" in refusal(f"{REPO}:{tag}", "gguf-choice")
    assert not hub.fetched()


def test_a_vision_tower_is_no_choice_and_the_log_says_that_it_is_not_served(
    llama, published, tmp_path, caplog
):
    tower = shutil.copy(published / "mmproj-F16.gguf", tmp_path)
    refusal(tmp_path, "no-weights")
    assert "only a vision tower" in refusal(tower, "gguf-unsupported")
    shutil.copy(llama.file, tmp_path)
    assert chosen(tmp_path) == [llama.file.name]
    (warning,) = warnings(caplog)
    assert "Only text is served" in warning


def test_safetensors_are_preferred_unless_a_tag_asks(llama, folder, hub):
    shutil.copy(llama.file, folder)
    hub.add(REPO, folder)
    for model_id in (folder, REPO):
        assert_starts(model_id, folder)
        assert chosen(f"{model_id}:F32") == [llama.file.name]
    (folder / llama.file.name).unlink()
    assert "leave out :F32" in refusal(f"{folder}:F32", "no-weights")
    assert_starts(folder.rename(folder.with_name("run:F32")), folder.with_name("run:F32"))


@pytest.mark.parametrize("no_cache", [False, True])
def test_the_hub_is_asked_for_the_chosen_files_alone(llama, published, hub, no_cache):
    hub.add(REPO, published)
    assert_same(start(f"{REPO}:F32", no_cache=no_cache).tensors, llama.folder)
    assert hub.fetched() == set(PARTS)


def test_ollamas_names_for_a_repository(llama, published, hub):
    hub.add(REPO, published)
    for host in ("hf.co", "huggingface.co", "https://hf.co"):
        assert chosen(f"{host}/{REPO}:Q8_0") == ["tiny-Q8_0.gguf"]
    assert "several GGUF models" in refusal(f"hf.co/{REPO}:latest", "gguf-choice")
    hub.add("org/one", llama.file.parent)
    assert chosen("hf.co/org/one:latest") == chosen("hf.co/org/one") == [llama.file.name]


def test_a_refusal_of_every_part_is_reported_once(published, hub):
    hub.add(REPO, published)
    hub.errors["resolvers"] = [(402, {"X-Error-Message": "The allowance is spent"})] * 99
    assert refusal(f"{REPO}:F32", "hub-refused").count("The allowance is spent") == 1


def test_a_download_serves_offline(llama, published, hub, monkeypatch):
    hub.add(REPO, published)
    download(settings_for(f"{REPO}:F32"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert_same(start(f"{REPO}:F32").tensors, llama.folder)
    assert "tiny-Q8_0.gguf" in refusal(f"{REPO}:Q8_0", "file-missing")
    assert not hub.requests


def test_a_damaged_download_is_never_served(published, hub, tmp_path):
    hub.add(REPO, published)
    zero_some(damaged := tmp_path / shutil.copy(published / "tiny-Q8_0.gguf", tmp_path))
    hub.served[damaged.name] = damaged.read_bytes()
    refusal(f"{REPO}:Q8_0", "hash-mismatch")


def test_doctor_and_a_refusal_need_only_the_header(llama, hub, tmp_path, capsys):
    (folder := tmp_path / "repo").mkdir()
    good = write(folder / "tiny-F32.gguf", llama.metadata, llama.tensors)
    head = np.zeros((5000, 66), np.uint8), Type.IQ2_XXS
    write(folder / "tiny-IQ2_XXS.gguf", llama.metadata, llama.tensors | {"output.weight": head})
    hub.add(REPO, folder)

    report = examine(capsys, f"{REPO}:F32")
    assert report["ok"] and report["download_bytes"] == good.stat().st_size
    assert (report["family"], report["dtype"]) == ("llama", "F32")
    assert codes(examine(capsys, f"{REPO}:IQ2_XXS")) == ["gguf-unsupported"]
    assert "of type IQ2_XXS" in refusal(f"{REPO}:IQ2_XXS", "gguf-unsupported")
    assert set(hub.cdn_requests) == {f"bytes=0-{(256 << 10) - 1}"}


def test_s3_by_key_or_prefix_and_then_from_the_cache(llama, published, s3, bucket, monkeypatch):
    s3.upload(published, bucket, "tiny")
    for key in ("tiny/F32", f"tiny/{PARTS[0]}"):
        assert_same(start(f"s3://{bucket}/{key}").tensors, llama.folder)
    assert chosen(f"s3://{bucket}/tiny/tiny-Q8_0.gguf", no_cache=True) == ["tiny-Q8_0.gguf"]
    assert "tiny-Q4_K_M.gguf" in refusal(f"s3://{bucket}/tiny", "gguf-choice")
    refusal(f"s3://{bucket}/tiny/absent.gguf", "s3-wrong-prefix")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert_same(start(f"s3://{bucket}/tiny/{PARTS[0]}").tensors, llama.folder)


def test_a_mirror_is_filled_with_each_chosen_file(llama, published, hub, bucket, cache):
    hub.add(REPO, published)
    mirror = {"s3_mirror": f"s3://{bucket}"}
    for tag in ("F32", "Q8_0"):
        start(f"{REPO}:{tag}", **mirror)
    shutil.rmtree(cache)
    hub.requests.clear()
    assert_same(start(f"{REPO}:F32", **mirror).tensors, llama.folder)
    assert chosen(f"{REPO}:Q8_0", **mirror) == ["tiny-Q8_0.gguf"]
    assert not hub.requests
