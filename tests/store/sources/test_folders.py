"""Models in a folder: every layout, and every way that a copy goes wrong."""

import asyncio
import json
import os
import shutil
from contextlib import AsyncExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.store.starting import (
    REPO,
    WEIGHTS,
    assert_starts,
    edit_json,
    hub_cache,
    refusal,
    require_trees,
    settings_for,
    snapshot_of,
    split,
    start,
    state_of,
    take_weights,
    warnings,
    zero_some,
)
from tgi_py.errors import Faults
from tgi_py.front.startup import memory_check
from tgi_py.front.startup.discover import discover

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9976578928\n"


@pytest.fixture
def repo(hub, tiny, tmp_path):
    hub.add(REPO, tiny)
    return hub_cache(hub, tmp_path / "home" / "hub")


def test_a_clone_without_lfs_names_each_pointer_and_its_true_size(folder):
    shards = set(split(folder).values())
    for name in shards:
        (folder / name).write_text(POINTER)
    message = refusal(folder, "lfs-pointer")
    assert all(name in message for name in shards)
    assert "9,976,578,928 bytes" in message and "git lfs pull" in message


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda data: b"", "bad-header", "is empty"),
        (lambda data: data[:100], "bad-header", "inside its header"),
        (lambda data: data[:-100], "wrong-size", "is cut short"),
        (lambda data: data + b"x", "wrong-size", "is too long"),
        (lambda data: bytes(len(data)), "file-zeroed", "zeros"),
        (lambda data: b"<!DOCTYPE html><title>502</title>", "error-page", "error page"),
        (lambda data: b'<?xml version="1.0"?><Error/>', "error-page", "error page"),
        (lambda data: b"../../blobs/" + b"a" * 64, "link-as-text", "cp -rL"),
        (lambda data: b"GGUF" + data, "bad-header", "GGUF"),
    ],
)
def test_what_safetensors_calls_header_too_large_is_told_apart(folder, damage, code, words):
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))
    message = refusal(folder, code)
    assert str(folder / WEIGHTS) in message and words in message


def test_a_zeroed_tail_with_no_hash_gets_a_warning(large, tmp_path, caplog):
    path = shutil.copytree(large, tmp_path / "model") / WEIGHTS
    size = path.stat().st_size
    os.truncate(path, size - (2 << 20))
    os.truncate(path, size)
    start(path.parent)
    assert "zeros" in warnings(caplog)[0]


def test_every_level_of_a_hub_cache_starts_with_no_network_call(repo, hub, tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(repo.parents[1]))
    snapshot, before = snapshot_of(repo), state_of(repo.parents[1])
    levels = [repo.parents[1], repo.parent, repo, repo / "snapshots", repo / "blobs", snapshot]
    for model_id in [*levels, f"{repo}/", f"~/hub/{repo.name}"]:
        assert assert_starts(model_id, tiny).commit == snapshot.name
    assert hub.requests == []
    assert state_of(repo.parents[1]) == before


def test_a_cache_of_several_models_lists_them(repo):
    shutil.copytree(repo, repo.with_name("models--org--other"))
    assert "models--org--name, models--org--other" in refusal(repo.parent, "several-models")


@pytest.mark.parametrize("trees", [True, False])
def test_a_copy_that_followed_links_starts_and_is_still_hashed(repo, tiny, tmp_path, trees):
    copy = shutil.copytree(repo, tmp_path / "copy")
    if not trees:
        shutil.rmtree(copy / "trees", ignore_errors=True)
    assert_starts(copy, tiny)
    zero_some(snapshot_of(copy) / WEIGHTS)
    assert WEIGHTS in refusal(copy, "hash-mismatch")


def test_lost_links_are_rebuilt_from_the_tree_or_else_named(repo, tiny):
    require_trees(repo)
    shutil.rmtree(repo / "snapshots")
    assert_starts(repo, tiny)
    shutil.rmtree(repo / "trees")
    assert "--no-follow-symlinks" in refusal(repo, "links-lost")


@pytest.mark.parametrize(
    "relink", [lambda p, to: p.write_text(to), lambda p, to: p.symlink_to(f"/gone/{to[6:]}")]
)
def test_links_saved_as_text_or_pointing_to_an_old_mount_are_followed(repo, tiny, relink):
    shutil.rmtree(repo / "trees", ignore_errors=True)
    for path in list(snapshot_of(repo).iterdir()):
        target = os.readlink(path)
        path.unlink()
        relink(path, target)
    assert_starts(repo, tiny)


