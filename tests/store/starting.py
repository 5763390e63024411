"""Starts a model as the server does, up to the last tensor, and ways to store one."""

import asyncio
import json
import logging
import os
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tgi_py.errors import Fault
from tgi_py.front.startup.preflight import preflight
from tgi_py.settings import Settings
from tgi_py.weights.checkpoint import open_checkpoint

WEIGHTS = "model.safetensors"
REPO = "org/name"
REPO_FOLDER = "models--org--name"


def settings_for(model_id, **flags):
    return Settings(model_id=str(model_id), device="cpu", **flags)


@asynccontextmanager
async def prepared(model_id, shards=1, **flags):
    """A model's download, under way."""
    _, download = await preflight(settings_for(model_id, **flags), shards)
    try:
        yield download
    finally:
        await download.close()


def read_all(manifest):
    with open_checkpoint(manifest) as checkpoint:
        names = sorted(checkpoint.names, key=checkpoint.position)
        tensors = {name: checkpoint.read(name) for name in names}
        checkpoint.finish()
    return tensors


def start(model_id, shards=1, **flags):
    """What a start resolved and downloaded, with all its tensors in `.tensors`."""

    async def run():
        model, download = await preflight(settings_for(model_id, **flags), shards)
        try:
            await download.wait()
            tensors = await asyncio.to_thread(read_all, download.checkpoint)
            await download.wait_mirrored()
        finally:
            await download.close()
        resolved = ("settings", "config", "files", "commit", "pipeline_tag")
        return SimpleNamespace(
            **{name: getattr(model, name) for name in resolved},
            tensors=tensors,
            fetch=download.fetch,
            checkpoint=download.checkpoint,
            log_ready=download.log_ready,
        )

    return asyncio.run(run())


def assert_same(tensors, folder):
    expected = load_file(folder / WEIGHTS)
    assert tensors.keys() == expected.keys()
    assert all(torch.equal(tensors[name], expected[name]) for name in expected)


def assert_starts(model_id, like, **flags):
    model = start(model_id, **flags)
    assert_same(model.tensors, like)
    assert model.files["tokenizer.json"] == (like / "tokenizer.json").read_bytes()
    return model


def refusal(model_id, code, **flags):
    """The message, which must be of this code."""
    with pytest.raises(Fault) as caught:
        start(model_id, **flags)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def warnings(caplog):
    ours = (record for record in caplog.records if record.name.startswith("tgi_py"))
    return [record.getMessage() for record in ours if record.levelno == logging.WARNING]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_weights(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    return tensors


def split(folder, count=3):
    """Turns the one file into several and an index. Returns the index's map."""
    tensors, index = take_weights(folder), {}
    for number in range(count):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        held = dict(list(tensors.items())[number::count])
        save_file(held, folder / name)
        index |= dict.fromkeys(held, name)
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": index}))
    return index


def zero_some(path):
    """Damage that leaves the size and any header as they were."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(0, 10**9))


def hub_cache(hub, root):
    """What huggingface_hub itself leaves. Returns the repository's folder."""
    from huggingface_hub import snapshot_download

    snapshot_download(REPO, cache_dir=root, endpoint=hub.url, token=False, max_workers=1)
    hub.requests.clear()
    return root / REPO_FOLDER


def require_trees(repo):
    if not (repo / "trees").exists():
        pytest.skip("this huggingface_hub is too old to write trees/")


def snapshot_of(repo):
    (snapshot,) = (repo / "snapshots").iterdir()
    return snapshot


def state_of(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o555 if path.is_dir() else 0o444)


def unprivileged():
    """The prefix for a command that must obey file modes, as all but root do."""
    if os.getuid():
        return ()
    if not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to give up its rights")
    return ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")