def test_a_blob_in_the_xet_store_is_found_without_its_links(repo, tiny):
    require_trees(repo)
    (tree,) = (repo / "trees").iterdir()
    document, xet = json.loads(tree.read_text()), "ab" * 32
    document["files"][WEIGHTS]["xet_hash"] = xet
    tree.write_text(json.dumps(document))
    (repo.parent / "blobs/ab").mkdir(parents=True)
    (snapshot_of(repo) / WEIGHTS).resolve().rename(repo.parent / "blobs/ab" / xet)
    assert_starts(repo, tiny)


def test_a_snapshot_mounted_without_its_blobs_says_so(repo, tmp_path):
    alone = shutil.copytree(snapshot_of(repo), tmp_path / "mounted", symlinks=True)
    assert "mount or copy the whole" in refusal(alone, "file-missing")


def test_a_ref_with_a_newline_and_revisions_in_a_cache(repo, hub, folder, tiny):
    old = snapshot_of(repo).name
    edit_json(folder / "config.json", note="newer")
    new = hub.add(REPO, folder)
    hub_cache(hub, repo.parent)
    (repo / "refs/main").write_text(f"{new}\r\n")
    assert start(repo).commit == new
    assert start(repo, revision=old[:8]).commit == old
    assert old in refusal(repo, "revision-not-found", revision="v9")


def test_a_config_edited_inside_a_cache_is_used_with_a_warning(repo, caplog):
    edit_json(snapshot_of(repo) / "config.json", max_position_embeddings=99)
    assert start(repo).config["max_position_embeddings"] == 99
    assert "edited" in warnings(caplog)[0]


def test_wrong_paths_are_told_apart(folder, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    assert "near misses: model" in refusal(tmp_path / "modle", "folder-not-found")
    assert "volume is mounted" in refusal(tmp_path / "empty", "folder-not-found")
    assert f"pass its folder, {folder}" in refusal(folder / WEIGHTS, "folder-not-found")
    assert "it holds no files" in refusal(tmp_path, "file-missing")
    assert "--revision" in refusal("org/name@main", "folder-not-found")
    monkeypatch.chdir(tmp_path)
    assert f"pass its folder, {folder}" in refusal(f"model/{WEIGHTS}", "folder-not-found")
    assert "org/name" in refusal("https://huggingface.co/org/name/tree/main", "bad-id")


def test_other_formats_are_named(folder):
    (folder / WEIGHTS).rename(folder / "model.onnx")
    assert "model.onnx" in refusal(folder, "no-weights")


def test_an_index_that_names_absent_shards_and_tensors_is_refused_with_the_list(folder):
    index = split(folder)
    absent = "model-00002-of-00003.safetensors"
    (folder / absent).unlink()
    ghost = {"model.ghost.weight": "model-00001-of-00003.safetensors"}
    edit_json(folder / f"{WEIGHTS}.index.json", weight_map=index | ghost)
    with pytest.raises(Faults) as caught:
        start(folder)
    assert [fault.code for fault in caught.value.faults] == ["file-missing", "index-mismatch"]
    assert absent in str(caught.value) and "model.ghost.weight" in str(caught.value)


def test_the_index_decides_tensor_by_tensor(folder, tiny):
    index = split(folder)
    name = next(name for name, file in index.items() if "00001-of" in file)
    last = folder / "model-00003-of-00003.safetensors"
    stale = torch.zeros_like(load_file(tiny / WEIGHTS)[name])
    save_file({k: v.clone() for k, v in load_file(last).items()} | {name: stale}, last)
    save_file({name: stale}, folder / "consolidated.safetensors")
    assert_starts(folder, tiny)


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/hostname", "a/../../b", "", 7])
def test_an_index_cannot_leave_the_folder(folder, name):
    split(folder)
    edit_json(folder / f"{WEIGHTS}.index.json", weight_map={"lm_head.weight": name})
    refusal(folder, "bad-index")


def test_numbered_files_need_no_index_but_must_all_be_there(folder, tiny):
    split(folder)
    (folder / f"{WEIGHTS}.index.json").unlink()
    assert_starts(folder, tiny)
    (folder / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003" in refusal(folder, "file-missing")


def test_a_file_of_any_name_serves_unless_there_are_two_versions(folder, tiny):
    (folder / WEIGHTS).rename(folder / "llama-4bit.safetensors")
    assert_starts(folder, tiny)
    shutil.copy(folder / "llama-4bit.safetensors", folder / "llama-8bit.safetensors")
    refusal(folder, "ambiguous-weights")


def test_a_tensor_that_the_model_needs_is_never_left_unfilled(folder):
    tensors = take_weights(folder)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / WEIGHTS)
    assert "model.layers.1.mlp.up_proj.weight" in refusal(folder, "missing-tensors")


def test_an_early_llama_upload_starts_and_warns_only_of_true_strays(folder, caplog):
    extras = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(8) for n in (0, 1)}
    save_file(take_weights(folder) | extras | {"odd.weight": torch.ones(2)}, folder / WEIGHTS)
    edit_json(folder / "config.json", architectures=["LLaMAForCausalLM"])
    start(folder)
    (warning,) = warnings(caplog)
    assert "odd.weight" in warning and "inv_freq" not in warning


def test_a_tie_noted_in_the_metadata_gives_both_names(folder):
    tensors = take_weights(folder)
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / WEIGHTS, {"model.embed_tokens.weight": "lm_head.weight"})
    assert torch.equal(
        start(folder).tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_as_editors_save_it_loads(folder, encoding):
    split(folder)
    before = start(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    after = start(folder)
    assert after.config == before.config
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert json.loads(after.files[name].decode()) == json.loads(before.files[name])


def test_broken_json_gets_its_file_and_line(folder):
    (folder / "config.json").write_text('{\n "a": 1,\n "b": 2\n "c": 3\n}')
    (folder / "tokenizer_config.json").write_bytes(b'{\n\n"name": "caf\xe9"}')
    message = refusal(folder, "bad-json")
    assert f"{folder}/config.json is not valid JSON at line 4" in message
    assert f"{folder}/tokenizer_config.json is not valid JSON at line 3" in message


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n "a": 1,\n\n}', "at line 2, column 8 (a comma after the last item)"),
        ('{\n // mine\n "a": 1}', "at line 2, column 2 (JSON allows no comments)"),
        ("\n", "(it is empty)"),
    ],
)
def test_the_usual_slips_in_json_are_named(folder, text, problem):
    (folder / "config.json").write_text(text)
    assert f"config.json is not valid JSON {problem}" in refusal(folder, "bad-json")


def test_a_template_file_is_never_misread_for_its_encoding(folder):
    path, text = folder / "chat_template.jinja", "{{ bos_token }}\ncafé"
    path.write_text(text, "utf-16")
    assert start(folder).files[path.name] == text.encode()
    path.write_text(text, "cp1252")
    assert f"{path} cannot be read at line 2" in refusal(folder, "tokenizer-unreadable")


def test_a_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").unlink()
    assert "vocab.json with merges.txt" in refusal(folder, "file-missing")


def test_the_tokenizer_config_flag_wins_over_the_models_template(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("theirs")
    (tmp_path / "own.json").write_text('{"chat_template": "ours"}', "utf-16")
    files = start(folder, tokenizer_config_path=str(tmp_path / "own.json")).files
    assert json.loads(files["tokenizer_config.json"].decode()) == {"chat_template": "ours"}
    assert "chat_template.jinja" not in files
    refusal(folder, "unreadable", tokenizer_config_path=str(tmp_path / "absent.json"))


def test_a_peft_repository_leads_to_its_base_model(tiny, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps({"base_model_name_or_path": str(tiny)}))
    settings = assert_starts(adapter, tiny).settings
    assert (settings.model_id, settings.adapter_id) == (str(tiny), str(adapter))
    assert settings.adapter_source == "local"
    edit_json(config, base_model_name_or_path=None)
    assert "--adapter-id" in refusal(adapter, "adapter-as-model")


def test_a_model_too_large_is_refused_before_downloading(hub, large, cache, monkeypatch):
    hub.add(REPO, large)
    size = (large / WEIGHTS).stat().st_size
    monkeypatch.setattr(
        memory_check, "available_memory", lambda: memory_check._WORKING_BYTES + size * 3 // 4
    )
    message = refusal(REPO, "does-not-fit")
    assert "needs 240.8 MB" in message and "233.0 MB" in message
    assert "--dtype bfloat16" in message and "--quantize int8" in message
    assert not cache.exists()
    assert_starts(REPO, large, dtype="bfloat16")


@pytest.mark.parametrize("names", [("tokenizer.model",), ("vocab.json", "merges.txt")], ids=str)
def test_older_vocabularies_are_read_when_there_is_no_tokenizer_json(folder, names):
    (folder / "tokenizer.json").unlink()
    for name in names:
        (folder / name).write_text("{}")
    assert start(folder).files.keys() >= set(names)


def test_an_old_gptq_config_joins_config_json(folder):
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    found = asyncio.run(discover(settings_for(folder), AsyncExitStack()))
    assert found.config["quantization_config"] == {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
    }
